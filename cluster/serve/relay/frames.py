"""What the two ends of the relay send each other. A change to any of it needs a new `VERSION`."""

import msgspec

from latentserve.workers.protocol.messages import VERSION

LISTED = f"relay/{VERSION}/"  # In Ray's store, this and a replica's ID are the key of its listener's address.
Headers = list[tuple[bytes, bytes]]


class Hello(msgspec.Struct, array_like=True):
    """Each end's first message on a connection. An ingress that has forgotten a session answers with None."""

    session: str
    received: int | None  # The number of frames received. None from the proxy begins the session.


class Numbered(msgspec.Struct, array_like=True, tag=True, gc=False):
    number: int  # The number of the frame's exchange.


class RequestHead(Numbered):
    """The start of a request. Its fields are those of ASGI's scope."""

    method: str
    scheme: str
    root_path: str
    path: str
    query_string: bytes
    headers: Headers


class ResponseHead(Numbered):
    status: int
    headers: Headers


class Body(Numbered):
    data: bytes
    more: bool


class Receipt(Numbered):
    """How many bytes of the body its reader has finished with."""

    offset: int


class Close(Numbered):
    """From the proxy, the client has the whole response or has left. From the ingress, the response is cut short."""


Frame = RequestHead | ResponseHead | Body | Receipt | Close
