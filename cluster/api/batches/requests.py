"""What clients send: an upload's fields, a new batch, and the envelope of each of its rows."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from latentserve.cluster.api.paths import segments
from latentserve.cluster.api.stateful.requests import Metadata
from latentserve.cluster.parameters import ANY_CASE, Json, Lenient
from latentserve.cluster.store.records import Paging

HOUR = 3600
DAY = 24 * HOUR


def as_route(url: Any) -> Any:
    """Normalizes a row's URL to a route. Files written for Azure leave out the /v1."""
    if not isinstance(url, str):
        return url
    return "/".join(["/v1", *(each for each in segments(url.strip().lower()) if each != "v1")])


ROUTE = BeforeValidator(as_route)


class Expiry(Lenient):
    anchor: Annotated[Literal["created_at"], ANY_CASE] = "created_at"
    seconds: int = Field(ge=HOUR, le=30 * DAY)


class UploadFields(Lenient):
    purpose: Annotated[Literal["batch", "assistants", "fine-tune", "vision", "user_data", "evals"], ANY_CASE]
    expires_after: Expiry | None = None


class FilePaging(Paging):
    limit: int = Field(10_000, ge=1, le=10_000)
    purpose: Annotated[str, ANY_CASE] = ""
    page: str = ""  # Anthropic's name for `after`.


class BatchRequest(Lenient):
    input_file_id: str
    endpoint: Annotated[Literal["/v1/chat/completions", "/v1/completions", "/v1/responses"], ROUTE]
    completion_window: Annotated[Literal["24h"], ANY_CASE] = "24h"
    metadata: Metadata | None = None
    output_expires_after: Expiry | None = None
    model: str | None = None  # An extension to OpenAI's API. It overrides each row's model.


class Envelope(Lenient):
    """What a row has beside its custom_id."""

    method: Annotated[Literal["post"], ANY_CASE] = "post"
    url: Annotated[str | None, ROUTE] = None
    body: Json
