"""The sizes and weights of manifold-constrained hyper-connections (mHC)."""

from collections.abc import Iterator
from dataclasses import dataclass

from latentserve.workers.layers.residual.spec import ResidualSpec
from latentserve.workers.layers.weight_spec import Role, WeightSpec

CONNECTIONS = ("hc_attn", "hc_ffn")  # The mixer's, and the MLP's.


@dataclass(frozen=True)
class HyperSpec(ResidualSpec):
    module = "latentserve.workers.layers.hyper.module:HyperResidual"

    streams: int
    sinkhorn_rounds: int
    sinkhorn_epsilon: float

    @property
    def width(self) -> int:
        return self.streams * self.hidden

    @property
    def logits(self) -> list[int]:
        """The counts of a block's logits for reading, writing and mixing. Each kind has a learned scale."""
        return [self.streams, self.streams, self.streams**2]

    def layer_weights(self, index: int) -> Iterator[WeightSpec]:
        yield from super().layer_weights(index)
        shapes = {"fn": (sum(self.logits), self.width), "base": (sum(self.logits),), "scale": (len(self.logits),)}
        for connection in CONNECTIONS:
            for part, shape in shapes.items():
                yield WeightSpec(f"{connection}_{part}", f"{connection}_{part}.weight", shape, role=Role.FLOAT32)
