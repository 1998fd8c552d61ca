"""What drafts are worth, against --speculate off.

DRAFT_PEER is the command of another server with the same two models, with {port} in it.
"""

import bisect
import colorsys
import dataclasses
import fnmatch
import gc
import inspect
import os
import statistics
import time

import openai
import shapes
import torch
import torch.distributed as dist
from engines import outputs_of
from servers import Server
from speed import named, peer_server, wait_until_idle

from latentserve.workers.checkpoint.locate import DEMO_ORIGINAL
from latentserve.workers.engine.engine import Engine
from latentserve.workers.protocol.messages import Key, Sampling, Submit
from latentserve.workers.protocol.startup import Options
from latentserve.workers.rank import Rank, RankContext

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
TOKENS = 96
ASKS = {
    "chat": [
        "Why do we have seasons? Explain it to a child of ten.",
        "Write a polite email to my landlord about a radiator that has been cold for a week.",
        "Compare travelling by train with flying, for a journey of 600 km.",
        "A shop sells pens at 3 for $2. How much do 27 pens cost? Show your steps.",
    ],
    "code": [
        "Write a Python function that merges overlapping intervals, with a docstring.",
        "Write a JavaScript class for a queue with a fixed capacity.",
        "Write SQL that lists each customer's latest order, and explain it.",
        "Write a C function that reverses a linked list in place.",
    ],
}
# A function of Python's own, and a name in it to change.
EDITS = [(colorsys.rgb_to_hsv, "maxc"), (bisect.bisect_right, "mid"), (fnmatch.filter, "result")]
LITE4 = shapes.V2_LITE | {"model_type": "deepseek_v3", "num_hidden_layers": 4, "vocab_size": 49152}
FEW_TOKENS = tuple((token, 100.0) for token in range(500, 564))  # Short matches abound, and seldom go on.


def draft_model() -> dict[str, float]:
    def speeds(url: str) -> dict[str, float]:
        return {
            f"{kind} at {temperature}": rate(url, asks, TOKENS, temperature)
            for temperature in (0, 0.7)
            for kind, asks in ASKS.items()
        }

    found = {}
    for name, drafter in {"off": "off", "drafted": DEMO_ORIGINAL}.items():
        with Server(MODEL, "--speculate", drafter) as server:
            found[name] = speeds(server.url)
            group = server.group()
    if command := os.environ.get("DRAFT_PEER"):
        with peer_server(command) as url:
            found["peer"] = speeds(url)
    rows = {"accepted / drafted": group["accepted_tokens"] / group["drafted_tokens"]}
    for name, own in found.items():
        rows |= named(name, own)
        if name != "drafted":
            rows |= named(f"drafted / {name}", {work: found["drafted"][work] / own[work] for work in own})
    return rows


def edits() -> dict[str, float]:
    asks = [f"Rename `{name}` to `value` here. Reply with the whole code.\n\n{source_of(each)}" for each, name in EDITS]
    rows = {}
    for drafter in ("off", "ngram"):
        with Server(MODEL, "--speculate", drafter) as server:
            rows[drafter] = rate(server.url, asks, 256, 0)
    return rows | {"ratio": rows["ngram"] / rows["off"]}


def source_of(function: object) -> str:
    """From its file, since a module may replace it with a built-in."""
    module = inspect.getsource(__import__(function.__module__.lstrip("_")))
    text = module[module.index(f"def {function.__name__}(") :]
    return f"```python\n{text[: text.index(chr(10) + 'def ')].strip()}\n```"


def rate(url: str, asks: list[str], most: int, temperature: float) -> float:
    """Tokens per second over all the replies, each from its first token."""
    wait_until_idle()
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
    fields = {"model": client.models.list().data[0].id, "max_tokens": most, "temperature": temperature, "seed": 1}
    fields |= {"top_p": 1, "extra_body": {"top_k": 0, "min_p": 0}, "stream_options": {"include_usage": True}}
    tokens = seconds = 0.0
    for ask in asks:
        times = []
        for chunk in client.chat.completions.create(messages=[{"role": "user", "content": ask}], stream=True, **fields):
            if chunk.choices and chunk.choices[0].delta.content:
                times.append(time.perf_counter())
        tokens += chunk.usage.completion_tokens - 1
        seconds += times[-1] - times[0]
    return tokens / seconds


def useless_drafts() -> dict[str, float]:
    """`auto` on lite4's shape, in process. The two engines take turns, since the machine drifts by more than 3%."""
    rows = {}
    cases = {
        "ngram": (LITE4, Sampling(0, 64, logit_bias=FEW_TOKENS)),
        "mtp": (LITE4 | {"num_nextn_predict_layers": 1}, Sampling(0, 64, temperature=0)),
    }
    plain = open_engine(LITE4, "off")
    for name, (config, sampling) in cases.items():
        drafting = open_engine(config, "auto")
        for streams in (1, 16):
            own = dataclasses.replace(sampling, max_tokens=64 if streams == 1 else 12)
            pairs = [[decode_seconds(each, own, streams, turn) for each in (plain, drafting)] for turn in range(15)]
            rows[f"{name}, {streams} at once: auto / off"] = statistics.median(off / auto for off, auto in pairs)
        rows[f"{name}: drafted"] = drafting.speculator.drafted
        rows[f"{name}: accepted"] = drafting.speculator.accepted
        del drafting
        gc.collect()
    return rows


def open_engine(config: dict, speculate: str) -> Engine:
    torch.manual_seed(0)
    source = shapes.RandomWeights(config, torch.device("cpu"))
    options = Options(speculate=speculate, cache_tokens=8192, max_context=1024)
    return Rank(
        RankContext(dist.HashStore(), cores=len(os.sched_getaffinity(0))), options, source.model, lambda: source
    ).engine


def decode_seconds(engine: Engine, sampling: Sampling, streams: int, seed: int) -> float:
    """The prompts are one token each, so nearly all of it is decode."""
    sampling = dataclasses.replace(sampling, seed=seed)
    submits = [Submit(Key("a", stream, 0), [1000 + 16 * seed + stream], sampling) for stream in range(streams)]
    start = time.perf_counter()
    outputs_of(engine, submits)
    return time.perf_counter() - start
