"""What we add to Serve's proxy. The proxy's environment names `middleware`."""

from starlette.middleware import Middleware
from starlette.types import ASGIApp

from latentserve.cluster.serve import ray_private
from latentserve.cluster.serve.accepting import ProxyServer
from latentserve.cluster.serve.draining import FailWhileDraining
from latentserve.cluster.serve.health import RecentHealth
from latentserve.cluster.serve.memory import TrimAfterBursts, collect_less_often
from latentserve.cluster.serve.relay.proxy import RelayClient
from latentserve.cluster.serve.upgrades import DecliningProtocol
from latentserve.cluster.settings import APP_NAME


def middleware() -> list[Middleware]:
    ray_private.set_proxy_protocol(DecliningProtocol)
    ray_private.set_proxy_server(ProxyServer)
    return [  # Serve wraps each around those before it.
        Middleware(with_relay),
        Middleware(TrimAfterBursts),
        Middleware(RecentHealth),
        Middleware(FailWhileDraining, ray_private.KeyValueStore(APP_NAME), APP_NAME),
    ]


def with_relay(app: ASGIApp) -> ASGIApp:
    collect_less_often()  # Serve sets its own threshold after it has called `middleware`.
    return ray_private.wrap_proxy(app, RelayClient)
