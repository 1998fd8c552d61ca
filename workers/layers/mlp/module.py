"""A dense SwiGLU MLP, for one rank's columns."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from latentserve.kernels.quantized import Weight, alternate, format_of
from latentserve.kernels.reference import Kernels
from latentserve.kernels.types import Matrices
from latentserve.workers.layers.block import FeedForward, LayerContext
from latentserve.workers.layers.loading import Weights
from latentserve.workers.layers.mlp.spec import MlpSpec


class Mlp(FeedForward):
    def __init__(self, spec: MlpSpec, context: LayerContext) -> None:
        super().__init__(context)
        self.columns = context.shard.columns(spec.width)

    def load(self, weights: Weights) -> None:
        self.matrices = load_swiglu([weights]) if self.columns else None

    def forward(self, x: Tensor) -> Tensor:
        return self.kernels.mlp(x, *self.matrices) if self.matrices else torch.zeros_like(x)


def load_swiglu(blocks: list[Weights]) -> tuple[Matrices, Matrices]:
    """Stack SwiGLU blocks as the kernels take them: gate and up rows in alternation, and down."""
    kernels = blocks[0].kernels
    pairs = (alternate(block.read("gate_proj"), block.read("up_proj")) for block in blocks)
    downs = (block.read("down_proj") for block in blocks)
    return kernels.arrange_gated(pack_all(kernels, pairs, len(blocks))), pack_all(kernels, downs, len(blocks))


def pack_all(kernels: Kernels, matrices: Iterator[Weight], count: int) -> Matrices:
    first = next(matrices)
    outputs, inputs = first.shape
    return kernels.pack(itertools.chain([first], matrices), count, outputs, inputs, format_of(first))
