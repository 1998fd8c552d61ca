"""From flags as anyone writes them to our settings, with every note and every complaint gathered on the way."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from latentserve.cluster.serve.settings.foreign_flags import Alias, Ignored, Part, Refused
from latentserve.cluster.serve.settings.foreign_values import (
    Outcome,
    ignored,
    is_count,
    is_off,
    json_object,
    refused,
    word,
)
from latentserve.cluster.serve.settings.spellings import FLAGS, Flag, Takes, find, negated, spelling_of, unknown
from latentserve.cluster.serve.settings.values import one_or_many
from latentserve.cluster.serve.settings.yaml_file import field_name

Given = Iterable[tuple[Any, Any]]  # Names as they were written, each with its value.
OBJECTS = ("speculative_config", "override_generation_config", "profiler_config")
# Beside one of these, a data-parallel size divides one copy of the model. Without, it makes copies.
ONE_COPY = ("--enable-dp-attention", "--enable-expert-parallel", "-ep")


@dataclass(slots=True)
class Translation:
    """Takes one source after another. A later one beats an earlier, but within one a setting is given once."""

    values: dict[str, Any] = field(default_factory=dict)
    spellings: dict[str, str] = field(default_factory=dict)  # The flag that gave each value.
    switches: dict[str, bool] = field(default_factory=dict)  # Those that were ignored.
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def add(self, given: Given) -> set[str]:
        """Returns the settings that this source gives."""
        source: dict[str, Any] = {}
        unused: dict[str, Any] = {}
        for flag, value in self.recognised(given):
            outcome = outcome_of(flag, value)
            if outcome.refusal:
                self.problems.append(f"{flag.spelling} {outcome.refusal}")
            if outcome.note:
                self.notes.append(f"{flag.spelling} {outcome.note}")
            if isinstance(flag.row, Ignored):
                self.check_ignored(unused, flag, value)
            for setting, each in outcome.settings.items():
                self.store(source, setting, each, flag)
        self.values |= source
        return set(source)

    def recognised(self, given: Given) -> list[tuple[Flag, Any]]:
        """`--flag.key value` and its like are joined into the JSON object that they are parts of."""
        found: list[tuple[Flag, Any]] = []
        objects: dict[str, tuple[Flag, dict[str, Any]]] = {}
        for written, value in given:
            if value is None:
                continue
            name, _, key = field_name(written).partition(".")
            if switch := negated(name):
                found.append((Flag(spelling_of(name), Takes.NOTHING, switch.row), is_off(value)))
            elif not (flag := find(name)):
                self.problems.append(unknown(name))
            elif part := object_part(flag, key, value):
                whole, keys = part
                _, joined = objects.setdefault(whole, (Flag(flag.spelling, Takes.ONE, FLAGS[whole].row), {}))
                if any(word(joined.setdefault(inner, each)) != word(each) for inner, each in keys.items()):
                    self.problems.append(twice(objects[whole][0].spelling, flag.spelling))
            elif key and isinstance(flag.row, Alias | Part):
                self.problems.append(f"{flag.spelling} takes a plain value, and has no keys.")
            else:
                found.append((flag, {key: value} if key else value))
        return [*found, *objects.values()]

    def store(self, source: dict[str, Any], setting: str, value: Any, flag: Flag) -> None:
        if setting not in source:
            source[setting] = value
            self.spellings[setting] = flag.spelling
        elif flag.takes is Takes.SEVERAL:
            source[setting] = [*one_or_many(source[setting]), *one_or_many(value)]
        elif str(source[setting]) != str(value):
            self.problems.append(twice(self.spellings[setting], flag.spelling))

    def check_ignored(self, unused: dict[str, Any], flag: Flag, value: Any) -> None:
        """Two values for one flag are a mistake, even where neither is used."""
        spelling = flag.spelling.replace("--no-", "--", 1)
        if flag.takes is Takes.NOTHING:
            value = self.switches[spelling] = not is_off(value)
        if not isinstance(value, dict) and unused.setdefault(spelling, value) != value:
            self.problems.append(twice(spelling, flag.spelling))

    def settle_data_parallel(self) -> None:
        """SGLang's data-parallel ranks are its tensor-parallel ones. vLLM multiplies the two sizes."""
        size = self.spellings.get("groups", "--groups")
        switch = next(filter(self.switches.get, ONE_COPY), None)
        copies = self.values.get("groups", 1)
        ranks = self.values.get("tensor_parallel", 1)
        if not switch or size == "--groups" or not (is_count(copies) and is_count(ranks)) or int(copies) == 1:
            return
        ranks = max(int(ranks), int(copies)) if switch == "--enable-dp-attention" else int(ranks) * int(copies)
        del self.values["groups"]
        self.values |= {"tensor_parallel": ranks, "data_parallel_attention": True}
        self.notes[:] = [note for note in self.notes if not note.startswith(f"{switch} is ignored")]
        self.notes.append(f"{size} with {switch} is taken as --tensor-parallel {ranks} --data-parallel-attention.")

    def for_entry(self) -> "Translation":
        """An entry of `models` starts from what the whole server was given."""
        return Translation(dict(self.values), dict(self.spellings), dict(self.switches), self.notes)


def object_part(flag: Flag, key: str, value: Any) -> tuple[str, dict[str, Any]] | None:
    """The JSON flag that this is all or a part of, and the keys that it gives."""
    if isinstance(flag.row, Part):
        return None if key else (flag.row.whole, {flag.row.key: value})
    whole = next((name for name in OBJECTS if FLAGS[name].row is flag.row), None)
    keys = {key: value} if key else json_object(value) if whole else None
    return (whole, keys) if whole and keys is not None else None


def outcome_of(flag: Flag, value: Any) -> Outcome:
    row = flag.row
    if isinstance(row, Ignored):
        return ignored(row.reason)
    if isinstance(row, Refused):
        harmless = is_off(value) if flag.takes is Takes.NOTHING else word(value) in row.unless
        return ignored("It asks for what happens anyway.") if harmless else refused(row.instead)
    assert isinstance(row, Alias)  # `recognised` has joined the parts.
    return row.convert(value) if row.convert else Outcome({row.setting: value})


def twice(first: str, second: str) -> str:
    if first == second:
        return f"{first} is given twice, with different values; keep one."
    return f"{first} and {second} give one setting twice, with different values; keep one."
