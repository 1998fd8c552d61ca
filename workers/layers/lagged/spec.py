"""The sizes of hyper-connections whose weights for reading lag one block."""

from dataclasses import dataclass

from latentserve.workers.layers.hyper.spec import HyperSpec


@dataclass(frozen=True)
class LaggedSpec(HyperSpec):
    module = "latentserve.workers.layers.lagged.module:LaggedResidual"

    @property
    def width(self) -> int:
        """The next block's weights for reading cross to other ranks after the streams."""
        return super().width + self.streams
