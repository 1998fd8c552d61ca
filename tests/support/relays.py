"""Both ends of the relay on one loop, with a stand-in for what Serve's proxy knows."""

import contextlib

import msgspec
from starlette.responses import PlainTextResponse

from latentserve.cluster.serve.relay.frames import LISTED
from latentserve.cluster.serve.relay.ingress import RelayServer
from latentserve.cluster.serve.relay.proxy import RelayClient


class StandInProxy:
    """It is its own route. Each app is a replica, whose ID is its index as text."""

    prefix = "/"
    timeout = None
    app = PlainTextResponse("through Serve")

    @classmethod
    async def in_front_of(cls, *apps):
        proxy = cls()
        proxy.client = RelayClient(proxy)
        proxy.ingresses = [RelayServer(app) for app in apps]
        proxy.running = [str(index) for index in range(len(apps))]
        proxy.statuses = []
        proxy.store = {
            f"{LISTED}{index}": msgspec.msgpack.encode(await ingress.open("127.0.0.1"))
            for index, ingress in enumerate(proxy.ingresses)
        }
        return proxy

    def route_of(self, scope):
        scope.setdefault("root_path", "")
        return self

    def replicas(self):
        return self.running

    def timeout_of(self, scope):
        return self.timeout

    @contextlib.contextmanager
    def count(self, route, scope, status):
        try:
            yield
        finally:
            self.statuses.append(status())
