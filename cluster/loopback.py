"""Calls to this machine never go through the proxy that HTTP_PROXY names, which could not reach it."""

import ipaddress
import os
import urllib.request

NAMES = ("localhost", "127.0.0.1", "0.0.0.0", "::1")


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.rstrip(".").rpartition(".")[2].lower() == "localhost"
    return address.is_loopback or address.is_unspecified


def exempt_loopback_from_proxies() -> None:
    """Adds the loopback names to NO_PROXY, which the libraries of this process and its children all read."""
    proxies = urllib.request.getproxies_environment()
    exempt = proxies.pop("no", "")
    if proxies and exempt != "*":
        names = dict.fromkeys(filter(None, [*exempt.split(","), *NAMES]))
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join(names)
