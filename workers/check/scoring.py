"""Logits of two fixed sequences, computed in several orders."""

import random
from typing import Any

import torch

from latentserve.workers.check.small_models import VOCABULARY
from latentserve.workers.executor.metadata import BatchMetadata, Span
from latentserve.workers.rank import Rank

SEQUENCES = [random.Random(length).choices(range(VOCABULARY), k=length) for length in (150, 37)]
PAGES = [[13, 2, 9, 4, 11, 0, 7, 15, 5, 3], [8, 1, 14]]
# Each step's token counts for the two sequences.
SCHEDULES = {
    "prefill": [(150, 37)],
    "chunked": [(7, 0), (70, 16), (1, 17), (72, 4)],
    "decode": [(145, 32), *[(1, 1)] * 5],
}


def logits_of(oracle: Any) -> torch.Tensor:
    with torch.inference_mode():
        return torch.cat([oracle(torch.tensor([tokens])).logits[0] for tokens in SEQUENCES]).float()


def score(rank: Rank, schedule: list[tuple[int, int]], adapters: tuple[int, ...] = ()) -> torch.Tensor:
    """Data-parallel ranks get the sequences from the last rank down, so that on three, rank 0 has none."""
    logits: list[list[torch.Tensor]] = [[], []]
    done, pools = [0, 0], len(rank.engine.scheduler.pools)
    pages = [[page * pools + (-1 - index) % pools for page in own] for index, own in enumerate(PAGES)]
    states = [(1 - index) * pools + (-1 - index) % pools for index in (0, 1)]
    for counts in schedule:
        order = sorted((index for index in (0, 1) if counts[index]), key=lambda index: counts[index])
        spans = [Span(pages[i], done[i], counts[i], counts[i], state=states[i]) for i in order]
        layout = BatchMetadata.of(spans, adapters=[adapters[i] for i in order if adapters])
        found = compute(rank, layout, [token for i in order for token in SEQUENCES[i][done[i] : done[i] + counts[i]]])
        for index, part in zip(order, found.to("cpu", copy=True).split([counts[i] for i in order]), strict=True):
            logits[index].append(part)
        done = [before + count for before, count in zip(done, counts, strict=True)]
    return torch.cat(logits[0] + logits[1])


@torch.inference_mode()
def compute(rank: Rank, layout: BatchMetadata, ids: list[int]) -> Any:
    rank.executor.submit(layout, torch.tensor(ids, device=rank.executor.ids_device))
    return rank.executor.finish_step()
