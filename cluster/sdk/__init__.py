"""Generate with no server (docs/offline.md), or read and edit the cache of one that has --cache-api (docs/cache.md)."""

from latentserve.cluster.client import ClientError
from latentserve.cluster.sdk.context import Context, connect
from latentserve.cluster.sdk.llm import LLM
from latentserve.cluster.sdk.outputs import CompletionOutput, Logprob, RequestOutput
from latentserve.cluster.sdk.sampling import LoRARequest, SamplingParams, StructuredOutputsParams
from latentserve.cluster.sdk.stream import Stream, StreamPerfMetrics, TokenEvent

__all__ = [
    "LLM", "ClientError", "CompletionOutput", "Context", "LoRARequest", "Logprob", "RequestOutput", "SamplingParams",
    "Stream", "StreamPerfMetrics", "StructuredOutputsParams", "TokenEvent", "connect",
]  # fmt: skip
