"""Several residual streams. Each block reads a weighted sum of them, and its result is added as they are mixed."""

import torch
import torch.nn.functional as F
from torch import Tensor

from latentserve.kernels import hyper
from latentserve.kernels.hyper import HyperConnection
from latentserve.kernels.reference import Kernels
from latentserve.workers.layers.hyper.spec import CONNECTIONS, HEAD, HyperSpec
from latentserve.workers.layers.loading import Weights
from latentserve.workers.layers.residual.module import Residual, Stream


class HyperResidual(Residual):
    def __init__(self, spec: HyperSpec, kernels: Kernels) -> None:
        super().__init__(spec, kernels)
        self.spec = spec

    def load_layer(self, weights: Weights, index: int) -> tuple[HyperConnection, HyperConnection]:
        norms = super().load_layer(weights, index)
        mixer, mlp = (self.load_connection(weights, name, norm) for name, norm in zip(CONNECTIONS, norms, strict=True))
        return mixer, mlp

    def load_final(self, weights: Weights, scale: float) -> Tensor | HyperConnection:
        norm = super().load_final(weights, scale)
        return self.load_connection(weights, HEAD, norm) if self.spec.learned_head else norm

    def expand(self, embedded: Tensor) -> Stream:
        return Stream(embedded.repeat(1, self.spec.streams))

    def read(self, stream: Stream, loaded: HyperConnection) -> Tensor:
        update = stream.take_update()
        x, stream.coefficients = self.kernels.read_streams(stream.rows, loaded, update, stream.coefficients)
        return x

    def settle(self, stream: Stream) -> Tensor:
        update = stream.take_update()
        assert update is not None and stream.coefficients is not None
        hyper.write(stream.rows, update, stream.coefficients)
        return stream.rows

    def collapse(self, stream: Stream, loaded: Tensor | HyperConnection) -> Tensor:
        """Given only a norm, the head reads the mean of the streams."""
        if isinstance(loaded, HyperConnection):
            return self.read(stream, loaded)
        mean = self.settle(stream).unflatten(1, (self.spec.streams, -1)).mean(1)
        return self.kernels.norm(mean, loaded, self.epsilon)

    def load_connection(self, weights: Weights, name: str, norm: Tensor) -> HyperConnection:
        """A head only reads. Its logits for writing and mixing are zeros, so that the blocks' kernel serves it too."""
        spec = self.spec
        projection, bias, scales = (weights.exact(f"{name}_{part}", "") for part in ("fn", "base", "scale"))
        kinds = projection.split(spec.logits[: len(scales)])
        missing = sum(spec.logits) - len(bias)
        scaled = torch.cat([rows * scale for rows, scale in zip(kinds, scales, strict=True)])
        scaled, bias = F.pad(scaled, (0, 0, 0, missing)), F.pad(bias, (0, missing))
        return HyperConnection(scaled, bias, norm, self.epsilon, spec.sinkhorn_rounds, spec.sinkhorn_epsilon)
