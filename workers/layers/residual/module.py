"""A single residual stream. Each block reads it through an RMS norm, and adds its result to it."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from latentserve.kernels.reference import Kernels
from latentserve.workers.distributed.collectives import Collectives
from latentserve.workers.layers.loading import Weights
from latentserve.workers.layers.residual.spec import FINAL_NORM, MIXER_NORM, MLP_NORM, ResidualSpec


@dataclass(slots=True)
class Stream:
    """One step's stream. A block's result waits in `update`, so that the next norm can add it in the same kernel."""

    rows: Tensor  # [tokens, width]
    update: Tensor | None = None
    ranks: Collectives | None = None  # If set, `update` is one rank's term, and is yet to be summed over these.
    coefficients: Tensor | None = None  # [tokens, any]: how `update` is to be added, if that differs by token.
    lagging: Tensor | None = None  # [tokens, streams]: how the next block reads, if the block before it decides that.
    ids: Tensor | None = None  # Set if the stage reads token IDs. A data-parallel rank too has the whole step's.

    def take_update(self) -> Tensor | None:
        """Remove the update, and return its sum over the ranks."""
        update, self.update = self.update, None
        return self.ranks.all_reduce(update) if self.ranks and update is not None else update

    def keep(self, tokens: Tensor) -> None:
        """Drop all other tokens. An `update` has already been computed for these alone."""
        self.rows = self.rows[tokens]
        if self.coefficients is not None:
            self.coefficients = self.coefficients[tokens]
        if self.lagging is not None:
            self.lagging = self.lagging[tokens]
        if self.ids is not None:
            self.ids = self.ids[tokens]


class Residual:
    """Also the base of other kinds of stream, which may load anything for their `read` and `collapse`."""

    def __init__(self, spec: ResidualSpec, kernels: Kernels) -> None:
        self.kernels = kernels
        self.epsilon = spec.epsilon

    def load_layer(self, weights: Weights, index: int) -> tuple[Any, Any]:
        """Load what `read` needs for the mixer of layer `index`, and for its MLP."""
        return weights.exact(MIXER_NORM), weights.exact(MLP_NORM)

    def load_final(self, weights: Weights, scale: float) -> Any:
        """Load what `collapse` needs. Its result is to be multiplied by `scale`."""
        return weights.exact(FINAL_NORM) * scale

    def expand(self, embedded: Tensor) -> Stream:
        return Stream(embedded)

    def read(self, stream: Stream, loaded: Any) -> Tensor:
        """Return a block's input, [tokens, hidden]."""
        update, stream.update = stream.update, None
        if stream.ranks and update is not None:
            return stream.ranks.reduce_and_norm(self.kernels, stream.rows, loaded, self.epsilon, update)
        return self.kernels.norm(stream.rows, loaded, self.epsilon, update)

    def write(self, stream: Stream, result: Tensor, ranks: Collectives | None = None) -> None:
        """Keep a block's result for the next read, which first sums it over `ranks` if they are given."""
        stream.update, stream.ranks = result, ranks

    def streams(self, stream: Stream) -> Tensor:
        """Add the last result, and return [tokens, streams, hidden] for Engram to change in place."""
        raise NotImplementedError

    def settle(self, stream: Stream) -> Tensor:
        """Return the rows with the last result added, as they cross to other ranks. `Stream(rows)` resumes them."""
        update = stream.take_update()
        assert update is not None
        return stream.rows.add_(update)

    def collapse(self, stream: Stream, loaded: Any) -> Tensor:
        """Return the head's input, [tokens, hidden]."""
        return self.read(stream, loaded)
