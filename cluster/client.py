"""A small client of the HTTP API, for the commands and the SDK."""

import contextlib
import http.client
import json
import secrets
import urllib.error
import urllib.request
from collections.abc import Generator, Iterator
from typing import Any
from urllib.parse import quote, urlsplit

from latentserve.cluster.loopback import is_loopback

SILENCE = 900  # Seconds without a byte after which a request has failed.


class ClientError(Exception):
    """A failed request. `code` is the server's error code. `status` is set if the API answered, and not a proxy."""

    def __init__(self, message: str, code: str | None = None, status: int | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.status = status


class Client:
    def __init__(self, url: str, api_key: str | None = None) -> None:
        self.url = f"{'' if '://' in url else 'http://'}{url.rstrip('/').removesuffix('/v1')}/v1"
        self.headers = {"Authorization": f"Bearer {api_key.strip()}"} if api_key else {}

    def json(self, path: str, body: Any = None, method: str | None = None) -> Any:
        with self.open(path, body, method) as reply:
            return json.load(reply)

    def upload(self, filename: str, data: bytes, purpose: str) -> Any:
        boundary = secrets.token_hex(16)
        part = f"--{boundary}\r\nContent-Disposition: form-data; name="
        name = quote(filename, safe=" ", errors="replace")
        head = f'{part}"purpose"\r\n\r\n{purpose}\r\n{part}"file"; filename="{name}"\r\n\r\n'
        body = b"".join([head.encode(), data, f"\r\n--{boundary}--\r\n".encode()])
        with self.open("/files", body, headers={"Content-Type": f"multipart/form-data; boundary={boundary}"}) as reply:
            return json.load(reply)

    def download(self, file: str) -> bytes:
        with self.open(f"/files/{file}/content") as reply:
            return reply.read()

    def events(self, path: str, body: dict[str, Any]) -> Generator[dict[str, Any], None, None]:
        with self.open(path, body | {"stream": True}) as reply:
            for line in reply:
                if line.startswith(b"data: [DONE]"):
                    return
                if line.startswith(b"data:"):
                    if error := (event := json.loads(line[5:])).get("error"):
                        raise ClientError(error["message"], error.get("code"))
                    yield event
        raise ClientError(f"{self.url} closed the stream before its end.")

    @contextlib.contextmanager
    def open(
        self, path: str, body: Any = None, method: str | None = None, headers: dict[str, str] | None = None
    ) -> Iterator[http.client.HTTPResponse]:
        """Sends a request and yields the response. A body that is not bytes is sent as JSON."""
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        kind = "application/octet-stream" if data is body else "application/json"
        headers = self.headers | {"Content-Type": kind} | (headers or {})
        route = self.url
        try:
            request = urllib.request.Request(self.url + path, data, headers, method=method)
            proxies = proxies_for(self.url)
            route += f", through the proxy in {request.type.upper()}_PROXY," if proxies else ""
            opener = urllib.request.build_opener(urllib.request.ProxyHandler(proxies))
            with opener.open(request, None, SILENCE) as reply:
                yield reply
        except urllib.error.HTTPError as error:
            with error, contextlib.suppress(ValueError, KeyError, TypeError):
                refusal = json.load(error)["error"]
                raise ClientError(refusal["message"], refusal.get("code"), error.code) from None
            raise ClientError(f"{route} answered {error.code}.") from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            reason = "the key or the reply is malformed" if isinstance(error, ValueError) else error
            reason = getattr(reason, "reason", reason)
            hint = " Is `latentserve serve` running there?" if isinstance(reason, ConnectionRefusedError) else ""
            raise ClientError(f"{route} failed: {reason}.{hint}") from error


def proxies_for(url: str) -> dict[str, str]:
    """The environment's proxy for this URL, by its scheme, unless the URL is exempt."""
    parts = urlsplit(url)
    if is_loopback(parts.hostname or "") or urllib.request.proxy_bypass(parts.netloc):
        return {}
    return {scheme: proxy for scheme, proxy in urllib.request.getproxies().items() if scheme == parts.scheme}
