"""Normalises the settings that are URLs or parts of URLs."""

import re
from collections.abc import Callable
from typing import Any

ORIGIN = re.compile(r"(?P<scheme>[a-z][a-z0-9+.-]*)://(?P<host>[\w.-]+|\[[0-9a-f:.]+\])(:(?P<port>[0-9]{1,5}))?/*")
HOST = re.compile(r"(https?://)?(?P<name>(\*\.)?[\w-][\w.-]*|\*|\[[0-9a-f:.]+\])(?P<port>:[0-9]{1,5})?/*")
DEFAULT_PORTS = {"http": 80, "https": 443}
COLLECTOR = re.compile(r"(?i)(?P<scheme>(http|grpc)s?)://(?P<host>[^\s/?#]+)(?P<path>/\S*)?")
OTLP_GRPC_PORT = 4317


def origins(value: Any) -> tuple[str, ...]:
    return each_listed(origin, value)


def host_names(value: Any) -> tuple[str, ...]:
    return each_listed(host_name, value)


def media_domains(value: Any) -> tuple[str, ...]:
    return each_listed(media_domain, value)


def each_listed(read: Callable[[str], str], value: Any) -> tuple[str, ...]:
    """The value is a string or a list of strings, and each string may hold several items."""
    texts = value if isinstance(value, list | tuple) else [value]
    found = [read(word) for text in texts if text is not None for word in words(str(text))]
    return tuple(dict.fromkeys(found))


def words(text: str) -> list[str]:
    """vLLM takes a JSON list, whose quotes a shell may have removed."""
    text = text.strip()
    if text.startswith("[") and text.endswith("]"):
        text = text[1:-1]
    return re.findall(r"""[^\s,;"']+""", text)


def origin(text: str) -> str:
    """Returns the origin as a browser sends it, because the two are compared exactly."""
    if text == "*":
        return text
    parts = ORIGIN.fullmatch(text.lower())
    if not parts:
        raise ValueError(
            f"{text!r} is not an origin; give a scheme and a whole host with no path, "
            "such as https://app.example.com or http://localhost:3000, or * alone"
        )
    scheme = parts["scheme"]
    host = parts["host"].encode("idna").decode()
    if not parts["port"] or int(parts["port"]) == DEFAULT_PORTS.get(scheme):
        return f"{scheme}://{host}"
    return f"{scheme}://{host}:{int(parts['port'])}"


def host_name(text: str) -> str:
    """Returns the name without a port, because a proxy may send it with any port."""
    parts = HOST.fullmatch(text.lower())
    if not parts:
        raise ValueError(f"{text!r} is not a host name; give one such as llm.example.com or *.example.com, or * alone")
    return parts["name"].rstrip(".").encode("idna").decode()


def media_domain(text: str) -> str:
    """Returns a host name, with its port if it has one. `*` would open the server's own network to every client."""
    parts = HOST.fullmatch(text.lower())
    if not parts or parts["name"] == "*":
        raise ValueError(f"{text!r} is not a host; give one such as cdn.example.com, *.example.com or 10.0.0.5:9000")
    return host_name(text) + (parts["port"] or "")


def path_prefix(text: str) -> str:
    """Returns the path with a slash before each segment, and none at the end."""
    if re.search(r"://|[\s?#%\\]", text):
        raise ValueError("it must be a plain path, such as /llm")
    return "".join(f"/{segment}" for segment in text.split("/") if segment)


def collector_url(text: str | None) -> str | None:
    """Makes the scheme name the protocol, and adds HTTP's default path. vLLM's users write http:// for gRPC too."""
    if text is None:
        return None
    parts = COLLECTOR.fullmatch(text)
    scheme = parts["scheme"].lower() if parts else ""
    path = ((parts and parts["path"]) or "").rstrip("/")
    if not parts or (path and scheme.startswith("grpc")):
        raise ValueError("it must be a URL, such as http://localhost:4318/v1/traces or grpc://localhost:4317")
    if scheme.startswith("grpc") or (not path and parts["host"].endswith(f":{OTLP_GRPC_PORT}")):
        return f"{scheme.replace('http', 'grpc')}://{parts['host']}"
    return f"{scheme}://{parts['host']}{path or '/v1/traces'}"
