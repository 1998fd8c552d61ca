"""What a batch costs the people beside it."""

import asyncio
import itertools
import json
import random
import statistics
import time

from servers import Server, wait_for

from latentserve.cluster.bench.load import Target, Timing, Workload

ROWS = 2000
PROMPT_TOKENS = (16, 128)
TRIES = 9


def beside_a_batch() -> dict[str, float]:
    """The first token of an interactive request. A step is a gap between the tokens of a stream beside the batch."""
    with Server() as server:
        idle = {length: first_tokens(server, length) for length in PROMPT_TOKENS}
        batch = start_batch(server)
        wait_for(lambda: server.client.batches.retrieve(batch).request_counts.completed, 600, pause=1)
        stream = send(server, 16, 2 * TRIES)
        steps = [later - earlier for earlier, later in itertools.pairwise(stream.chunks)]
        busy = {length: first_tokens(server, length) for length in PROMPT_TOKENS}
        counts = server.client.batches.retrieve(batch).request_counts
        assert counts.completed < counts.total == ROWS and not counts.failed
        rows = {"sequences running": server.group()["running"], "a step, seconds": statistics.median(steps)}
    rows["the longest step"] = max(steps)
    for length in PROMPT_TOKENS:
        alone = statistics.median(idle[length])
        rows[f"{length} tokens: idle, seconds"] = alone
        for name, pick in [("median", statistics.median), ("worst", max)]:
            rows[f"{length} tokens: {name} beside the batch"] = pick(busy[length])
            rows[f"{length} tokens: {name} / (3 idle + {name} step)"] = pick(busy[length]) / (3 * alone + pick(steps))
    return rows


def send(server: Server, tokens_in: int, tokens_out: int) -> Timing:
    [timing] = asyncio.run(Target(server.url).run(Workload(1, tokens_in, tokens_out)))
    return timing


def first_tokens(server: Server, length: int) -> list[float]:
    seconds = []
    for _ in range(TRIES):
        time.sleep(random.uniform(0.5, 2))  # So that it comes at any point of a step.
        timing = send(server, length, 1)
        seconds.append(timing.chunks[0] - timing.sent)
    return seconds


def start_batch(server: Server) -> str:
    def row(number: int) -> str:
        body = {"prompt": random.choices(range(10, 30000), k=64), "max_tokens": 64, "ignore_eos": True}
        return json.dumps({"custom_id": str(number), "method": "POST", "url": "/v1/completions", "body": body})

    content = "\n".join(map(row, range(ROWS))).encode()
    upload = server.client.files.create(file=("rows.jsonl", content), purpose="batch")
    return server.client.batches.create(input_file_id=upload.id, endpoint="/v1/completions", completion_window="24h").id
