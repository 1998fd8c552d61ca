"""Reads a request's fields under the names that other servers give them, and refuses those that cannot be honoured."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from pydantic import AliasChoices, BaseModel, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import InitErrorDetails

Json = dict[str, Any]
EMPTY: tuple[Any, ...] = ("", [], {})


class Rule(NamedTuple):
    """What to do with one field."""

    # This returns the fields that a value stands for, or None to refuse it. `text.format` is a field inside `text`.
    translate: Callable[[Any], Json | None]
    instead: tuple[str, ...] = ()  # A refusal suggests the first of these that the request's route has.
    only_with: tuple[str, ...] = ()  # The field is harmless while all of these have their defaults.


Rules = Mapping[str, Rule]


def refused(*neutral: Any, instead: tuple[str, ...] = (), only_with: tuple[str, ...] = ()) -> Rule:
    """Refuses a field unless its value is neutral (by default 0 or false), since front ends fill in every field."""
    passing = (*EMPTY, *(neutral or [False]))
    return Rule(lambda value: {} if value in passing else None, instead, only_with)


def all_refused(*names: str) -> dict[str, Rule]:
    return dict.fromkeys(names, refused())


def renamed(name: str, *neutral: Any) -> Rule:
    return Rule(lambda value: {} if value in ("", [], *neutral) else {name: value})


def one_of(meanings: Mapping[Any, Json], instead: tuple[str, ...] = ()) -> Rule:
    return Rule(lambda value: None if isinstance(value, list | dict) else meanings.get(value), instead)


def within(translate: Callable[[Json], Json | None]) -> Rule:
    """Returns a rule for a field whose value should be an object."""
    return Rule(lambda value: translate(value) if isinstance(value, dict) else None if value else {})


UNWRAPPED = within(dict)


class Speller:
    """Applies the rules of one model. A body with none of their names costs one set operation."""

    def __init__(self, model: type[BaseModel], foreign: Rules, own: Rules) -> None:
        """Rules in `foreign` apply only to names that the model does not read itself."""
        self.fields = {key: name for name, field in model.model_fields.items() for key in keys_of(name, field)}
        self.defaults = {name: field.default for name, field in model.model_fields.items()}
        self.rules = {name: rule for name, rule in foreign.items() if name not in self.fields} | dict(own)
        self.watched = self.rules.keys() | {key for key, name in self.fields.items() if key != name}

    def respell(self, body: Json) -> Json:
        if self.watched.isdisjoint(body):
            return body
        translation = Translation(self)
        for name in sorted(body, key=self.rules.__contains__):  # A rule may add to an object that was sent.
            translation.read(name, body[name], name)
        return translation.finish()


def keys_of(name: str, field: FieldInfo) -> list[str]:
    if isinstance(field.validation_alias, AliasChoices):
        return [choice for choice in field.validation_alias.choices if isinstance(choice, str)]
    return [field.alias or name]


class Translation:
    """Translates one body to the model's own field names. `sent` is always the name that the client used."""

    def __init__(self, speller: Speller) -> None:
        self.speller = speller
        self.values: Json = {}  # These three dicts are keyed by the model's field names.
        self.keys: dict[str, str] = {}
        self.senders: dict[str, str] = {}
        self.refusals: list[tuple[str, Rule]] = []

    def read(self, name: str, value: Any, sent: str) -> None:
        rule = self.speller.rules.get(name)
        if value is None:
            return
        if not rule:
            self._put(name, value, sent)
        elif (fields := rule.translate(value)) is None:
            self.refusals.append((sent, rule))
        elif rule is UNWRAPPED:
            for inner, each in fields.items():
                self.read(inner, each, f"{sent}.{inner}")
        else:
            for other, each in fields.items():
                (self._put if other == name else self.read)(other, each, sent)

    def finish(self) -> Json:
        for sent, rule in self.refusals:
            if not rule.only_with or any(map(self._is_in_use, rule.only_with)):
                usable = [name for name in rule.instead if name.partition(".")[0] in self.speller.fields]
                advice = f"use {usable[0]}" if usable else "leave it out"
                raise field_error(sent, f"{sent} is not supported as it was sent; {advice}")
        return {self.keys[field]: value for field, value in self.values.items()}

    def _is_in_use(self, field: str) -> bool:
        return field in self.values and self.values[field] != self.speller.defaults[field]

    def _put(self, path: str, value: Any, sent: str) -> None:
        key, _, inner = path.partition(".")
        field = self.speller.fields.get(key)
        if not field:
            return
        earlier = self.values.get(field)
        if inner:
            outer = {} if earlier is None else earlier
            agrees = isinstance(outer, dict) and outer.get(inner) in (None, value)
            value = outer | {inner: value} if agrees else None
        elif not self._is_in_use(field):
            agrees = True
        elif value == self.speller.defaults[field]:
            return  # A default value is only a front end's filler.
        else:
            agrees = earlier in (value, [value]) or [earlier] == value
        if not agrees:
            raise field_error(sent, f"{sent} and {self.senders[field]} cannot be used together: they disagree")
        self.values[field] = value
        self.keys[field] = key
        self.senders[field] = sent


def field_error(name: str, message: str) -> ValidationError:
    """Returns an error located at the field. A ValueError would have the path of the enclosing object."""
    details = InitErrorDetails(type="value_error", loc=(name,), input=None, ctx={"error": ValueError(message)})
    return ValidationError.from_exception_data(name, [details])


@functools.cache
def speller_of(model: Any) -> Speller:
    return Speller(model, model.foreign, model.spellings)
