"""A model's settings as Ray's key-value store holds them, with no secret."""

import hashlib
from typing import Any, TypedDict

import msgspec
from pydantic import SecretStr

from latentserve.cluster.settings import PER_MODEL, Settings

FIELDS = {name: Settings.model_fields[name].annotation for name in sorted(PER_MODEL - {"hf_token"})}
Values = TypedDict("Values", FIELDS, total=False)  # type: ignore[misc]


class StoredSettings(msgspec.Struct):
    values: Values
    given: set[str]  # The names of the values that are not defaults.
    token_digest: str | None


class SettingsCodec:
    """Only a model's own settings are stored. The server's settings and the tokens come from the deployment."""

    def __init__(self, deployed: Settings) -> None:
        self.deployed = deployed
        self.tokens = {digest_of(token): token for token in deployed.hub_tokens}

    def encode(self, settings: Settings) -> StoredSettings:
        values: Any = {name: getattr(settings, name) for name in FIELDS}
        return StoredSettings(values, settings.model_fields_set & FIELDS.keys(), digest_of(settings.hf_token))

    def decode(self, kind: type, value: Any) -> Settings:
        stored = msgspec.convert(value, StoredSettings)
        own: dict[str, Any] = {**stored.values, "hf_token": self.tokens.get(stored.token_digest), "models": ()}
        return Settings.model_construct(stored.given, **(dict(self.deployed) | own))


def digest_of(token: SecretStr | None) -> str | None:
    return hashlib.sha256(token.get_secret_value().encode()).hexdigest() if token else None
