"""What a checkpoint folder holds, checked whole against its config. This needs no torch, and reads no weights."""

import re
from pathlib import Path

from safetensors import SafetensorError, safe_open

from latentserve.kernels.formats import FP8
from latentserve.workers.checkpoint.files import read_json, weight_files
from latentserve.workers.model.families import parse
from latentserve.workers.model.slices import parts
from latentserve.workers.protocol.startup import StartupError

SCALES = "_scale_inv"
LFS = b"version https://git-lfs"


class Manifest:
    def __init__(self, folder: Path) -> None:
        self.config = read_json(folder / "config.json")
        self.model = parse(self.config)
        found = {name: (path, shape, dtype) for path in weight_files(folder) for name, shape, dtype in headers(path)}
        expected = {name: part.shape for name, part in parts(self.model).items()}
        declares_fp8 = self.model.quantisation is not None
        self.fp8 = {name for name in expected.keys() & found if declares_fp8 and found[name][2] == "F8_E4M3"}
        # A module's matrices are fused, so one that was left wide widens the others.
        self.wide = {module(name) for name in expected.keys() - self.fp8 if "_proj" in name and name.endswith("weight")}
        expected |= {name + SCALES: scales_shape(expected[name]) for name in self.fp8}
        for name, (_, shape, dtype) in found.items():
            if name in expected:
                check_tensor(name, shape, "F32" if name in self.fp8 and len(shape) == 2 else dtype, expected[name])
        if missing := [name for name in expected if name not in found]:
            raise StartupError(f"{folder} lacks {len(missing):,} of the model's tensors, such as {missing[0]}.")
        if extra := [name for name in found if name not in expected and not self._unused(name)]:
            raise StartupError(
                f"{found[extra[0]][0]} holds the tensor {extra[0]!r}, for which config.json has no place."
            )
        self.files = {name: found[name][0] for name in expected}

    def _unused(self, name: str) -> bool:
        """Layers past the last predict further tokens, which this decoder does not do."""
        layer = re.match(r"model\.layers\.(\d+)\.", name)
        extra_layer = layer is not None and int(layer[1]) >= self.model.layers
        return extra_layer or name == "lm_head.weight" or name.endswith("rotary_emb.inv_freq")


def scales_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(FP8.blocks(size) for size in shape)


def module(name: str) -> str:
    """The tensor's attention or MLP block; a layer's routed experts count as one."""
    return re.sub(r"(\.\d+)?\.\w+\.weight$", "", name)


def headers(path: Path) -> list[tuple[str, tuple[int, ...], str]]:
    try:
        with safe_open(path, "np") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (it is not a dict)
            return [(name, tuple(part.get_shape()), part.get_dtype()) for name, part in slices.items()]
    except FileNotFoundError as error:
        raise StartupError(f"{path} is missing; download it again.") from error
    except (SafetensorError, OSError) as error:
        if isinstance(error, SafetensorError) and path.stat().st_size < 1024 and path.read_bytes().startswith(LFS):
            raise StartupError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull`.") from error
        raise StartupError(f"{path} is cut short or damaged ({error}); download it again.") from error


def check_tensor(name: str, shape: tuple[int, ...], dtype: str, expected: tuple[int, ...]) -> None:
    is_power_of_two_scale = dtype == "F8_E8M0" and name.endswith(SCALES)
    if dtype not in ("BF16", "F16", "F32") and not is_power_of_two_scale:
        raise StartupError(f"The tensor {name} is stored as {dtype}, which is not supported.")
    if shape != expected:
        raise StartupError(f"The tensor {name} has the shape {list(shape)}, but config.json implies {list(expected)}.")
