"""One real rank in this process."""

import random
from concurrent.futures import ThreadPoolExecutor

import torch.distributed as dist

from latentserve.workers.engine.speculation.draft_length import Choice, DraftLengthPolicy
from latentserve.workers.protocol.messages import Key, Sampling, Submit
from latentserve.workers.protocol.startup import Options
from latentserve.workers.rank import Rank, RankContext

PLAIN = {"dtype": "float32", "speculate": "off"}


def open_rank(folder, cores=1, page_store=None, **options):
    """On models this small, a second core only spins."""
    context = RankContext(dist.HashStore(), cores=cores, page_store=page_store)
    return Rank.load(context, Options(model=str(folder), **PLAIN | options))


def outputs_of(engine, submits):
    outputs = engine.handle(submits)
    while engine.busy or engine.intake.pending:
        outputs += engine.turn()
    return [[output for output in outputs if output.key == submit.key] for submit in submits]


def generate(engine, submits):
    return [[token for output in outputs for token in output.tokens] for outputs in outputs_of(engine, submits)]


def scored(engine, prompt, **fields):
    """How many tokens were cached, and the log-probability of every token at each of four steps."""
    sampling = Sampling(0, 4, temperature=0, logprobs=300)
    [outputs] = outputs_of(engine, [Submit(Key("scored", 0, 0), prompt, sampling, **fields)])
    return outputs[0].opening.cached, [[p for _, p in sorted(output.scores[0].likeliest)] for output in outputs]


def call_from_thread(engine, call, *arguments):
    """Call from another thread, as the actor does, while the engine turns."""
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(call, *arguments)
        while not result.done():
            move_pages(engine)
    return result.result()


def move_pages(engine):
    engine.move_pages()
    if engine.busy and not engine.scheduler.sequences:
        engine.step()


def flush(engine):
    """Let the tiers catch up."""
    while engine.tiers:
        while engine.busy and not engine.scheduler.sequences:  # A pipeline has pages on their way.
            engine.step()
        engine.tiers.writer.thread.submit(bool).result()  # What it finds as it writes may leave more to do.
        if not engine.tiers.writer.has_backlog:
            return
        engine.tiers.between_steps(has_running=False)


class SeededLengths(DraftLengthPolicy):
    """Each step verifies up to a random number of each guess's tokens, and now and then none."""

    def __init__(self, lengths=(0, 1, 2, 3, 3, 6)):
        super().__init__()
        self.random = random.Random(0)
        self.lengths = lengths
        self.length = max(lengths)
        self.depth = 0

    def record_step(self, sequences, rows, seconds):
        self.length = self.random.choice(self.lengths)
        self.depth = 0

    def record_pass(self, sequences, seconds):
        self.depth += 1

    def choose(self, guesses, most, spent=0.0):
        counts = []
        for guess in guesses:
            counts.append(min(len(guess.tokens), self.length, most - sum(counts)))
        return Choice(counts, 1.0, 0.0)

    def worth_a_pass(self, choice, hopes):
        return bool(hopes) and self.depth < self.length


def set_draft_lengths(engine, *lengths):
    if engine.speculator:
        engine.speculator.policy = SeededLengths(*lengths)
    return engine
