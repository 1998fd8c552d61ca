"""`--quantization`: a 16- or 32-bit checkpoint, quantized as it loads. Planning it needs no torch."""

import dataclasses

from latentserve.kernels.formats import FP8, WeightFormat
from latentserve.workers.checkpoint.schemes.scheme import WIDEST_CUT
from latentserve.workers.layers.weight_spec import Role
from latentserve.workers.models.spec import ModelSpec, Quantization
from latentserve.workers.protocol.startup import Options, StartupError

# A bfloat16 scale has the range of the weights themselves. A float16 one would turn small rows into zeros.
INT4 = WeightFormat(bits=4, block=256, scale_dtype="bfloat16", has_offsets=True, step_bits=6)
INT6 = dataclasses.replace(INT4, bits=6)
INT8 = WeightFormat(bits=8, zero=128, scale_dtype="bfloat16")
# For each value of the flag: the format of most matrices, and the exceptions. In 4 bits, the exceptions would cause
# half of a model's error, though they are a small part of it.
FORMATS: dict[str, tuple[WeightFormat, dict[Role, WeightFormat]]] = {
    "int4": (INT4, {Role.VOCABULARY: INT6, Role.SENSITIVE: INT6}),
    "int8": (INT8, {}),
    "fp8": (FP8, {Role.VOCABULARY: INT8}),
}


def quantized_model(model: ModelSpec, options: Options) -> ModelSpec:
    quantization = requested_quantization(model, options)
    return dataclasses.replace(model, quantization=quantization) if quantization else model


def requested_quantization(model: ModelSpec, options: Options) -> Quantization | None:
    """Return None if --quantization is not set, or if it names the quantization that the checkpoint already has."""
    wanted = options.quantization
    if wanted is None:
        return None
    if model.quantization:
        if wanted in model.quantization.name.lower().split():
            return None
        raise StartupError(
            f"--quantization {wanted} needs a 16- or 32-bit checkpoint, and this one is in {model.quantization.name} "
            "already; leave the flag out."
        )
    usual, exceptions = FORMATS[wanted]
    return Quantization(wanted, min(usual.block, WIDEST_CUT), lambda weight: exceptions.get(weight.role, usual))
