"""Read and edit the cache of a server that runs with --cache-api. docs/cache.md describes these names."""

from latentserve.cluster.client import ClientError
from latentserve.cluster.sdk.context import Context, connect
from latentserve.cluster.sdk.stream import Stream, StreamPerfMetrics, TokenEvent

__all__ = ["ClientError", "Context", "Stream", "StreamPerfMetrics", "TokenEvent", "connect"]
