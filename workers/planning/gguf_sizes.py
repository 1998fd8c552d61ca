"""What a model would be as a GGUF file of each usual type, for advice on which to download."""

import dataclasses
import functools
from collections.abc import Iterator

from latentserve.kernels.formats import WeightFormat
from latentserve.workers.checkpoint.gguf.types import TensorType, known_types
from latentserve.workers.checkpoint.schemes.scheme import WIDEST_CUT
from latentserve.workers.layers.weight_spec import WeightSpec
from latentserve.workers.models.spec import ModelSpec, Quantization

# Each type, the largest first, and the one that llama.cpp uses for rows that are not whole blocks of it.
TYPES = {"Q8_0": "Q8_0", "Q6_K": "Q8_0", "Q5_K": "Q5_1", "Q4_K": "Q5_0"}
TYPES |= dict.fromkeys(["Q3_K", "Q2_K", "IQ2_XXS", "IQ1_S"], "IQ4_NL")


def gguf_versions(model: ModelSpec) -> Iterator[tuple[str, float, ModelSpec]]:
    """Yield each type's name, the size of a file with every matrix in that type, and the model that it holds."""
    weights = list(model.whole.weights())
    for name in TYPES:
        quantization = Quantization(name, WIDEST_CUT, functools.partial(format_in, name))
        size = sum(len(weight.experts) * weight.size * bytes_each(name, weight) for weight in weights)
        yield name, size, dataclasses.replace(model, quantization=quantization)


def type_in(name: str, weight: WeightSpec) -> TensorType | None:
    kinds = (type_named(each) for each in (name, TYPES[name]))
    return next((kind for kind in kinds if weight.shape[-1] % kind.block == 0), None)


@functools.cache
def type_named(name: str) -> TensorType:
    return next(kind for kind in known_types().values() if kind.name == name)


def format_in(name: str, weight: WeightSpec) -> WeightFormat | None:
    kind = type_in(name, weight)
    return kind.format if kind else None


def bytes_each(name: str, weight: WeightSpec) -> float:
    kind = type_in(name, weight)
    return kind.block_bytes / kind.block if kind and weight.role.is_quantizable else 2
