"""What the commands show in a terminal."""

from typing import Any

from rich.console import Console
from rich.table import Table


def printable(text: str, keep: str = "\n\t") -> str:
    """Escapes control characters, which a terminal would run as commands."""
    return "".join(ascii(c)[1:-1] if c not in keep and (c < " " or "\x7f" <= c < "\xa0") else c for c in text)


def plain_console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def show_cluster(cluster: dict[str, Any]) -> None:
    groups = Table("group", "state", "restarts", "running", "waiting", "cache in use", "all-reduce", box=None)
    ranks = Table("group", "rank", "node", "pid", "state", "downloaded", "loaded", box=None)
    remarks = []
    for group in cluster["groups"]:
        number = group["number"]
        cache = f"{group['cache_tokens_in_use']:,} of {group['cache_tokens_total']:,}"
        figures = [group[name] for name in ("state", "restarts", "running", "waiting")]
        groups.add_row(*map(str, [number, *figures, cache, f"{group['all_reduce_ms'] or 0:g} ms"]))
        for rank in group["ranks"]:
            progress = f"{rank['downloaded_bytes'] / 1e9:.1f} GB", f"{rank['loaded']:.0%}"
            ranks.add_row(*map(str, [number, rank["rank"], rank["node"], rank["pid"], rank["stage"], *progress]))
        if len(stages := group["stages"]) > 1:
            layers = ", ".join(f"{first}-{last}" for first, last in stages)
            remarks.append(f"group {number}: its stages hold layers {layers}")
        if group["role"] == "prefill":
            counts = f"{group['hand_overs']:,} sequences, {group['failed_hand_overs']:,} of them without their pages"
            remarks.append(f"group {number}: a prefill group, which has handed over {counts}")
        if group["error"]:
            remarks.append(f"group {number}: {printable(group['error'])}")
        if group["advice"]:
            remarks.append(f"group {number}: {printable(group['advice'])}")
    for part in [*map(printable, model_lines(cluster)), groups, "", ranks, *remarks]:
        plain_console().print(part)


def model_lines(cluster: dict[str, Any]) -> list[str]:
    models = cluster["models"]
    if len(models) < 2:
        return [cluster["model"]]
    return [f"{each['names'][0]}: {each['state']}, {in_groups(each['groups'])}" for each in models]


def in_groups(numbers: list[int]) -> str:
    return f"in groups {', '.join(map(str, numbers))}" if numbers else "with no group running"
