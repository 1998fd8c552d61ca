"""`--quantization`: a 16- or 32-bit checkpoint, rounded as it loads. Planning it needs no torch."""

import dataclasses
from typing import TYPE_CHECKING

from latentserve.kernels.formats import FP8, WeightFormat
from latentserve.workers.checkpoint.schemes.scheme import WIDEST_CUT, is_matrix
from latentserve.workers.models.spec import ModelSpec, Quantisation
from latentserve.workers.protocol.startup import Options, StartupError

if TYPE_CHECKING:
    from latentserve.workers.layers.loading import Source

# A bfloat16 scale has the range of the weights themselves. A float16 one would turn small rows into zeros.
INT4 = WeightFormat(bits=4, block=256, scale_dtype="bfloat16", has_offsets=True, step_bits=6)
INT6 = dataclasses.replace(INT4, bits=6)
INT8 = WeightFormat(bits=8, zero=128, scale_dtype="bfloat16")
# These are a small part of a model. In 4 bits they would make half of its error.
VOCABULARY = ("embed_tokens", "lm_head")
VALUES = ("v_proj", "kv_a_proj_with_mqa", "kv_b_proj", "k_b_proj", "v_b_proj")
INDEXER = ("wq_b", "wk")  # They choose the rows that attention reads.
# For each value of the flag: the format of most matrices, and the exceptions.
FORMATS = {
    "int4": (INT4, dict.fromkeys(VOCABULARY + VALUES + INDEXER, INT6)),
    "int8": (INT8, {}),
    "fp8": (FP8, dict.fromkeys(VOCABULARY, INT8)),
}


def rounded_architecture(model: ModelSpec, options: Options) -> ModelSpec:
    quantisation = rounding(model, options)
    return dataclasses.replace(model, quantisation=quantisation) if quantisation else model


def rounded_source(source: "Source", model: ModelSpec, options: Options) -> "Source":
    """`model` is the checkpoint's own, before `rounded_architecture`."""
    from latentserve.workers.checkpoint.rounded import RoundedSource

    return RoundedSource(source, rounded_architecture(model, options)) if rounding(model, options) else source


def rounding(model: ModelSpec, options: Options) -> Quantisation | None:
    """None if the flag is not set, or names what the checkpoint is already."""
    wanted = options.quantization
    if wanted is None:
        return None
    if model.quantisation:
        if wanted in model.quantisation.name.lower().split():
            return None
        raise StartupError(
            f"--quantization {wanted} rounds a 16- or 32-bit checkpoint, and this one is in {model.quantisation.name} "
            "already; leave the flag out."
        )
    usual, exceptions = FORMATS[wanted]

    def format_of(name: str) -> WeightFormat | None:
        return exceptions.get(name.split(".")[-2], usual) if is_matrix(name) else None

    return Quantisation(wanted, min(usual.block, WIDEST_CUT), format_of)
