"""The sizes and weights of manifold-constrained hyper-connections (mHC)."""

from collections.abc import Iterator
from dataclasses import dataclass

from latentserve.workers.layers.residual.spec import ResidualSpec
from latentserve.workers.layers.weight_spec import Role, WeightSpec

CONNECTIONS = ("hc_attn", "hc_ffn")  # The mixer's, and the MLP's.
HEAD = "hc_head"


@dataclass(frozen=True)
class HyperSpec(ResidualSpec):
    module = "latentserve.workers.layers.hyper.module:HyperResidual"

    streams: int
    sinkhorn_rounds: int
    sinkhorn_epsilon: float
    learned_head: bool = False  # The head weighs the streams as a block does. Otherwise it reads their mean.

    @property
    def width(self) -> int:
        return self.streams * self.hidden

    @property
    def logits(self) -> list[int]:
        """The counts of a block's logits for reading, writing and mixing. Each kind has a learned scale."""
        return [self.streams, self.streams, self.streams**2]

    def layer_weights(self, index: int) -> Iterator[WeightSpec]:
        yield from super().layer_weights(index)
        for connection in CONNECTIONS:
            yield from self.connection_weights(connection, connection, self.logits)

    def final_weights(self) -> Iterator[WeightSpec]:
        yield from super().final_weights()
        if self.learned_head:
            yield from self.connection_weights(HEAD, "output_hc", [self.streams])

    def connection_weights(self, name: str, gguf: str, logits: list[int]) -> Iterator[WeightSpec]:
        shapes = {"fn": (sum(logits), self.streams * self.hidden), "base": (sum(logits),), "scale": (len(logits),)}
        for part, shape in shapes.items():
            yield WeightSpec(f"{name}_{part}", f"{gguf}_{part}.weight", shape, role=Role.FLOAT32)
