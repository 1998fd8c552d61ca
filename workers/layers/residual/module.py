"""A single residual stream. Each block reads it through an RMS norm, and adds its result to it."""

from dataclasses import dataclass

from torch import Tensor

from latentserve.kernels.reference import Kernels
from latentserve.workers.layers.loading import Weights
from latentserve.workers.layers.residual.spec import ResidualSpec


@dataclass(slots=True)
class Stream:
    """One step's stream. A block's result waits in `update`, so that the next norm can add it in the same kernel."""

    rows: Tensor  # [tokens, width]
    update: Tensor | None = None


class Residual:
    def __init__(self, spec: ResidualSpec, kernels: Kernels) -> None:
        self.kernels = kernels
        self.epsilon = spec.epsilon

    def load_layer(self, weights: Weights) -> tuple[Tensor, Tensor]:
        """Load what `read` needs for a layer's mixer, and for its MLP."""
        return weights.exact("input_layernorm"), weights.exact("post_attention_layernorm")

    def expand(self, embedded: Tensor) -> Stream:
        return Stream(embedded)

    def read(self, stream: Stream, norm: Tensor) -> Tensor:
        """Return a block's input, [tokens, hidden]."""
        update, stream.update = stream.update, None
        return self.kernels.norm(stream.rows, norm, self.epsilon, update)

    def write(self, stream: Stream, result: Tensor) -> None:
        stream.update = result

    def settle(self, stream: Stream) -> Tensor:
        """Return the rows with the last result added, as they cross to other ranks. `Stream(rows)` resumes them."""
        assert stream.update is not None
        return stream.rows.add_(stream.update)

    def collapse(self, stream: Stream, norm: Tensor) -> Tensor:
        """Return the head's input, [tokens, hidden]."""
        return self.read(stream, norm)
