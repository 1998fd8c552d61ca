"""The sizes and weights of the embedding and the head."""

from dataclasses import dataclass

from latentserve.workers.layers.shard import ALIGNMENT, Shard
from latentserve.workers.layers.weight_spec import Role, WeightSpec, matrix


@dataclass(frozen=True)
class VocabularySpec:
    size: int
    hidden: int
    tied: bool  # Whether the embedding is the head too.
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None  # If set, a logit becomes cap * tanh(logit / cap).

    def own_tokens(self, shard: Shard) -> range:
        return shard.split(self.size, ALIGNMENT)

    def embedding_weight(self, shard: Shard) -> WeightSpec:
        """Declare the embedding. A token only looks up one row, so it counts as no matmul."""
        return self._table("model.embed_tokens", "token_embd", shard)._replace(used=0.0)

    def head_weight(self, shard: Shard) -> WeightSpec:
        return self.embedding_weight(shard)._replace(used=1.0) if self.tied else self._table("lm_head", "output", shard)

    def _table(self, name: str, gguf: str, shard: Shard) -> WeightSpec:
        return matrix(name, gguf, self.size, self.hidden, rows=self.own_tokens(shard), role=Role.VOCABULARY)
