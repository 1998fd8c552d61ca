"""In float32 no two settings together change a seeded reply. A new feature adds its row to `SETTINGS`."""

import dataclasses
import functools
import itertools
import operator
import random

import pytest
import tiny
import torch
from engines import flush, generate, set_draft_lengths
from groups import open_group

from latentserve.workers.protocol.messages import BACKGROUND, Key, Sampling, Submit

# The plain path has the first value of each. Those that `replies` does not name are passed on as `Options`.
SETTINGS = {
    "kernels": ["reference", "cpu"],
    "dtype": ["float32", "auto"],  # The checkpoints are in float32. Any other dtype makes another model.
    "quantization": [None, "int4"],  # It makes another model too, which has a plain path of its own.
    "kv_cache_dtype": ["auto", "fp8"],  # So does this.
    "cpu_experts": [None, 1],
    "cache_tokens": [2048, 128],
    "max_num_batched_tokens": [256, 19],
    "max_num_seqs": [1, 5],
    "enforce_eager": [False, True],
    "overlap": [False, True],
    "reuse": ["memory", "spill", "off"],  # The spill is refused without prefix caching.
    "resumed": [False, True],
    "beside_batch": [False, True],  # Two of the requests are a batch's rows, which the others interrupt.
    "speculate": ["off", "ngram", "auto", "model"],  # `auto` is the MTP layer, where there is one.
    "pipeline_parallel": [1, 2],
    "data_parallel_attention": [False, True],  # On two ranks in each stage.
}
# Latent attention with experts, the same made sparse, and grouped queries with a sliding window.
MODELS = ["v3", "glm5", "mistral"]
SAMPLINGS = [
    {"temperature": 0},
    {},
    {"top_p": 0.8, "top_k": 40},
    {"frequency_penalty": 1.0, "repetition_penalty": 1.2},
    {"grammar": "start: /([a-f]{3} ){30}/", "stop_tokens": frozenset([1])},
]


def pairwise(table):
    """A few cases, in which every two values of different rows meet."""
    rng = random.Random(0)

    def pairs(case):
        found = set(itertools.combinations(case.items(), 2))
        if case["model"] != "mistral" and case["kernels"] == "reference":
            return found
        # Elsewhere no experts move, which says nothing of the flag beside the other settings.
        return {pair for pair in found if ("cpu_experts", 1) not in pair or pair[0][0] in ("model", "kernels")}

    missing = {
        ((first, one), (second, other))
        for first, second in itertools.combinations(table, 2)
        for one, other in itertools.product(table[first], table[second])
    }
    while missing:
        candidates = [{name: rng.choice(values) for name, values in table.items()} for _ in range(200)]
        best = max(candidates, key=lambda case: len(pairs(case) & missing))
        missing -= pairs(best)
        yield best


def requests():
    """They share a prefix, and together they overflow the small cache."""
    rng = random.Random(0)
    shared = rng.choices(range(tiny.VOCABULARY), k=35)
    for number, fields in enumerate(SAMPLINGS):
        prompt = shared[: rng.choice([1, 35])] + rng.choices(range(tiny.VOCABULARY), k=rng.randint(0, 20))
        yield Submit(Key(str(number), 0, 0), prompt, Sampling(number, 24, **fields))


def generate_beside_batch(engine, submits):
    outputs = engine.handle([dataclasses.replace(row, priority=BACKGROUND) for row in submits[:2]])
    for submit in submits[2:]:
        for _ in range(4):
            outputs += engine.step()
        outputs += engine.handle([submit])
    while engine.busy or engine.intake.pending:
        outputs += engine.turn()
    return [[token for output in outputs if output.key == each.key for token in output.tokens] for each in submits]


def replies(folder, scratch, overlap, reuse, resumed, beside_batch, **options):
    spill, options["enable_prefix_caching"] = reuse == "spill", reuse != "off"
    stage_size = 2 if options["data_parallel_attention"] else 1
    options |= {"spill_dir": str(scratch) if spill else None, "cache_tokens": stage_size * options["cache_tokens"]}
    with open_group(folder, stage_size * options["pipeline_parallel"], **options) as [leader, *_]:
        return replies_of(set_draft_lengths(leader.engine), overlap, spill, resumed, beside_batch)


def replies_of(engine, overlap, spill, resumed, beside_batch):
    torch.set_num_threads(1)  # On a busy machine, a second thread makes these tiny products many times slower.
    engine.overlap = overlap and engine.scheduler.stages == 1  # With stages, a start turns it off.
    submits = list(requests())
    found = generate_beside_batch(engine, submits) if beside_batch else generate(engine, submits)
    if spill:
        flush(engine)
    if not resumed:
        return found
    # As after a fault, onto whatever the cache and the spill still hold.
    again = [dataclasses.replace(submit, generated=reply[:15]) for submit, reply in zip(submits, found, strict=True)]
    return [submit.generated + rest for submit, rest in zip(again, generate(engine, again), strict=True)]


@pytest.fixture(scope="module")
def checkpoint(checkpoint, predicting):
    return lambda model: checkpoint(model) if model == "mistral" else predicting(model)


@pytest.fixture(scope="module")
def plain(checkpoint):
    settings = {name: values[0] for name, values in SETTINGS.items()}

    @functools.cache
    def plain_replies(model, quantization=None, kv_cache_dtype="auto"):
        rounding = {"quantization": quantization, "kv_cache_dtype": kv_cache_dtype}
        return replies(checkpoint(model), None, **settings | rounding)

    return plain_replies


@pytest.mark.parametrize("model", MODELS)
def test_the_plain_path_gives_transformers_greedy_reply(checkpoint, plain, model):
    prompt, reply = next(requests()).prompt, plain(model)[0]
    logits = tiny.oracle(checkpoint(model))(torch.tensor([prompt + reply[:-1]])).logits[0, len(prompt) - 1 :]
    assert len(reply) == 24 and reply == logits.argmax(-1).tolist()


@pytest.mark.parametrize(
    "case", list(pairwise({"model": MODELS} | SETTINGS)), ids=lambda case: "-".join(map(str, case.values()))
)
def test_any_two_settings_give_the_plain_paths_replies(checkpoint, draft_model, plain, tmp_path, case):
    settings = dict(case)
    model = settings.pop("model")
    if case["speculate"] == "model":
        settings["speculate"] = str(draft_model)
    found = replies(checkpoint(model), tmp_path, **settings)
    expected = plain(model, case["quantization"], case["kv_cache_dtype"])
    if case["kv_cache_dtype"] == "auto":
        assert found == expected
    else:  # The last bit of a sum can decide which way a value is rounded, and now and then that changes a reply.
        assert sum(map(operator.eq, found, expected)) >= len(expected) - 2
