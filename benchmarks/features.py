"""What each feature costs through each protocol, on a model that costs next to nothing."""

import json
import re
import statistics
import tempfile
import time
import urllib.request
from collections import defaultdict
from pathlib import Path

import tiny
import transformers
from feature_cases import CASES, PROTOCOLS, Case
from scripted import THINKER
from servers import Server
from speed import REPEATS

from latentserve.workers.checkpoint.locate import DEMO_ORIGINAL

TOKENS_OUT = 64


def through_each_protocol() -> dict[str, float]:
    samples = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder, Server(write_model(Path(folder))) as server:
        for _ in range(REPEATS):
            for name, make in CASES.items():
                for path in PROTOCOLS:
                    if (seconds := time_case(server.url, path, make())) is not None:
                        samples[f"{name}, {path}, ms"].append(1e3 * seconds)
    return {name: statistics.median(times) for name, times in samples.items()}


def write_model(folder: Path) -> Path:
    """One narrow layer with a real vocabulary. Its sliding window makes a long context as cheap as a short one."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEMO_ORIGINAL, chat_template=THINKER)
    sizes = {
        "vocab_size": len(tokenizer),
        "hidden_size": 20,
        "num_hidden_layers": 1,
        "max_position_embeddings": 1 << 17,
    }
    tiny.random_model("mistral", eos_token_id=tokenizer.eos_token_id, **sizes).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def time_case(url: str, path: str, case: Case) -> float | None:
    if PROTOCOLS[path](case) is None:
        return None
    if case.is_continued:
        send(url, path, case, 1)
        case = case.continued()
    for _ in range(20):  # A random model may end its call early, which would make it look cheap.
        seconds, tokens = send(url, path, case, TOKENS_OUT)
        if tokens >= 0.9 * case.n * TOKENS_OUT:
            return seconds
    raise AssertionError(f"The replies from {path} keep ending early.")


def send(url: str, path: str, case: Case, max_tokens: int) -> tuple[float, int]:
    """Returns the seconds until the stream ends, and how many tokens it had."""
    body = json.dumps(PROTOCOLS[path](case) | case.sampling | {"max_tokens": max_tokens, "stream": True}).encode()
    began = time.perf_counter()
    with urllib.request.urlopen(f"{url}/v1/{path}", body) as reply:
        events = reply.read()
    seconds = time.perf_counter() - began
    return seconds, int(re.findall(rb'"(?:completion|output)_tokens": ?(\d+)', events)[-1])
