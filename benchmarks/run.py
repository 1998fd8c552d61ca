"""`make bench`: every figure in docs/performance.md. Name sections to run only those."""

import json
import sys

import speed

SECTIONS = {"served": speed.served, "transformers": speed.baseline}

if __name__ == "__main__":
    results = {}
    for name in sys.argv[1:] or SECTIONS:
        results[name] = SECTIONS[name]()
        for row, figures in results[name].items():
            print(f"{name:14}{row:34}", ", ".join(f"{key} {value:,.2f}" for key, value in figures.items()), flush=True)
    with open("bench.json", "w") as file:
        json.dump(results, file, indent=1)
