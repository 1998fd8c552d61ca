"""Reads a vision tower's weights as plain floats, under the names that its files use."""

from pathlib import Path

from safetensors import safe_open
from torch import Tensor

from latentserve.kernels.quantized import dequantize
from latentserve.workers.checkpoint.files import read_config
from latentserve.workers.checkpoint.headers import read_headers
from latentserve.workers.checkpoint.manifest import UNUSED
from latentserve.workers.checkpoint.pickled import as_safetensors
from latentserve.workers.checkpoint.schemes.encodings import FLOATS
from latentserve.workers.checkpoint.schemes.methods import declared_scheme
from latentserve.workers.checkpoint.schemes.readers import StoredMatrix
from latentserve.workers.checkpoint.tower_files import WAY_OUT, tower_tensors
from latentserve.workers.models.multimodal import is_vision
from latentserve.workers.protocol.startup import StartupError


def read_tower(folder: Path) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    quantized: dict[str, str] = {}  # The dtypes of the tensors that are not floats.
    for path in map(as_safetensors, sorted(set(tower_tensors(folder).values()))):
        headers = [each for each in read_headers(path) if is_vision(each.name) and not UNUSED.search(each.name)]
        with safe_open(path, "pt") as file:
            tensors |= {each.name: file.get_tensor(each.name).clone() for each in headers}  # The file may change.
        quantized |= {each.name: each.dtype for each in headers if each.dtype not in (*FLOATS, "F64")}
    scheme = declared_scheme(read_config(folder / "config.json"))
    for name, dtype in quantized.items():
        module, _, suffix = name.rpartition(".")
        if suffix != "weight":
            continue
        candidates = filter(None, [scheme.encoding_of(module), *scheme.encodings] if scheme else [])
        encoding = next((each for each in candidates if each.holds(dtype)), None)
        if not encoding or f"{module}.{encoding.scales}" not in tensors:
            raise StartupError(f"The tensor {name} is {dtype}, and has no scales; download it again, {WAY_OUT}.")
        shape = tensors[name].shape
        keys = {each: f"{module}.{each}" for each in encoding.tensors(*shape)}
        own = {each: tensors.pop(key) for each, key in keys.items() if key in tensors}
        matrix = StoredMatrix(module, encoding, own.__getitem__, frozenset()).read(*map(range, shape))
        tensors[name] = dequantize(matrix)
    return tensors
