"""Run by test_deterministic.py as one of three ranks: sums over real gloo, in one round and in two."""

import sys

import torch
import torch.distributed as dist

from latentserve.workers.distributed.collectives import InRankOrder

rank = int(sys.argv[2])
ranks = InRankOrder(dist.FileStore(sys.argv[1], 3), rank, 3, "gloo", 60)
for rows in (3, 301):
    terms = torch.randn(3, rows, 100, generator=torch.Generator().manual_seed(0))
    expected = terms[0] + terms[1] + terms[2]
    assert torch.equal(ranks.all_reduce(terms[rank].clone()), expected)
    assert torch.equal(ranks.reduce_scatter(terms[rank, :3]), expected[rank])
ranks.close()
