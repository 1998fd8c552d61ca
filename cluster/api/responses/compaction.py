"""POST /v1/responses/compact: a response that ends with a compaction trigger, in another shape."""

from latentserve.cluster.api.responses.history import is_from_people
from latentserve.cluster.api.responses.items import OtherItem
from latentserve.cluster.api.responses.requests import ResponseRequest
from latentserve.cluster.api.responses.starting import NewResponse
from latentserve.cluster.errors import ApiError
from latentserve.cluster.ingress.context import RequestContext
from latentserve.cluster.ingress.models import Models
from latentserve.cluster.parameters import Json
from latentserve.cluster.store.records import public_fields
from latentserve.cluster.store.tasks import TaskRunner


async def compact(models: Models, runner: TaskRunner, request: ResponseRequest, context: RequestContext) -> Json:
    trigger = OtherItem(type="compaction_trigger")
    unstored = {"input": [*request.input, trigger], "store": False, "background": False, "stream": False}
    new = await NewResponse.load(models, runner, request.model_copy(update=unstored), context)
    turn = await new.start(context)
    response = await turn.result()
    if not response["output"]:
        raise ApiError(
            "The model did not finish a summary. Compact sooner, while the context has room for one.", "input"
        )
    history = new.chat.history
    kept = [public_fields(item) for item in history.earlier + history.new if is_from_people(item)]
    head = {name: response[name] for name in ("id", "created_at", "usage")}
    return head | {"object": "response.compaction", "output": kept + response["output"]}
