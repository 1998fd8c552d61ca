"""Engram for one rank's heads. The host looks the rows up before a step, so graphs only read them from a buffer."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from latentserve.kernels.tokens import Tokens
from latentserve.kernels.transfer import beside, upload
from latentserve.kernels.types import NO_SLOT
from latentserve.workers.distributed.collectives import Collectives
from latentserve.workers.layers.block import LayerContext
from latentserve.workers.layers.engram.classes import classes_by_token
from latentserve.workers.layers.engram.spec import TABLE, EngramSpec
from latentserve.workers.layers.linear import Linear
from latentserve.workers.layers.loading import Weights

LEAST_MATCH = 1e-6


class Engram:
    def __init__(self, spec: EngramSpec, context: LayerContext) -> None:
        self.spec = spec
        self.kernels = context.kernels
        self.ranks = Collectives() if context.shard.data_parallel else context.ranks  # The ranks that split the heads.
        self.project = Linear(self.kernels, "wkv")
        self.heads = np.array(spec.own_heads(context.shard), np.int64)
        self.first_rows = np.array([each.start for each in spec.buckets])[self.heads]
        self.sizes = np.array([len(each) for each in spec.buckets])[self.heads]
        heads_per_length = len(spec.buckets) // (len(spec.multipliers) - 1)
        self.reaches = 1 + self.heads // heads_per_length  # How many tokens back each head's n-gram begins.

    def load(self, weights: Weights) -> None:
        factors = torch.stack([weights.exact(name, kind="") for name in self.spec.gate_factors])
        self.gate = factors.prod(0) * self.spec.hidden**-0.5
        self.classes = classes_by_token(self.spec.classes, weights.source.tokenizer_file())
        if len(self.heads):
            self.project.load(weights)
            self.table = weights.source.table(f"{weights.prefix}{TABLE}.weight")

    def reserve(self, max_tokens: int) -> None:
        """Allocate the buffer for the looked-up rows. A captured graph needs it at a fixed address."""
        shape = max_tokens, len(self.heads) * self.spec.width
        self.rows = torch.zeros(shape, dtype=self.kernels.activations, device=self.kernels.device)

    def look_up(self, ids: np.ndarray, tokens: Tokens, rings: Tensor) -> None:
        """Bring the rows of a step's tokens to the device. rings: [states, ring, 1]."""
        ngrams = self._advance(self.classes[ids], tokens, rings.view(-1))
        if len(self.heads):
            hashes = np.bitwise_xor.accumulate(ngrams * np.array(self.spec.multipliers), axis=1)
            found = self.table(np.ravel(hashes[:, self.reaches] % self.sizes + self.first_rows))
            self.rows[: len(ids)] = upload(found.to(self.rows.dtype).view(len(ids), -1), self.rows.device)

    def _advance(self, classes: np.ndarray, tokens: Tokens, rings: Tensor) -> np.ndarray:
        """Return the classes of each token and of those before it, and keep the latest for the next step."""
        spec = self.spec
        back = np.arange(len(spec.multipliers))
        position, state = tokens.position[:, None] - back, tokens.state[:, None]
        is_in_step = position >= tokens.first[:, None]
        is_kept = ~is_in_step & (position >= 0) & (state != NO_SLOT)
        own = classes[(np.arange(len(classes))[:, None] - back).clip(min=0)]
        ngrams = np.where(is_in_step, own, self.classes[spec.classes.padding])
        ngrams[is_kept] = rings[beside(rings, (state * spec.ring + position % spec.ring)[is_kept])].cpu().numpy()

        slots = tokens.ring_slots(spec.ring).astype(np.int64)
        is_new = slots != NO_SLOT
        rings[beside(rings, slots[is_new])] = beside(rings, classes[is_new].astype(np.float32))
        return ngrams

    def __call__(self, streams: Tensor) -> None:
        """Add to streams [tokens, streams, hidden], in place."""
        tokens, count, hidden = streams.shape
        own = self.project(self.rows[:tokens]) if len(self.heads) else streams.new_zeros(tokens, (count + 1) * hidden)
        keys, value = self.ranks.all_reduce(own).view(tokens, -1, hidden).float().tensor_split([count], dim=1)
        queries, keys = (F.rms_norm(each, [hidden], eps=self.spec.epsilon) for each in (streams.float(), keys))
        match = (queries * self.gate * keys).sum(2, keepdim=True)
        streams.addcmul_(self.kernels.sigmoid(match.abs().clamp_(min=LEAST_MATCH).sqrt_().copysign_(match)), value)
