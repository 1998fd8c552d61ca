"""Run under torchrun by test_parity.py: compute each case's logits in several orders, and save rank 0's."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from latentserve.workers.layout import Layout, Span
from latentserve.workers.messages import Options
from latentserve.workers.rank import Rank, Seat

# Each step's token counts for the two sequences, of 150 and 37 tokens.
SCHEDULES = {
    "prefill": [(150, 37)],
    "chunked": [(7, 0), (70, 16), (1, 17), (72, 4)],
    "decode": [(145, 32), *[(1, 1)] * 5],
}
PAGES = [[13, 2, 9, 4, 11, 0, 7, 15, 5, 3], [8, 1, 14]]


def score(rank, sequences, schedule):
    done, logits = [0, 0], [[], []]
    for counts in schedule:
        order = sorted((index for index in (0, 1) if counts[index]), key=lambda index: counts[index])
        layout = Layout.of([Span(PAGES[i], done[i], counts[i], logits=counts[i]) for i in order])
        if rank.control.rank:
            rank.runner.run(rank.control.hear())
        else:
            rank.control.announce(layout)
            ids = torch.tensor([token for i in order for token in sequences[i][done[i] : done[i] + counts[i]]])
            for index, part in zip(order, rank.runner.run(layout, ids).split([counts[i] for i in order]), strict=True):
                logits[index].append(part)
        done = [before + count for before, count in zip(done, counts, strict=True)]
    return None if rank.control.rank else torch.cat(logits[0] + logits[1])


if __name__ == "__main__":
    folder, number, size = Path(sys.argv[1]), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    job, store = json.loads((folder / "job.json").read_text()), dist.FileStore(str(folder / "store"), size)
    for case, options in job["cases"].items():
        seat = Seat(dist.PrefixStore(case, store), number, size, cores=2)
        rank = Rank.load(seat, Options(dtype="float32", cache_tokens=256, **options))
        results = {name: score(rank, job["sequences"], schedule) for name, schedule in SCHEDULES.items()}
        if number == 0:
            torch.save(results, folder / f"{case}.pt")
        if dist.is_initialized():
            dist.destroy_process_group()
