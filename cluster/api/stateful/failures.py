"""Errors that no route is there to catch."""

import logging

from latentserve.cluster.errors import ApiError
from latentserve.cluster.ingress.context import RequestContext
from latentserve.cluster.ingress.reply import Reply
from latentserve.cluster.observability.records import Failure
from latentserve.cluster.observability.request_lines import report_failure
from latentserve.cluster.store.health import UNAVAILABLE
from latentserve.cluster.store.tasks import LEASE_LOST
from latentserve.workers.protocol.messages import SHUTTING_DOWN

LOST = ApiError("The server stopped, or lost its store, while it was working on this.", status=503)
log = logging.getLogger("ray.serve")


def is_shutdown(error: ApiError) -> bool:
    return str(error) == SHUTTING_DOWN


def is_interruption(error: ApiError) -> bool:
    """Whether this replica cannot go on, though a successor could."""
    return is_shutdown(error) or error.code in (UNAVAILABLE, LEASE_LOST)


def log_failure(error: Exception, context: RequestContext, model: str, reply: Reply | None) -> None:
    """Logs a failure, unless the reply has logged it already or it belongs in a batch's error file."""
    if not (context.in_batch or (reply and reply.failure)):
        report_failure(Failure.of(error), context.id, context.caller.name, model, context.record)


def as_api_error(error: Exception) -> ApiError:
    """Returns the error as an `ApiError`. An unexpected error is logged, and becomes a 500."""
    if isinstance(error, ApiError):
        return error
    log.error("A turn failed.", exc_info=error)
    return ApiError("The server failed; its log says why.", status=500)
