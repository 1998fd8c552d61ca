"""Runs one row's request, and retries it while the server is at fault."""

import asyncio
import contextlib

from latentserve.cluster.api.batches import results
from latentserve.cluster.api.batches.endpoints import Answer, RowRequest, prepare
from latentserve.cluster.api.batches.results import Result
from latentserve.cluster.api.batches.rows import Row, off_loop_if_large
from latentserve.cluster.api.batches.window import Admission
from latentserve.cluster.api.stateful.failures import as_api_error
from latentserve.cluster.errors import ApiError
from latentserve.cluster.ingress.context import Caller, RequestContext
from latentserve.cluster.router.suspects import GUILTY
from latentserve.cluster.store.tasks import LeasedTask
from latentserve.cluster.text.departure import stopping_threads_on_failure

FIRST_RETRY_SECONDS = 0.25
LONGEST_RETRY_SECONDS = 8.0


async def answer_row(admission: Admission, task: LeasedTask, row: Row, request: RowRequest) -> Result | None:
    """Returns the row's result, or None if the server is stopping and another replica must run the row."""
    pause = FIRST_RETRY_SECONDS
    while not admission.models.draining:
        try:
            answer = await attempt(admission, task, row, request)
            return await off_loop_if_large(len(answer.body), results.answered, task.name, row, answer)
        except Exception as raised:
            error = as_api_error(raised)
            if not is_transient(error):
                return results.refused(task.name, row, error)
        await asyncio.sleep(pause)
        pause = min(2 * pause, LONGEST_RETRY_SECONDS)
    return None


async def attempt(admission: Admission, task: LeasedTask, row: Row, request: RowRequest) -> Answer:
    caller = Caller(task.store.tenant, admin=False)
    with contextlib.ExitStack() as cleanup, stopping_threads_on_failure():
        async with admission.paced():
            context = RequestContext(results.request_id(task.name, row), cleanup, caller, in_batch=True)
            generate = await prepare(admission.models, task.runner, request, context)
        return await generate()


def is_transient(error: ApiError) -> bool:
    """Whether the row is worth retrying. A row that crashes its group would do so on every try."""
    return error.status == 503 and str(error) != GUILTY
