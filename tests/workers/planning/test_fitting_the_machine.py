"""What a start chooses by itself, and what it advises. The GPU's memory is a mock."""

import pytest
import shapes
import torch
import torch.distributed as dist
from engines import PLAIN, open_rank

from latentserve.workers.checkpoint.gguf.files import choose
from latentserve.workers.checkpoint.manifest import declared_model
from latentserve.workers.executor import context
from latentserve.workers.executor.memory import MemoryShare
from latentserve.workers.inspection import planned_model
from latentserve.workers.planning import capacity
from latentserve.workers.planning.capacity import GIB, USABLE, Room, check_fit, mtp_fits, needed_host_layers
from latentserve.workers.planning.footprint import Footprint, host_layers
from latentserve.workers.planning.gguf_sizes import gguf_versions
from latentserve.workers.protocol.startup import Options, StartupError
from latentserve.workers.rank import Rank

R1 = declared_model(shapes.V3 | shapes.FP8 | {"num_nextn_predict_layers": 1})


@pytest.mark.parametrize(
    ("gpu", "host", "flags", "layers"),
    [
        (800, 1024, {}, 0),
        (80, 1024, {}, 54),  # Of 647 GiB, 72 may stay, and a layer's experts take 10.83.
        (80, 1024, {"max_context": 160_000}, 55),  # That is 10.5 GiB of cache.
        (80, 1024, {"speculate": "mtp"}, 55),
        (24, 1024, {"speculate": "mtp"}, 58),  # Its experts follow the last layer's.
        (80, 590, {"max_context": 160_000}, 54),  # The host holds no more.
        (80, 256, {}, 0),
        (8, 1024, {}, 0),
    ],
)
def test_as_many_experts_move_as_must_and_none_if_that_does_not_help(gpu, host, flags, layers):
    options = Options(device="cuda", **flags)
    assert needed_host_layers(R1, options, 1, Room.of(R1, options, gpu * GIB, host * GIB)) == layers


@pytest.mark.parametrize(
    ("gpu", "flags", "fits"),
    [
        (48, {"cpu_experts": 57}, False),  # The layer would leave 14,475 tokens of cache, and nothing else.
        (48, {"cpu_experts": 57, "expert_streaming_threshold": 0}, True),
        (48, {"cpu_experts": 58}, True),
        (25, {"cpu_experts": 58}, True),  # There is no room to stream either way.
    ],
)
def test_the_mtp_layer_leaves_streaming_its_room(gpu, flags, fits):
    options = Options(device="cuda", **flags)
    assert mtp_fits(R1, options, 0, 1, Room.of(R1, options, gpu * GIB, 768 * GIB)) == fits


def test_host_buffers_are_counted_for_the_longest_step_that_may_not_stream():
    def buffers(**flags):
        return Footprint.of(R1, Options(device="cuda", cpu_experts="all", **flags), 0, 1).host_step_bytes

    assert buffers() == buffers(max_num_batched_tokens=8192) == 8 * buffers(expert_streaming_threshold=0)


def test_a_context_beyond_the_models_names_llama_cpps_flag_and_the_way_out():
    with pytest.raises(StartupError, match=r"-c or --max-model-len.*leave it out"):
        R1.context_under(R1.context + 1)


def test_ranks_agree_on_the_smallest_gpu(monkeypatch):
    monkeypatch.setattr(context, "open_device", torch.device)
    monkeypatch.setattr(context, "free_memory", lambda *_: (None, 800 * GIB, 1024 * GIB))
    store = dist.HashStore()
    store.set("room for experts/device/1", str(40 * GIB))
    store.set("room for experts/host/1", str(1024 * GIB))
    own = context.RankContext(store, 0, 2, device="cuda:0")
    for threshold, layers in [(0, 54), (None, 55)]:  # Streaming needs the room of one more layer.
        options = Options(device="cuda", expert_streaming_threshold=threshold)
        assert context.place_experts(own, options, R1, None)[0].cpu_experts == layers
    assert context.place_experts(own, Options(device="cuda", cpu_experts=0), R1, None)[0].cpu_experts == 0


def test_a_rank_moves_experts_by_itself_and_says_so(checkpoint, monkeypatch, caplog):
    flags = {"model": str(checkpoint("v3")), "kernels": "reference", "cache_tokens": 64, "max_num_seqs": 2}
    options = Options(
        **PLAIN | flags | {"device": "cuda", "max_num_batched_tokens": 32, "expert_streaming_threshold": 0}
    )
    whole = Footprint.of(planned_model(options), options, 0, 1)
    monkeypatch.setattr(capacity, "KERNEL_BYTES", 0)
    monkeypatch.setattr(context, "open_device", lambda name: torch.device("cpu"))
    memory = (whole.weight_bytes + 63 * whole.token_bytes) / USABLE
    monkeypatch.setattr(context, "free_memory", lambda *_: (MemoryShare(1), memory, GIB))
    rank = Rank.load(context.RankContext(dist.HashStore(), device="cuda:0"), options)
    assert len(rank.runner.decoder.cpu_experts.layers) == 1
    assert "(--cpu-experts 1)" in rank.facts.advice and rank.facts.advice in caplog.text


def test_n_cpu_moe_counts_the_dense_layers():
    def moved(count):
        return host_layers(R1, Options(device="cuda", cpu_experts=f"below:{count}"))

    assert (moved(3), moved(40), moved(999)) == ([], list(range(3, 40)), list(range(3, 61)))


def test_gguf_sizes_follow_the_types_bits():
    """R1 has 671B weights, of 8.5 bits in Q8_0 and 6.5625 in Q6_K."""
    sizes = {kind: size / 1e9 for kind, size, _ in gguf_versions(R1)}
    assert (sizes["Q8_0"], sizes["Q6_K"]) == pytest.approx((713, 551), rel=0.01)


@pytest.mark.parametrize(("host", "advice"), [(400, r"GGUF of about 37\d GB \(Q4_K\) would"), (64, "No GGUF would")])
def test_a_start_that_cannot_fit_names_the_gguf_that_would(host, advice):
    with pytest.raises(StartupError, match=advice):
        check_fit(R1, Options(device="cuda"), 0, 1, 24 * GIB, host * GIB)


@pytest.mark.parametrize("tags", [["Q4_K_M", "Q8_0", "F16"], ["Q8_0", "F16"], ["F16", "Q2_K"]])
def test_a_repository_with_no_tag_gives_llama_cpps_choice(tags):
    assert choose("a/b", [f"m-{tag}.gguf" for tag in tags], "latest") == f"m-{tags[0]}.gguf"


def test_the_estimate_of_adapter_slots_is_near_what_a_rank_allocates(checkpoint):
    flags = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 6, "dtype": "float32"}
    rank = open_rank(checkpoint("v3"), kernels="reference", cache_tokens=64, max_num_batched_tokens=32, **flags)
    held = sum(site.buffers.a.nbytes + site.buffers.b.nbytes for site in rank.adapters.slots.sites)
    planned = Footprint.of(rank.runner.decoder.model, Options(device="cuda", **flags), 0, 1)
    assert planned.slot_bytes == pytest.approx(held, rel=0.15)


def test_threads_are_divided_among_a_groups_ranks_on_a_host():
    store = dist.HashStore()
    store.set("host/1", "a")
    own = context.RankContext(store, 0, 2, "a", "cuda", cores=64, groups=2)
    assert [context.share_host(own, Options(threads=threads)).threads for threads in (None, 6, 1)] == [16, 3, 1]
