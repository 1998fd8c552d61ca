"""What a trainer may ask of a choice beside its tokens and their log-probabilities."""

from latentserve.cluster.api.chat.requests import GenerationRequest
from latentserve.cluster.ingress.choice import Choice
from latentserve.cluster.ingress.context import RequestContext
from latentserve.cluster.ingress.generation import Generator, Job
from latentserve.cluster.ingress.outputs import Delta
from latentserve.cluster.ingress.reply import Reply
from latentserve.cluster.parameters import Json


def start_rollout(generator: Generator, job: Job, request: GenerationRequest, context: RequestContext) -> Reply:
    return generator.reply(job, request, context)


def rollout_fields(request: GenerationRequest, choice: Choice, delta: Delta) -> Json:
    """Returns the fields that a choice has in addition, under vLLM's names."""
    fields: Json = {}
    if request.return_weight_versions:
        fields["weight_versions"] = [span._asdict() for span in delta.versions] or None
    return fields
