"""The pace, on made-up machines whose best count of drafts can be worked out."""

import random

import pytest

from latentserve.workers.engine.speculation.draft_length import DraftLengthPolicy
from latentserve.workers.engine.speculation.odds import Chance, Guess


def share_of_the_best(seconds, acceptance, sequences, steps=1500):
    """Against the best fixed count of drafts. Times vary by a fifth, and now and then the machine stalls."""
    rng, pacing, chance = random.Random(0), DraftLengthPolicy(), Chance(0.7)
    tokens = total = 0
    for _ in range(steps):
        guesses = [Guess(15) for _ in range(sequences)]
        for guess in guesses:
            for _ in range(15):
                guess.add(1, chance)
        counts = pacing.choose(guesses, 256 - sequences).counts
        for guess, count in zip(guesses, counts, strict=True):
            stood = next(depth for depth in range(16) if depth == count or rng.random() > acceptance)
            guess.learn([1] * stood + [int(stood == count and rng.random() < acceptance)])
            tokens += 1 + stood
        rows = sequences + sum(counts)
        total += seconds(rows)
        pacing.record_step(sequences, rows, seconds(rows) * rng.uniform(0.8, 1.2) * (30 if rng.random() < 0.01 else 1))
    rates = [sum(acceptance**n for n in range(k + 1)) * sequences / seconds(sequences * (k + 1)) for k in range(16)]
    return tokens / total / max(rates)


MACHINES = {
    "bound by memory": lambda rows: 20 + 0.1 * rows,
    "bound by arithmetic past four rows": lambda rows: max(60 + rows, 16 * rows),
    "each row reads experts of its own": lambda rows: 10 + 20 * rows**0.8,
}


@pytest.mark.parametrize("sequences", [1, 16])
@pytest.mark.parametrize("acceptance", [0.0, 0.3, 0.7, 0.95])
@pytest.mark.parametrize("machine", MACHINES)
def test_the_pace_comes_near_the_best_fixed_one(machine, acceptance, sequences):
    steps = 1500 if sequences == 1 else 400
    assert share_of_the_best(MACHINES[machine], acceptance, sequences, steps) > (0.85 if acceptance else 0.98)


def test_a_drafter_runs_only_while_its_drafts_repay_its_time():
    pacing = DraftLengthPolicy()
    pacing.record_step(1, 1, 0.1)
    pacing.record_pass(1, 0.03)
    choice = pacing.choose([Guess(5)], 15)
    assert pacing.worth_a_pass(choice, [0.8]) and not pacing.worth_a_pass(choice, [0.3])
