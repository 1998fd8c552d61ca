"""A check's results, as a JSON file and as lines on the terminal."""

import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from latentserve.workers.check.privacy import anonymous
from latentserve.workers.check.supervisor import Result, Round

MOST_LINES = 25  # Of a part's errors, on the terminal.
FIRST_LINES = 10
STOPPED = {"state": "failed", "why": "The check was stopped before this part ended."}


class Report:
    """The file is written after every part, so that it tells the truth if the check is itself cut off."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.results: dict[str, Result] = {}
        self.save()

    def expect(self, rounds: Iterable[Round]) -> None:
        self.results |= {part.name: STOPPED for each in rounds for part in each.parts}
        self.save()

    def add(self, results: Iterable[tuple[str, Result]]) -> None:
        for name, result in results:
            self.results[name] = anonymous(result)
            self.save()
            print(describe(name, self.results[name]), flush=True)

    def save(self) -> None:
        self.path.write_text(json.dumps(self.results, indent=1) + "\n")

    def conclude(self) -> int:
        """Return the exit status. A check in which nothing passed has shown nothing, so it fails too."""
        states = Counter(result["state"] for result in self.results.values())
        counts = ", ".join(f"{states[state]} {state}" for state in ("passed", "failed", "skipped"))
        print(f"\n{counts}. The report is in {self.path}.")
        return int(bool(states["failed"]) or not states["passed"])


def describe(name: str, result: Result) -> str:
    states = list(result.get("cases", {}).values())
    tally = f"  {states.count('passed')} of {len(states)} cases passed" if states else ""
    lines = [f"{name:34}{result['state']:9}{result.get('seconds', 0):4} s{tally}"]
    for label, value in result.get("figures", {}).items():
        lines.append(f"    {label:24} {value}" if isinstance(value, str) else f"    {label:56}{value:12.4g}")
    if "why" in result:
        why = result["why"].splitlines()
        if len(why) > MOST_LINES:  # A traceback's error is at its end.
            why[FIRST_LINES : FIRST_LINES - MOST_LINES] = ["(The report has the lines between.)"]
        lines += [f"    {line}" for line in why]
    if failed := [case for case, state in result.get("cases", {}).items() if state == "failed"]:
        lines.append(f"    Failed: {'; '.join(failed)}")
    return "\n".join(lines)
