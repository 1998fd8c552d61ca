"""In float32 no two settings together change a seeded reply. A new feature adds its row to `SETTINGS`."""

import dataclasses
import functools
import itertools
import random
from unittest import mock

import pytest
import tiny
import tiny_adapters
import tiny_drafters
import tiny_v41
import torch
from adapting import offer
from engines import flush, open_rank, outputs_of, set_draft_lengths
from groups import open_group
from seeing import noise_image, with_noise_tower
from speculating import write_draft_model, write_predicting

from latentserve.workers import rank as ranks
from latentserve.workers.executor.startup import device_features
from latentserve.workers.layers.offload import expert_cache
from latentserve.workers.protocol.features import (
    COMPRESSED,
    ENGRAM,
    EXCLUSIONS,
    GROUPED_QUERY,
    NO_EXPERTS,
    OVERLAP,
    SPARSE,
    features_of,
    resolve,
)
from latentserve.workers.protocol.messages import BACKGROUND, Key, Sampling, Scope, Submit
from latentserve.workers.protocol.startup import Options, StartupError
from latentserve.workers.tiers.disk import DiskTier
from latentserve.workers.tiers.host import HostTier
from latentserve.workers.tiers.node_cache import NodeCache

pytestmark = pytest.mark.usefixtures("dequantize_once")

# Latent attention with experts, the same made sparse, a hybrid, compressed attention, and windowed grouped queries.
MODELS = {"v3": set(), "glm5": {SPARSE}, "glm5-next": {SPARSE}, "v4": {COMPRESSED}}
MODELS |= {"mistral": {GROUPED_QUERY, NO_EXPERTS}}
# These relatives meet only the crowded cases.
RELATIVES = {"v4-mtp": {COMPRESSED}, "v4-dspark": {COMPRESSED}, "v41-dspark": {COMPRESSED}}
RELATIVES |= {"v41": {COMPRESSED, ENGRAM}, "mistral-large4": {SPARSE}}
# V4's wide pools have 32 tokens here, so that the replies cross their edges.
SHORT_POOLS = {"compress_ratios": [128, 4, 0, 128]}
SHORT_POOLS |= {"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 32}}
# The plain path has the first value of each. Those that are fields of `Options` are passed on.
SETTINGS = {
    "model": list(MODELS),
    "kernels": ["reference", "cpu"],
    "dtype": ["float32", "auto"],  # The checkpoints are in float32. Any other dtype makes another model.
    "quantization": [None, "int4"],  # It makes another model too, which has a plain path of its own.
    "enable_lora": [False, True],  # So do adapters. The requests then mix the base with three, which share two slots.
    "cpu_experts": [None, 1],
    "expert_copies": [False, True],  # Long steps stream the host's experts, and the others have a cache of a few.
    "cache_tokens": [2048, 128],
    "max_num_batched_tokens": [256, 19],
    "max_num_seqs": [1, 5],
    "enforce_eager": [False, True],
    "overlap": [False, True],
    "enable_prefix_caching": [True, False],
    "spill_dir": [None, "spill"],
    "host_cache": [False, True],
    "resumed": [False, True],
    "beside_batch": [False, True],  # Two of the requests are a batch's rows, which the others interrupt.
    "speculate": ["off", "ngram", "auto", "model"],  # `auto` is the MTP layer, where there is one.
    "tensor_parallel": [1, 2],
    "pipeline_parallel": [1, 2],
    "data_parallel_attention": [False, True],
    "shard_cache": [False, True],
    "deterministic": [False, True],
    "threads": [None, 4],  # A rank has one thread here unless it is given more.
}
PLAIN = {name: values[0] for name, values in SETTINGS.items()}
MAY_GIVE_WAY = {"--cpu-experts": "cpu_experts", OVERLAP: "overlap"}  # Each feature's row in `SETTINGS`.
# Each of these makes a case up to twice as slow, so a case has one only if it then covers more.
COSTLY = {"kernels": "reference", "max_num_seqs": 1, "tensor_parallel": 2, "pipeline_parallel": 2}
COSTLY |= {"resumed": True, "enable_lora": True, "threads": 4}
NEED_TWO_RANKS = {"data_parallel_attention", "shard_cache"}
EXPERT_COPIES = {"expert_streaming_threshold": 12, "expert_cache_gb": 2e-4}
FIELDS = {field.name for field in dataclasses.fields(Options)} - {"model"}
ADAPTED = r".*\.(q_proj|q_b_proj|kv_b_proj|o_proj|o_b_proj)"
SAMPLINGS = [
    {"temperature": 0},
    {},
    {"top_p": 0.8, "top_k": 40},
    {"frequency_penalty": 1.0, "repetition_penalty": 1.2},
    {"grammar": "start: /([a-f]{3} ){30}/", "stop_tokens": frozenset([1])},
]


def options_of(case):
    own = {name: value for name, value in case.items() if name in FIELDS} | {"max_loras": 2, "max_lora_rank": 4}
    return own | (EXPERT_COPIES if case["expert_copies"] else {})


def features(case):
    own = (MODELS | RELATIVES)[case["model"]]
    return features_of(Options(**options_of(case))) | own | ({OVERLAP} if case["overlap"] else set())


def refusals(case):
    asked = features(case)
    return [row for row in EXCLUSIONS if not row.gives_way and {row.feature, row.other} <= asked]


def without_effect(case):
    """The settings that this case asks for in vain."""
    idle = {MAY_GIVE_WAY[feature] for feature in resolve(features(case))}
    idle |= {"expert_copies"} if case["expert_copies"] and ("cpu_experts" in idle or not case["cpu_experts"]) else set()
    return idle | {name for name in NEED_TWO_RANKS if case[name] and case["tensor_parallel"] == 1}


def simplest_case(values):
    """It has these values, and whatever they need to have an effect."""
    kernels = "cpu" if dict(values).get("deterministic") else PLAIN["kernels"]
    cpu_experts = 1 if dict(values).get("expert_copies") else None
    return PLAIN | {"tensor_parallel": 2, "kernels": kernels, "cpu_experts": cpu_experts} | dict(values)


def covering(wanted):
    """A few cases that hold each of the `wanted` tuples of values, with as much effect as those can have together."""
    rng = random.Random(0)
    missing = {values: dict(values).keys() - without_effect(simplest_case(values)) for values in wanted}

    def covered(case):
        if refusals(case):
            return []
        idle = without_effect(case)
        held = itertools.combinations(case.items(), len(wanted[0]))
        return [values for values in held if values in missing and not idle & missing[values]]

    def worth(case):
        return len(covered(case)), -len(case.items() & COSTLY.items())

    while missing:
        case = simplest_case(next(iter(missing)))
        for name in rng.sample(list(SETTINGS), len(SETTINGS)) * 2:
            values = rng.sample(SETTINGS[name], len(SETTINGS[name]))
            case = max((case | {name: value} for value in values), key=worth)
        for values in covered(case):
            del missing[values]
        yield case


def cases(found):
    return pytest.mark.parametrize("case", list(found), ids=lambda case: "-".join(map(str, case.values())))


VALUES = [(name, value) for name, values in SETTINGS.items() for value in values]
PAIRS = [(one, other) for one, other in itertools.combinations(VALUES, 2) if one[0] != other[0]]
REFUSED = [pair for pair in PAIRS if refusals(simplest_case(pair))]


def requests(logprobs=None, digests=()):
    """They share a prefix, and together they overflow the small cache. The second and fourth have images."""
    adapters = itertools.cycle([*digests, ""])
    rng = random.Random(0)
    shared = rng.choices(range(tiny.VOCABULARY), k=35)
    for number, fields in enumerate(SAMPLINGS):
        prompt = shared[: rng.choice([1, 35])] + rng.choices(range(tiny.VOCABULARY), k=rng.randint(0, 20))
        sampling = Sampling(number, 24, logprobs=logprobs, **fields)
        images = ()
        if number % 2:  # Text interrupts the first image's rows, and the second ends the prompt.
            prompt = shared + prompt[-3:] + shared[:5]
            images = noise_image(0, ((12, 7), (20, 13))), noise_image(number, ((len(prompt) - 6, 6),))
        yield Submit(Key(str(number), 0, 0), prompt, sampling, scope=Scope(adapter=next(adapters)), images=images)


def outputs_beside_batch(engine, submits):
    outputs = engine.handle([dataclasses.replace(row, priority=BACKGROUND) for row in submits[:2]])
    for submit in submits[2:]:
        for _ in range(4):
            outputs += engine.step()
        outputs += engine.handle([submit])
    while engine.busy or engine.intake.pending:
        outputs += engine.turn()
    return [[output for output in outputs if output.key == each.key] for each in submits]


def draws_of(outputs):
    """Each token with its score, if the request asked for those."""
    return [draw for output in outputs for draw in itertools.zip_longest(output.tokens, output.scores or [])]


def replies_of(engine, case, submits):
    run = outputs_beside_batch if case["beside_batch"] else outputs_of
    first = list(map(draws_of, run(engine, submits)))
    flush(engine)
    if not case["resumed"]:
        return [first]
    # As after a fault, onto whatever the cache and the tiers still hold.
    again = [
        dataclasses.replace(submit, generated=[token for token, _ in reply[:15]])
        for submit, reply in zip(submits, first, strict=True)
    ]
    rests = map(draws_of, outputs_of(engine, again))
    return [first, [reply[:15] + rest for reply, rest in zip(first, rests, strict=True)]]


@pytest.fixture(scope="module")
def checkpoint(checkpoint, predicting, tmp_path_factory):
    """Here v3's heads fill whole blocks of int4, so that two ranks can share them out. glm5's stay on one."""
    writers = {
        "v3": functools.partial(write_predicting, "v3", v_head_dim=32),
        "v4": functools.partial(tiny.write, "v4", **SHORT_POOLS),
        "v41": tiny_v41.write,
    }
    writers |= {name: functools.partial(tiny_drafters.write, name) for name in tiny_drafters.CONFIGS}

    @functools.cache
    def folder(name):
        if name in writers:
            return writers[name](tmp_path_factory.mktemp(name))
        return checkpoint(name) if "mistral" in name else predicting(name)

    return folder


@pytest.fixture(scope="module")
def draft_model(checkpoint, tmp_path_factory):
    return write_draft_model(checkpoint("v3"), tmp_path_factory.mktemp("draft"))


@pytest.fixture(scope="module")
def adapt(checkpoint, tmp_path_factory):
    """Gives a group the adapters of its case, and returns their digests."""

    @functools.cache
    def folder(model, seed):
        path = tmp_path_factory.mktemp("adapter")
        tiny_adapters.write(checkpoint(model), path, seed, target_modules=ADAPTED)
        return path

    return lambda group, case: [offer(group, folder(case["model"], seed)) for seed in range(3 * case["enable_lora"])]


@pytest.fixture(scope="module")
def attempts(checkpoint, draft_model, adapt, tmp_path_factory):
    """Serves a case. Returns the replies of the first attempt, and those of the second if the case is resumed."""

    def serve(case, logprobs=None, **more):
        options = options_of(case) | more
        if case["speculate"] == "model":
            options["speculate"] = str(draft_model)
        if case["data_parallel_attention"]:
            options["cache_tokens"] *= case["tensor_parallel"]
        as_on_a_gpu = {OVERLAP} if case["overlap"] else set()
        scratch = tmp_path_factory.mktemp("spill")
        with (
            mock.patch.object(ranks, "device_features", lambda decoder: device_features(decoder) | as_on_a_gpu),
            mock.patch.object(expert_cache, "PICKS_PER_SWAP", 8),
        ):
            options["spill_dir"] = case["spill_dir"] and str(scratch)
            disk = DiskTier(scratch, 1 << 30) if case["spill_dir"] and case["host_cache"] else None
            tiers = NodeCache(HostTier(1 << 20), disk) if case["host_cache"] else None
            size = Options(**options).ranks
            with open_group(checkpoint(case["model"]), size, page_store=tiers, **options) as group:
                leader = group[0]
                assert leader.engine.overlap == (case["overlap"] and "overlap" not in without_effect(case))
                engine = with_noise_tower(set_draft_lengths(leader.engine))
                return replies_of(engine, case, list(requests(logprobs, adapt(group, case))))

    return serve


@pytest.fixture(scope="module")
def plain(attempts):
    @functools.cache
    def replies(model, quantization, enable_lora):
        return attempts(PLAIN | {"model": model, "quantization": quantization, "enable_lora": enable_lora})[0]

    return replies


@pytest.mark.parametrize("model", MODELS)
def test_the_plain_path_gives_transformers_greedy_reply(checkpoint, plain, model):
    prompt, reply = next(requests()).prompt, [token for token, _ in plain(model, None, False)[0]]
    logits = tiny.oracle(checkpoint(model))(torch.tensor([prompt + reply[:-1]])).logits[0, len(prompt) - 1 :]
    assert len(reply) == 24 and reply == logits.argmax(-1).tolist()


@cases(covering([pair for pair in PAIRS if pair not in REFUSED]))
def test_any_two_settings_give_the_plain_paths_replies(attempts, plain, case):
    for replies in attempts(case):
        assert replies == plain(case["model"], case["quantization"], case["enable_lora"])


CROWDED = {"model": "glm5-next", "kernels": "cpu", "speculate": "auto", "max_num_seqs": 5, "cache_tokens": 128}
CROWDED |= {"spill_dir": "spill", "host_cache": True, "resumed": True, "beside_batch": True}
SPLITS = [{"overlap": True}, {"pipeline_parallel": 2}, {"tensor_parallel": 2, "data_parallel_attention": True}]


@cases(PLAIN | CROWDED | split for split in SPLITS)
def test_a_hybrids_mtp_layer_changes_no_reply_as_snapshots_come_and_go(attempts, plain, case):
    for replies in attempts(case):
        assert replies == plain(case["model"], None, False)


@pytest.mark.slow
@cases(PLAIN | CROWDED | {"model": model} | split for model in RELATIVES for split in SPLITS)
def test_a_crowd_changes_no_reply_of_a_relative(attempts, plain, case):
    for replies in attempts(case):
        assert replies == plain(case["model"], None, False)


@cases(map(simplest_case, REFUSED))
def test_two_settings_that_exclude_each_other_are_refused_by_name(attempts, case):
    [row] = refusals(case)
    with pytest.raises(StartupError, match=f"{row.feature} does not work with {row.other}"):
        attempts(case)


def logprobs_of(scores):
    """[tokens, vocabulary]"""
    return torch.tensor([[logprob for _, logprob in sorted(score.likeliest)] for score in scores])


def teacher_forced(engine, submit, reply):
    """The log-probabilities before each token of the reply, from one prefill."""
    sampling = Sampling(0, 1, logprobs=tiny.VOCABULARY, score_prompt=True)
    forced = dataclasses.replace(submit, prompt=submit.prompt + reply, sampling=sampling)
    [[output]] = outputs_of(with_noise_tower(engine), [forced])
    return logprobs_of(output.opening.scores[-len(reply) :])


@cases(covering([(value,) for value in VALUES]))
def test_an_fp8_cache_gives_the_plain_fp8_paths_log_probabilities_beside_every_setting(
    checkpoint, attempts, adapt, case
):
    """The last bit of a sum can decide which way a value is rounded, so a reply may differ, but its scores barely."""
    options = options_of(PLAIN | {name: case[name] for name in ("quantization", "enable_lora")})
    rounded = open_rank(checkpoint(case["model"]), kv_cache_dtype="fp8", **options)
    exact = open_rank(checkpoint(case["model"]), **options)
    digests, _ = adapt([rounded], case), adapt([exact], case)
    for replies in attempts(case, logprobs=tiny.VOCABULARY, kv_cache_dtype="fp8"):
        for submit, reply in zip(requests(digests=digests), replies, strict=True):
            tokens, scores = map(list, zip(*reply, strict=True))
            expected = teacher_forced(rounded.engine, submit, tokens)
            rounding = (teacher_forced(exact.engine, submit, tokens) - expected).abs().mean(1)
            errors = (logprobs_of(scores) - expected).abs().mean(1)
            # A value that rounds the other way may change one token's experts, so the largest error says little.
            assert len(tokens) == 24 and errors.quantile(0.9) < rounding.median() / 10
        greedy, scores = zip(*replies[0], strict=True)
        assert list(greedy) == logprobs_of(scores).argmax(1).tolist()
