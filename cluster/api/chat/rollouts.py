"""What a trainer may ask of a choice beside its tokens and their log-probabilities."""

import base64
import dataclasses
import io

import numpy as np

from latentserve.cluster.api.chat.requests import GenerationRequest
from latentserve.cluster.errors import ApiError
from latentserve.cluster.ingress.choice import Choice
from latentserve.cluster.ingress.context import RequestContext
from latentserve.cluster.ingress.generation import Generator, Job
from latentserve.cluster.ingress.handles import edited_tokens
from latentserve.cluster.ingress.outputs import Delta
from latentserve.cluster.ingress.reply import Reply
from latentserve.cluster.parameters import Json
from latentserve.workers.protocol.messages import RoutedExperts

START = "routed_experts_prompt_start"


def start_rollout(generator: Generator, job: Job, request: GenerationRequest, context: RequestContext) -> Reply:
    """Starts the reply. With --enable-return-routed-experts, it has routed experts unless the request declines them."""
    is_enabled = generator.settings.enable_return_routed_experts
    if request.return_routed_experts and not is_enabled:
        raise ApiError("return_routed_experts needs --enable-return-routed-experts.", "return_routed_experts")
    if is_enabled and request.return_routed_experts is not False:
        start = request.routed_experts_prompt_start
        if start > (shortest := min(map(len, job.prompts))):
            raise ApiError(f"{START} is past the end of a prompt of {shortest} tokens.", START)
        if start < (edited := edited_tokens(request.cache_salt)):
            raise ApiError(f"An edited cache has no routed experts; set {START} to {edited} or more.", START)
        job = dataclasses.replace(job, experts_from=start)
    return generator.reply(job, request, context)


def rollout_fields(request: GenerationRequest, choice: Choice, delta: Delta) -> Json:
    """Returns the fields that a choice has in addition, under vLLM's names."""
    fields: Json = {}
    if request.return_weight_versions:
        fields["weight_versions"] = [span._asdict() for span in delta.versions] or None
    if choice.submit.sampling.experts_from is not None:
        fields["routed_experts"] = as_npy(as_array(delta.experts)) if delta.experts else None
    return fields


def as_array(parts: list[RoutedExperts]) -> np.ndarray:
    return np.concatenate([np.frombuffer(part.data, part.dtype).reshape(part.shape) for part in parts])


def as_npy(array: np.ndarray) -> str:
    """Returns the array's .npy file, in base64."""
    file = io.BytesIO()
    np.save(file, array)
    return base64.b64encode(file.getbuffer()).decode()
