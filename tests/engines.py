"""One real rank in this process."""

import torch.distributed as dist

from latentserve.workers.messages import Options
from latentserve.workers.rank import Rank, Seat


def open_rank(folder, **options):
    return Rank.load(Seat(dist.HashStore(), cores=2), Options(model=str(folder), **{"dtype": "float32"} | options))


def outputs_of(engine, submits):
    outputs = engine.obey(submits)
    while engine.busy or engine.intake.pending:
        outputs += engine.turn()
    return [[output for output in outputs if output.key == submit.key] for submit in submits]


def generate(engine, submits):
    return [[token for output in outputs for token in output.tokens] for outputs in outputs_of(engine, submits)]
