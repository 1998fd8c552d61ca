"""What every kind of block declares about itself. None of this needs torch."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from latentserve.workers.kv_cache.spec import FixedState, PagedState
from latentserve.workers.layers.rotary import Rotary
from latentserve.workers.layers.shard import Shard
from latentserve.workers.layers.weight_spec import WeightSpec


@dataclass(frozen=True, kw_only=True)
class BlockSpec(ABC):
    """One of a layer's two blocks."""

    module: ClassVar[str]  # The class that computes it, as "package.module:Class". Only a rank imports that.
    reads_token_ids: ClassVar[bool] = False

    hidden: int

    @property
    def routed_experts(self) -> int:
        return 0

    @abstractmethod
    def weights(self, shard: Shard) -> Iterator[WeightSpec]:
        """The tensors that a rank reads, named within the block."""

    def unused_weights(self) -> Iterator[WeightSpec]:
        """Tensors that a checkpoint may hold for this block, and that nothing reads."""
        return iter(())

    @abstractmethod
    def activations(self, shard: Shard, sharded_cache: bool) -> int:
        """An upper bound on the values that the block holds for one token of a decode."""

    def routed_activations(self, shard: Shard) -> int:
        """The part of `activations` that belongs to the routed experts."""
        return 0


@dataclass(frozen=True, kw_only=True)
class MixerSpec(BlockSpec):
    """The block that mixes tokens: attention of some kind."""

    features: ClassVar[frozenset[str]] = frozenset()  # As `protocol/features.py` names them.

    heads: int
    rotary: Rotary

    @abstractmethod
    def own_heads(self, shard: Shard) -> range: ...

    @abstractmethod
    def state(self, shard: Shard) -> list[PagedState]:
        """The state that the block keeps for each token."""

    def fixed_state(self, shard: Shard) -> list[FixedState]:
        """The state that the block keeps for each sequence, however long that is."""
        return []

    @property
    def standalone(self) -> "MixerSpec":
        """The same block, computing for itself whatever it takes from an earlier layer.

        Layers whose standalone specs are equal share one plan for each step.
        """
        return self

    def warm_up_chunks(self, max_tokens: int) -> list[tuple[int, int]]:
        """List the prefill chunks, as (context, length), at which the block takes another path or peaks in memory."""
        return []
