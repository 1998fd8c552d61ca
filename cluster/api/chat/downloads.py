"""Downloads an image from a host in --allowed-media-domains. No other host is contacted, also after a redirect."""

import asyncio
import re
from collections.abc import Sequence

import aiohttp
from yarl import URL

from latentserve.workers.protocol.pictures import BadPicture

SECONDS = 10  # For one image, with its redirects.
MAX_REDIRECTS = 5
REDIRECTS = (301, 302, 303, 307, 308)
HOST = re.compile(r"[a-z0-9_.-]+|\[[0-9a-f:.]+\]")  # A resolver may read only the start of any other name.
HEADERS = {"Accept": "image/png, image/jpeg, image/webp, image/gif", "Accept-Encoding": "identity"}


async def download(address: str, domains: Sequence[str], max_bytes: int) -> bytes:
    """Returns the file, or raises `BadPicture`. That names the host and never the URL, which may hold a signature."""
    try:
        url = URL(address)
        async with asyncio.timeout(SECONDS), aiohttp.ClientSession(headers=HEADERS) as session:
            for _ in range(MAX_REDIRECTS + 1):
                check_url(url, domains)
                async with session.get(url, allow_redirects=False) as reply:
                    if reply.status not in REDIRECTS or "Location" not in reply.headers:
                        return await read_body(reply, max_bytes)
                    url = url.join(URL(reply.headers["Location"], encoded=True))
    except TimeoutError as error:
        raise BadPicture(f"did not arrive from {url.host} within {SECONDS} seconds") from error
    except BadPicture:
        raise
    except ValueError as error:
        raise BadPicture("has a URL that is not valid") from error
    except aiohttp.ClientError as error:
        raise BadPicture(f"could not be fetched from {url.host} ({type(error).__name__})") from error
    raise BadPicture(f"has a URL that redirects more than {MAX_REDIRECTS} times")


def check_url(url: URL, domains: Sequence[str]) -> None:
    if url.scheme not in ("http", "https") or not url.raw_host:
        raise BadPicture("needs a URL that begins with data:, http:// or https://; the server reads no local file")
    host = (url.host_subcomponent or "").lower().rstrip(".")
    if not HOST.fullmatch(host):
        raise BadPicture("has a URL whose host is not valid")
    names = (host, f"{host}:{url.port}")
    for domain in domains:
        if any(name.endswith(domain[1:]) if domain.startswith("*.") else name == domain for name in names):
            return
    raise BadPicture(f"is on {names[1][:300]}, which is not in --allowed-media-domains; send it as a data URL")


async def read_body(reply: aiohttp.ClientResponse, max_bytes: int) -> bytes:
    if reply.status != 200:
        raise BadPicture(f"could not be fetched: {reply.url.host} answered with the status {reply.status}")
    body = bytearray()
    async for piece in reply.content.iter_any():
        body += piece
        if len(body) > max_bytes:
            raise too_large(max_bytes)
    return bytes(body)


def too_large(max_bytes: int) -> BadPicture:
    return BadPicture(f"is over the limit of {max_bytes} bytes (--max-image-bytes)")
