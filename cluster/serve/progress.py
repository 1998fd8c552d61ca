"""Tells the user what a start is doing: as a bar on a terminal, and as lines in a pipe."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress

REPEAT_SECONDS = 15  # In a pipe, an activity that lasts is told again this often.
# A rank's stages, in their order. Ranks connect twice, before and after they compile.
ACTIVITIES = {
    "starting": "Starting the ranks",
    "compiling": "Compiling kernels",
    "connecting": "Connecting the ranks",
    "downloading": "Downloading",
    "loading": "Loading the weights",
    "warming": "Warming up",
}


class StartProgress:
    def __init__(self, console: Console) -> None:
        self.console = console
        columns = ("{task.description}", BarColumn())
        self.bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
        self.task = self.bar.add_task("Starting", total=None)
        self.began = self.last_line = time.monotonic()
        self.told: set[str] = set()
        self.compiled_before_warming = 0.0

    def __enter__(self) -> "StartProgress":
        self.bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        if self.console.is_terminal:  # In a pipe it would print an empty line.
            self.bar.stop()

    def show(self, activity: str, detail: str = "", share: float = 0, only_if_slow: bool = False) -> None:
        text = f"{activity} ({detail})" if detail else activity
        self.bar.tasks[0].total = 1 if share else None  # `update` takes None to mean that the total is unchanged.
        self.bar.update(self.task, description=text, completed=share)
        now = time.monotonic()
        is_news = activity not in self.told and not only_if_slow
        if not self.console.is_terminal and (is_news or now - self.last_line > REPEAT_SECONDS):
            self.told.add(activity)
            self.last_line = now
            self.console.print(f"{text}, after {now - self.began:.0f} s")

    def show_cluster(self, cluster: Mapping[str, Any]) -> None:
        if any(group["state"] == "placing" for group in cluster["groups"]):
            self.show("Waiting for Ray to place a group", only_if_slow=True)
        self.show_ranks([rank for group in cluster["groups"] for rank in group["ranks"]])

    def show_ranks(self, ranks: Sequence[Mapping[str, Any]]) -> None:
        """Shows the slowest rank, if any is not ready. Each of `ranks` has the fields of `RankStatus`."""
        if not (starting := [rank for rank in ranks if rank["stage"] in ACTIVITIES]):
            return
        slowest = min(starting, key=lambda rank: (list(ACTIVITIES).index(rank["stage"]), rank["loaded"]))
        stage = slowest["stage"]
        compiled = max(rank.get("compiled", 0) for rank in ranks)
        if stage != "warming":
            self.compiled_before_warming = compiled
        if stage == "downloading":
            self.show_download(slowest["downloaded_bytes"])
        elif stage == "loading":
            self.show(ACTIVITIES[stage], f"{slowest['loaded']:.0%}", slowest["loaded"])
        elif stage == "warming" and compiled > self.compiled_before_warming + 1:
            self.show("Warming up and compiling kernels")
        else:
            self.show(ACTIVITIES[stage])

    def show_download(self, count: int) -> None:
        if count:
            self.show(ACTIVITIES["downloading"], f"{count / 1e9:.2f} GB so far")
        else:
            self.show("Opening the checkpoint", only_if_slow=True)
