"""Logits of two fixed sequences, computed in several orders on real processes under plain torchrun."""

import json
import os
import secrets
import socket
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from engines import call_from_thread, flush, generate, scored, set_draft_lengths
from groups import follow
from safetensors.torch import load, save

from latentserve.workers.check.scoring import SCHEDULES, SEQUENCES, score
from latentserve.workers.check.scoring import compute as compute
from latentserve.workers.check.scoring import logits_of as logits_of
from latentserve.workers.protocol.messages import Key, Prefix, Sampling, Scope, Submit
from latentserve.workers.protocol.startup import Options
from latentserve.workers.rank import Rank, RankContext

CROWD = [SEQUENCES[0][:70], SEQUENCES[1], [5], SEQUENCES[0][100:130]]  # With their replies, more than the cache holds.


def run(cases, ranks, folder):
    """`cases` holds options by name, and perhaps a `script` and fewer `ranks`. Returns what each script does."""
    (folder / "cases.json").write_text(json.dumps(cases))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meeting = ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *meeting, __file__, folder]
    subprocess.run(command, check=True, timeout=500, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    return torch.load(folder / "logits.pt")


def score_all(rank):
    if not rank.leads:
        return follow(rank)
    return {name: score(rank, schedule) for name, schedule in SCHEDULES.items()}


def with_and_without_overlap(rank):
    """The replies of a crowded engine, and its preemptions. The last request samples, with a penalty."""
    if not rank.leads:
        return follow(rank)
    samplings = [Sampling(0, 40, temperature=0)] * (len(CROWD) - 1) + [Sampling(1, 40, frequency_penalty=1.0)]
    found = {}
    for overlap in (False, True):
        rank.engine.overlap = overlap
        before = rank.engine.scheduler.preemptions
        submits = [
            Submit(Key(str(number), 0, 0), prompt, sampling, scope=Scope(str(overlap)))
            for number, (prompt, sampling) in enumerate(zip(CROWD, samplings, strict=True))
        ]
        found[overlap] = generate(rank.engine, submits), rank.engine.scheduler.preemptions - before
    return found


def with_drafts(rank):
    """The replies of a crowded engine, its preemptions, and how many drafts it verified and accepted."""
    if not rank.leads:
        return follow(rank)
    fields = [{"temperature": 0}, {}, {"frequency_penalty": 0.1}, {"grammar": "start: /(fixed text [a-f]{3} ){9}/"}]
    submits = [
        Submit(Key(str(number), 0, 0), prompt, Sampling(number, 60, **own))
        for number, (prompt, own) in enumerate(zip(CROWD, fields, strict=True))
    ]
    replies = generate(set_draft_lengths(rank.engine), submits)
    load = rank.engine.load()
    return replies, load.preemptions, load.drafted_tokens, load.accepted_tokens


def through_every_tier(rank):
    """The first sequence from an earlier spill, cold, cached, spilled by this group, and as an identity edit."""
    if not rank.leads:
        return follow(rank)
    engine, tokens, salt = rank.engine, SEQUENCES[0], secrets.token_hex()
    found = {"earlier": scored(engine, tokens, scope=Scope("earlier"))}
    found |= {tier: scored(engine, tokens, scope=Scope(salt)) for tier in ("cold", "cached")}
    flush(engine)
    scored(engine, [7] * 250)
    found["spilled"] = scored(engine, tokens, scope=Scope(salt))
    kv = load(call_from_thread(engine, rank.editor.retrieve, Prefix(Scope(salt), tokens), 0))["kv"][
        :, :, :139
    ].contiguous()
    body = save({"kv": kv, "tokens": torch.tensor(tokens[:139])})
    call_from_thread(engine, rank.editor.store, Prefix(Scope(f"{salt} edited", 139), []), body, 0)
    found["edited"] = scored(engine, tokens, scope=Scope(f"{salt} edited", 139))
    return found


SCRIPTS = {"logits": score_all, "tiers": through_every_tier, "overlap": with_and_without_overlap, "drafts": with_drafts}
SCRIPTS["operations"] = lambda rank: [(each.operation, each.kernel, each.why) for each in rank.facts.operations]
LIMITS = {"dtype": "float32", "cache_tokens": 256, "max_num_seqs": 4, "max_num_batched_tokens": 256, "speculate": "off"}


def run_case(context, script="logits", **options):
    rank = Rank.load(context, Options(**LIMITS | options))
    result = SCRIPTS[script](rank)
    rank.close()
    return result


if __name__ == "__main__":
    folder, number, size = Path(sys.argv[1]), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store, results = dist.FileStore(str(folder / "store"), size), {}
    cases = json.loads((folder / "cases.json").read_text())
    # The largest groups go first, so that no rank waits for a case that it has no part in.
    for case, options in sorted(cases.items(), key=lambda item: -item[1].get("ranks", size)):
        ranks = options.pop("ranks", size)
        if number >= ranks:
            break
        device = f"cuda:{number % torch.cuda.device_count()}" if options.get("device") == "cuda" else "cpu"
        context = RankContext(dist.PrefixStore(case, store), number, ranks, device=device, cores=2)
        results[case] = run_case(context, **options)
    if number == 0:
        torch.save(results, folder / "logits.pt")
