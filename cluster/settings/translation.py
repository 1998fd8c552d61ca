"""Translates flags and keys, ours or another server's, to settings, and collects all the notes and problems."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from latentserve.cluster.settings.foreign_flags import Alias, Ignored, Refused
from latentserve.cluster.settings.foreign_values import NOT_GIVEN, drafter_for, is_count, is_off, word
from latentserve.cluster.settings.spellings import Flag, Takes, find, unknown_flag
from latentserve.cluster.settings.values import json_object, one_or_many, token_count
from latentserve.cluster.settings.yaml_file import field_name

Given = Iterable[tuple[Any, Any]]  # Names as they were written, each with its value.
# These take a JSON object, whole or as `--flag.key value`.
OBJECTS = ("speculative_config", "override_generation_config", "profiler_config", "limit_mm_per_prompt")
# Beside one of these, a data-parallel size divides one copy of the model. Otherwise it is the number of copies.
ONE_COPY = ("--enable-dp-attention", "--enable-expert-parallel", "-ep")


@dataclass(slots=True)
class Translation:
    """Takes one source after another. A later source overrides an earlier one, but none may contradict itself."""

    values: dict[str, Any] = field(default_factory=dict)
    spellings: dict[str, str] = field(default_factory=dict)  # The flag that gave each value.
    ignored: dict[str, Any] = field(default_factory=dict)  # The values of ignored flags, by flag.
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def add(self, given: Given) -> set[str]:
        """Returns the settings that this source gives."""
        source: dict[str, Any] = {}
        ignored: dict[str, Any] = {}
        for written, value in given:
            name, _, key = field_name(written).partition(".")
            if value is None:
                continue
            if not (flag := find(name)):
                self.problems.append(unknown_flag(name))
                continue
            value = is_off(value) if flag.is_negated else value
            match flag.row:
                case Alias() as alias:
                    self._add_setting(source, flag, alias, key, value)
                case Ignored(reason=reason):
                    self.notes.append(f"{flag.spelling} is ignored. {reason}")
                    if not key:  # vLLM lets a key repeat, to extend a list.
                        value = not is_off(value) if flag.takes is Takes.NOTHING else value
                        self._store(ignored, flag.spelling.replace("--no-", "--", 1), value, flag.spelling)
                case Refused(instead=instead, unless=unless):
                    if not key and (is_off(value) if flag.takes is Takes.NOTHING else word(value) in unless):
                        self.notes.append(f"{flag.spelling} is ignored. It asks for what happens anyway.")
                    else:
                        self.problems.append(f"{flag.spelling} is not supported. {instead}")
        self._unpack_objects(source)
        self.values |= source
        self.ignored |= ignored
        return set(source)

    def _add_setting(self, source: dict[str, Any], flag: Flag, alias: Alias, key: str, value: Any) -> None:
        setting, _, key = (f"{alias.setting}.{key}" if key else alias.setting).partition(".")
        try:
            if setting in OBJECTS:
                converted = {key: value} if key else json_object(value)
            elif key:
                raise ValueError("it takes a plain value, and has no keys")
            else:
                converted = alias.convert(value) if alias.convert else value
        except ValueError as error:
            self.problems.append(f"{flag.spelling} cannot be read: {error}.")
            return
        if alias.note and converted not in (value, False):
            self.notes.append(f"{flag.spelling} {value} {alias.note.format(converted)}")
        if converted is NOT_GIVEN:
            return
        if flag.takes is Takes.SEVERAL and setting in source:
            source[setting] = [*one_or_many(source[setting]), *one_or_many(converted)]
        else:
            self._store(source, setting, converted, flag.spelling)

    def _store(self, source: dict[str, Any], name: str, value: Any, spelling: str) -> None:
        if name not in source:
            source[name] = value
            self.spellings[name] = spelling
        elif name in OBJECTS and all(word(source[name].get(key, each)) == word(each) for key, each in value.items()):
            source[name] |= value
        elif str(source[name]) != str(value):
            self.problems.append(given_twice(self.spellings[name], spelling))

    def _unpack_objects(self, source: dict[str, Any]) -> None:
        """Two of vLLM's JSON flags hold what are plain settings here."""
        if "max_new_tokens" in (sampling := source.get("override_generation_config", {})):
            spelling = self.spellings["override_generation_config"]
            self._store(source, "max_output_tokens", sampling.pop("max_new_tokens"), spelling)
        if (config := source.pop("speculative_config", None)) is None:
            return
        spelling = self.spellings["speculative_config"]
        if drafter := drafter_for(word(config.get("method") or ""), config.get("model")):
            self._store(source, "speculate", drafter, spelling)
            if config.keys() - {"method", "model"}:
                self.notes.append(f"{spelling} chooses only the drafter. The draft length tunes itself.")
        else:  # Speculation changes no reply, so this is no reason to refuse.
            self.notes.append(f"{spelling} is ignored. It names no drafter that runs here, so --speculate chooses one.")

    def settle_data_parallel(self) -> None:
        """SGLang's data-parallel ranks are its tensor-parallel ranks. vLLM multiplies the two sizes."""
        size = self.spellings.get("groups", "--groups")
        switch = next(filter(self.ignored.get, ONE_COPY), None)
        copies = self.values.get("groups", 1)
        ranks = self.values.get("tensor_parallel", 1)
        if not switch or size == "--groups" or not (is_count(copies) and is_count(ranks)) or int(copies) == 1:
            return
        ranks = max(int(ranks), int(copies)) if switch == "--enable-dp-attention" else int(ranks) * int(copies)
        del self.values["groups"]
        self.values |= {"tensor_parallel": ranks, "data_parallel_attention": True}
        self.notes[:] = [note for note in self.notes if not note.startswith(f"{switch} is ignored")]
        self.notes.append(f"{size} with {switch} is taken as --tensor-parallel {ranks} --data-parallel-attention.")

    def settle_slots(self) -> None:
        """llama.cpp divides its context among its slots, in multiples of 256 tokens, unless their cache is unified."""
        context, slots = token_count(self.values.get("max_context")), self.values.get("max_num_seqs", 1)
        size, count = self.spellings.get("max_context"), self.spellings.get("max_num_seqs")
        is_unified = self.ignored.get("--kv-unified") or self.ignored.get("-kvu")
        if size not in ("--ctx-size", "-c") or count not in ("--parallel", "-np") or is_unified:
            return
        if is_count(context) and is_count(slots) and int(slots) > 1:
            each = -(-int(context) // int(slots) // 256) * 256
            self.values["max_context"], self.spellings["max_context"] = each, "--max-context"
            self.notes.append(f"{size} {context} is shared by {count} {slots}, so it is taken as --max-context {each}.")

    def for_entry(self) -> "Translation":
        """An entry of `models` starts from the settings of the whole server."""
        return Translation(dict(self.values), dict(self.spellings), dict(self.ignored), self.notes)


def given_twice(first: str, second: str) -> str:
    if first == second:
        return f"{first} is given twice, with different values; keep one."
    return f"{first} and {second} give one setting twice, with different values; keep one."
