"""A connection to one server."""

from collections.abc import Iterable

from latentserve.cluster.client import Client
from latentserve.cluster.sdk.stream import PostCompletion, Stream
from latentserve.cluster.sdk.tensors import Tensors


class Context(Tensors):
    def create_request(
        self, prompt_token_ids: Iterable[int], cache_salt: str = "", post_completion: PostCompletion | None = None
    ) -> Stream:
        """One logical request, generated in passes with edits between them."""
        return Stream(self, prompt_token_ids, cache_salt, post_completion)


def connect(url: str, api_key: str | None = None, model: str | None = None) -> Context:
    """Connects to a server. `model` defaults to the server's first model."""
    return Context(Client(url, api_key), model)
