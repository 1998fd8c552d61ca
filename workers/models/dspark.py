"""DSpark, which drafts a block of tokens in one pass, from the hidden states of some of the model's late layers."""

import functools

import numpy as np
import torch
from torch import Tensor

from latentserve.kernels.quantized import dequantize
from latentserve.kernels.tokens import Tokens
from latentserve.kernels.transfer import upload
from latentserve.kernels.types import NO_SLOT, PageTable
from latentserve.workers.distributed.gather_scatter import GatherScatter
from latentserve.workers.kv_cache.cache import LayerState
from latentserve.workers.layers.compressed.draft_block import DraftBlockAttention
from latentserve.workers.layers.linear import Linear
from latentserve.workers.layers.loading import Weights
from latentserve.workers.models.decoder import Decoder
from latentserve.workers.models.mtp import BundledDecoder
from latentserve.workers.models.v4_drafters import DSparkSpec


class DSparkDecoder(BundledDecoder):
    """Its input is a sequence's last token and then noise tokens. All it knows of earlier ones is in its windows."""

    def __init__(self, main: Decoder, max_tokens: int) -> None:
        super().__init__(main)
        assert isinstance(main.model.mtp_kind, DSparkSpec)
        self.spec = main.model.mtp_kind
        self.tapped = self.new_rows(max_tokens, len(self.spec.taps) * self.model.hidden)
        for index, columns in zip(self.spec.taps, self.tapped.split(self.model.hidden, dim=1), strict=True):
            main.taps[index] = functools.partial(self._keep_mean, columns)

    def load_outer(self, first: Weights, last: Weights) -> None:
        self.project = Linear(self.kernels, "main_proj")
        self.project.load(first)
        self.projected_norm = first.exact("main_norm")
        self.norm = self.residual.load_final(last, 1.0)
        if self.ranks.rank == 0:
            table = dequantize(last.read("markov_head.embed"))
            self.markov_table = table.to(self.kernels.device, self.kernels.dtype, copy=True)
            self.markov_head = Linear(self.kernels, "markov_head.head")
            self.markov_head.load(last)

    def remember(self, table: PageTable, cache: dict[int, LayerState]) -> None:
        """Put the tokens of the model's latest step into every layer's window."""
        mixers = [layer.mixer for layer in self.layers.values() if isinstance(layer.mixer, DraftBlockAttention)]
        if not mixers:  # This rank has no heads.
            return
        tokens = Tokens(table)
        if self.model.data_parallel:
            local, owner = np.divmod(tokens.state, self.ranks.size)
            tokens.state = np.where(owner == self.ranks.rank, local, NO_SLOT)
        slots = tokens.ring_slots(mixers[0].spec.ring)
        kept = np.flatnonzero(slots != NO_SLOT)
        indices = upload(torch.from_numpy(np.concatenate([tokens.position, kept, slots[kept]])), self.kernels.device)
        positions, sources, targets = indices.split([tokens.count, len(kept), len(kept)])
        projected = self.project(self.tapped[: tokens.count])
        x = self.kernels.norm(projected, self.projected_norm, self.model.residual.epsilon)
        cos_sin = self.rotary_tables[0][positions]
        for index, mixer in enumerate(mixers):
            cache[index]["window"].flatten(0, 1)[targets] = mixer.window_rows(x, cos_sin)[sources].float()

    def markov_bias(self, previous: Tensor) -> Tensor:
        """On rank 0, return what each of these tokens adds to the logits of the draft after it."""
        return self.markov_head(self.markov_table[previous].to(self.kernels.activations))

    def _keep_mean(self, columns: Tensor, rows: Tensor, data_parallel: GatherScatter | None) -> None:
        mean = rows.unflatten(1, (-1, self.model.hidden)).mean(1)
        whole = data_parallel.all_gather(mean) if data_parallel else mean
        columns[: len(whole)] = whole
