"""The drafters that checkpoints of DeepSeek V4 and V4.1 bundle: an MTP layer, or DSpark."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from latentserve.workers.layers.compressed.spec import DraftBlockSpec, WindowSpec
from latentserve.workers.layers.shard import Shard
from latentserve.workers.layers.spec import BlockSpec
from latentserve.workers.layers.weight_spec import Role, WeightSpec, matrix, vector
from latentserve.workers.models.names import Rename
from latentserve.workers.models.spec import LayerSpec, ModelSpec, MtpSpec

RENAMES = (
    Rename(r"^(mtp\.\d+)\.norm\.", r"\1.model.norm."),  # Such a drafter ends as the model does.
    Rename(r"\.markov_w1\.", ".embed."),
    Rename(r"\.markov_w2\.", ".head."),
)


@dataclass(frozen=True, kw_only=True)
class StreamsMtpSpec(MtpSpec):
    module = "latentserve.workers.models.mtp:StreamsMtpDecoder"

    def prefix(self, model: ModelSpec, index: int) -> str:
        return f"mtp.{index}"

    def outer_weights(self, model: ModelSpec, index: int, shard: Shard) -> Iterator[WeightSpec]:
        yield from (matrix(name, f"nextn.{name}", model.hidden, model.hidden) for name in ("e_proj", "h_proj"))
        yield from (vector(name, f"nextn.{name}", model.hidden) for name in ("enorm", "hnorm"))
        yield from model.mtp.residual.final_weights()


@dataclass(frozen=True, kw_only=True)
class DSparkSpec(StreamsMtpSpec):
    """Its confidence head is not read, since the draft length follows the rates of acceptance that are seen."""

    module = "latentserve.workers.models.dspark:DSparkDecoder"
    title = "DSpark drafter"

    block: int  # The tokens that one pass drafts.
    noise_token: int  # The input at each place of a block after the first.
    markov_rank: int

    def outer_weights(self, model: ModelSpec, index: int, shard: Shard) -> Iterator[WeightSpec]:
        if index == 0:
            yield matrix("main_proj", "main_proj", model.hidden, len(self.taps) * model.hidden)
            yield vector("main_norm", "main_norm", model.hidden)
        if index == self.depth - 1:
            yield from model.mtp.residual.final_weights()
        if index == self.depth - 1 and shard.rank == 0:  # Sampling comes between the Markov head's steps.
            for name in "markov_head.embed", "markov_head.head":
                yield matrix(name, name, model.vocabulary.size, self.markov_rank, role=Role.UNQUANTIZED)

    def held_values(self, model: ModelSpec) -> int:
        return len(self.taps) * model.hidden


def with_mtp_layer(model: ModelSpec, layer: LayerSpec) -> ModelSpec:
    return replace(model, mtp_layer=layer, mtp_kind=StreamsMtpSpec(taps=(len(model.layers),)))


def with_dspark(model: ModelSpec, config: Any, window: WindowSpec, mlp: BlockSpec, reads_outputs: bool) -> ModelSpec:
    """V4's DSpark reads the outputs of its target layers, and V4.1's their inputs."""
    kind = DSparkSpec(
        depth=config.num_nextn_predict_layers,
        taps=tuple(target + reads_outputs for target in sorted(set(config.dspark_target_layer_ids))),
        block=config.dspark_block_size,
        noise_token=config.dspark_noise_token_id,
        markov_rank=config.dspark_markov_rank,
    )
    if not kind.taps or not set(config.dspark_target_layer_ids) <= set(range(len(model.layers))) or kind.block < 1:
        raise ValueError("dspark_target_layer_ids must name some of the layers, and dspark_block_size be positive.")
    if not 0 <= kind.noise_token < model.vocabulary.size or kind.markov_rank < 1:
        raise ValueError("dspark_noise_token_id must be in the vocabulary, and dspark_markov_rank be positive.")
    mixer = DraftBlockSpec(**vars(window), block=kind.block)
    return replace(model, mtp_layer=LayerSpec(mixer, mlp), mtp_kind=kind)
