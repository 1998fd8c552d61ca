"""Whether a model can be split over some ranks, with the features that the flags ask for."""

from latentserve.workers.layers.shard import WHOLE
from latentserve.workers.models.spec import ModelSpec
from latentserve.workers.protocol.features import ENGRAM, IDLE_RANK, NO_EXPERTS, features_of, resolve
from latentserve.workers.protocol.startup import Options


def splits_well(model: ModelSpec, size: int) -> bool:
    """Whether every rank gets a head. Any number of ranks works, but one with no head is idle during attention."""
    return all(mixer.own_heads(model.shard(rank, size)) for mixer in model.mixers for rank in range(size))


def repeats_cache(model: ModelSpec, size: int) -> bool:
    """Whether tensor-parallel ranks would hold copies of the same rows."""
    return any(state.groups < size for mixer in model.mixers for state in mixer.state(WHOLE))


def group_features(model: ModelSpec, options: Options, size: int) -> set[str]:
    """The features of these flags and of this model, on stages of `size` ranks."""
    features = features_of(options).union(*(mixer.features for mixer in model.whole.mixers))
    has = {NO_EXPERTS: not model.experts, IDLE_RANK: not splits_well(model.whole, size)}
    has[ENGRAM] = model.whole.mapped_bytes > 0
    features |= {feature for feature, is_so in has.items() if is_so}
    return features if size > 1 else features - {"--data-parallel-attention"}  # One rank has nothing to divide.


def check_layout(model: ModelSpec, options: Options, size: int) -> None:
    resolve(group_features(model, options, size))
