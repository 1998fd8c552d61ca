"""Several residual streams, which each block reads by the weights that the block before it derived."""

import torch
from torch import Tensor

from latentserve.kernels import hyper
from latentserve.kernels.hyper import HyperConnection
from latentserve.workers.layers.hyper.module import HyperResidual
from latentserve.workers.layers.residual.module import Stream


class LaggedResidual(HyperResidual):
    def expand(self, embedded: Tensor) -> Stream:
        """The first block reads the first stream alone."""
        lagging = embedded.new_zeros(len(embedded), self.spec.streams)
        lagging[:, 0].fill_(1)
        return Stream(torch.cat([*[embedded] * self.spec.streams, lagging], dim=1))

    def read(self, stream: Stream, loaded: HyperConnection) -> Tensor:
        lagging = self._unpack(stream)
        update = stream.take_update()
        x, stream.coefficients = self.kernels.read_streams(stream.rows, loaded, update, stream.coefficients, lagging)
        return x

    def streams(self, stream: Stream) -> Tensor:
        self._unpack(stream)
        update = stream.take_update()
        if update is not None and stream.coefficients is not None:
            hyper.write(stream.rows, update, stream.coefficients)
        return stream.rows.unflatten(1, (self.spec.streams, -1))

    def settle(self, stream: Stream) -> Tensor:
        rows = self.streams(stream).flatten(1)
        return torch.cat([rows, self._unpack(stream).to(rows.dtype)], dim=1)

    def collapse(self, stream: Stream, loaded: Tensor | HyperConnection) -> Tensor:
        """The head reads by the last block's weights."""
        assert isinstance(loaded, Tensor)
        streams = self.streams(stream)
        mixed = (self._unpack(stream)[..., None] * streams).sum(1)
        return self.kernels.norm(mixed.to(streams.dtype), loaded, self.epsilon)

    def _unpack(self, stream: Stream) -> Tensor:
        """Return the weights for reading. They end the rows of a stream that has just been begun or resumed."""
        if stream.lagging is None:
            rows, lagging = stream.rows.tensor_split([-self.spec.streams], dim=1)
            stream.rows = rows.new_empty(rows.shape).copy_(rows)
            stream.lagging = lagging.new_empty(lagging.shape, dtype=torch.float32).copy_(lagging)
        return stream.lagging
