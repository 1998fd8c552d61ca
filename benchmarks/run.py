"""`make bench`: every figure in docs/performance.md. Name sections to run only those."""

import json
import os
import sys
from pathlib import Path

import adapters
import caching
import codebooks
import compressed
import deterministic
import divergence
import features
import floods
import gguf_files
import histories
import host_work
import images
import launches
import limits
import machine
import machine_code
import overheads
import resilience
import sharing
import simulation
import sparse
import speculation
import speed
import splits
import start
import updates

SECTIONS = {
    "machine": machine.limits,
    "lite4": speed.lite4_and_peer,
    "gguf": gguf_files.against_peers,
    "codebooks": codebooks.against_a_peer,
    "kl": divergence.divergences,
    "deterministic": deterministic.against_the_default,
    "fp8-cache": divergence.of_an_fp8_cache,
    "sparse": sparse.against_dense,
    "compressed": compressed.by_context,
    "draft-model": speculation.draft_model,
    "edits": speculation.edits,
    "useless-drafts": speculation.useless_drafts,
    "transformers": speed.baseline,
    "start": start.first_token,
    "demo": speed.demo,
    "fp8": speed.fp8,
    "adapters": adapters.against_the_base,
    "stall": speed.stall,
    "images": images.reuse_and_gaps,
    "batch": sharing.beside_a_batch,
    "context": overheads.context,
    "reuse": caching.reuse,
    "crowded": caching.crowded,
    "write-through": caching.write_through,
    "shard": caching.shard,
    "update": updates.from_a_folder,
    "stages": splits.across_hosts,
    "prefill-group": splits.prefill_group,
    "data-parallel": splits.data_parallel,
    "simulation": simulation.of_a_trace,
    "scheduler": overheads.scheduler,
    "host": host_work.decode_step,
    "launches": launches.of_a_step,
    "layer-launches": launches.of_an_moe_layer,
    "machine-code": machine_code.of_decode,
    "detokenizer": overheads.detokenizer,
    "path": overheads.path,
    "features": features.through_each_protocol,
    "store": overheads.store,
    "histories": histories.turns,
    "recovery": resilience.recovery,
    "failover": resilience.failover,
    "lost-node": resilience.lost_node,
    "burst": resilience.burst,
    "floods": floods.floods,
    "limits": limits.limits,
    "soak": resilience.soak,
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(SECTIONS):
        raise SystemExit(f"There is no section {unknown.pop()}; these are: {', '.join(SECTIONS)}.")
    os.environ["LATENTSERVE_SPECULATE"] = "off"  # Only a server that names a drafter has one.
    results = {}
    for name in sys.argv[1:] or SECTIONS:
        results[name] = SECTIONS[name]()
        print("\n".join(f"{name:16}{row:76}{value:12,.5f}" for row, value in results[name].items()), flush=True)
        Path("bench.json").write_text(json.dumps(results, indent=1))
