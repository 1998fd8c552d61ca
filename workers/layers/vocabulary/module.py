"""One rank's rows of the embedding and of the head."""

import torch
import torch.nn.functional as F
from torch import Tensor

from latentserve.kernels.quantized import Quantized
from latentserve.kernels.types import Matrices
from latentserve.workers.layers.batch import ImageRows
from latentserve.workers.layers.block import LayerContext
from latentserve.workers.layers.linear import Linear
from latentserve.workers.layers.loading import Weights
from latentserve.workers.layers.lora import Deltas, Sites, Stacked, Update
from latentserve.workers.layers.vocabulary.spec import VocabularySpec


class Head:
    def __init__(self, spec: VocabularySpec, context: LayerContext) -> None:
        self.ranks = context.ranks
        self.cap = spec.logit_cap
        self.linear = Linear(context.kernels, spec.head_weight(context.shard).name.removesuffix(".weight"))
        self.widths = [len(spec.own_tokens(shard)) for shard in context.shard.of_every_rank()]

    def __call__(self, x: Tensor, update: Update | None = None) -> Tensor | None:
        """Rank 0 gets the logits [tokens, vocabulary], in float32. A drafter shares the head, but not its `update`."""
        own = update.add(self.linear(x), x) if update else self.linear(x)
        padding = max(self.widths) - own.shape[1]
        shares = self.ranks.gather(F.pad(own, (0, padding)) if padding else own)
        if shares is None:
            return None
        if len(self.widths) > 1:
            own = torch.cat([share[:, :width] for share, width in zip(shares, self.widths, strict=True)], 1)
        return own.float().div_(self.cap).tanh_().mul_(self.cap) if self.cap else own.float()


class Embedding:
    """A token of another rank gives zeros, so that the ranks' results can be summed."""

    def __init__(self, spec: VocabularySpec, context: LayerContext) -> None:
        self.spec = spec
        self.kernels = context.kernels
        self.ranks = context.ranks
        self.first = spec.own_tokens(context.shard).start

    def load(self, weights: Weights, head: Head | None) -> None:
        """A quantized head that is tied to the embedding serves as the table too."""
        self.table: Matrices | Tensor
        if head and self.spec.tied and head.linear.matrices[0].format:
            self.table = head.linear.matrices[0]
        elif isinstance(rows := weights.read("model.embed_tokens"), Quantized):
            self.table = weights.pack(rows)
        else:  # A row of zeros at each end stands for the tokens of the other ranks.
            self.table = self.kernels.new_table(len(rows) + 2, rows.shape[1])
            self.table[0] = self.table[-1] = 0
            self.table[1:-1] = rows

    def open_update(self, sites: Sites) -> Update | None:
        """Each token is a matrix of the update, whose first factor is that token's column and multiplies a 1."""
        name = sites.name("model.embed_tokens")
        tokens = sites.specs[name].rows or range(0)

        def build(deltas: Deltas) -> Stacked:
            a, b = deltas[name]
            return b[tokens.start : tokens.stop, :, None], a[None]

        return sites.open([name], build, (len(tokens), 1), (1, self.spec.hidden))

    def __call__(self, ids: Tensor, update: Update | None = None, images: ImageRows | None = None) -> Tensor:
        if isinstance(self.table, Matrices):
            found = self.kernels.lookup(ids - self.first if self.first else ids, self.table)
        else:
            found = self.table[(ids - (self.first - 1)).clamp_(0, len(self.table) - 1)].to(self.kernels.activations)
        if update:
            update.add(found, found.new_ones(len(ids), 1), (ids - self.first).int()[:, None])
        if self.spec.embedding_scale != 1:
            found.mul_(self.spec.embedding_scale)
        if images:  # The sum brings them to the other ranks.
            found[images.tokens] = 0 if images.rows is None else images.rows.to(found.dtype)
        return self.ranks.all_reduce(found)
