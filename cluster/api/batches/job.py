"""One replica's work on a batch. A row is done once its result is stored, and a successor does all the others."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from functools import partial

from latentserve.cluster.api.batches import results, states
from latentserve.cluster.api.batches.answering import answer_row
from latentserve.cluster.api.batches.endpoints import RowRequest, as_request, sequences_of
from latentserve.cluster.api.batches.results import Result
from latentserve.cluster.api.batches.rows import Line, Row, RowParser, off_loop_if_large, read_lines
from latentserve.cluster.api.batches.validation import survey
from latentserve.cluster.api.batches.window import Admission, Place
from latentserve.cluster.api.stateful.failures import as_api_error, is_interruption
from latentserve.cluster.errors import ApiError
from latentserve.cluster.observability.events import log_event
from latentserve.cluster.parameters import Json
from latentserve.cluster.store.files import read_file
from latentserve.cluster.store.tasks import LeasedTask
from latentserve.workers.protocol.tasks import spawn

COMMIT_SECONDS = 0.25  # Results that arrive within this time share a transaction.
UNFINISHED_AT_ONCE = 1000
UNFINISHED = {
    "failed": ApiError("The batch was given up before this request had finished.", code="batch_failed"),
    "cancelled": ApiError("The batch was cancelled before this request had finished.", code="batch_cancelled"),
    "expired": ApiError(
        "This request could not be executed before the completion window expired.", code="batch_expired"
    ),
}


async def run_batch(admission: Admission, task: LeasedTask) -> None:
    """Runs a batch, whether it is new or taken over from another replica."""
    try:
        batch = await task.store.read(lambda records: records.get("batch", task.name))
        await BatchJob(admission, task, batch).run()
    except Exception as raised:
        error = as_api_error(raised)
        log_event("batch", f"Leaving the batch {task.name}. {error}", logging.WARNING, id=task.name)
        await task.leave(graceful=is_interruption(error))


class BatchJob:
    def __init__(self, admission: Admission, task: LeasedTask, batch: Json) -> None:
        self.admission = admission
        self.task = task
        self.name = task.name
        self.batch = batch  # The batch as it was last stored.
        self.running: set[asyncio.Task[None]] = set()
        self.unstored: list[Result] = []

    async def run(self) -> None:
        if errors := await self._validate():
            return await self._end("failed", errors)
        if not self._early_ending():
            await self._generate()
        counts = self.batch["request_counts"]
        if counts["completed"] + counts["failed"] == counts["total"] and not self.batch.get("_given_up"):
            await self._end("completed", [])
        elif status := self._early_ending():
            await self._fail_unfinished(UNFINISHED[status])
            await self._end(status, [results.line_error(states.LOST)] if status == "failed" else [])
        else:  # The server is draining, and does not wait for rows.
            await self.task.leave(graceful=True)

    async def _validate(self) -> list[Json]:
        if self.batch["request_counts"]["total"]:
            return []
        found = await survey(self._lines(), self.batch["endpoint"])
        if not found.errors:
            self.batch = await self.task.write(partial(states.begin_batch, self.name, found.total, found.model))
        return found.errors

    async def _generate(self) -> None:
        feeder = spawn(self._start_rows(), self.running)
        try:
            while self.running and not (self._early_ending() or self.admission.models.draining):
                await asyncio.wait(self.running, timeout=COMMIT_SECONDS)
                await self._commit()
        finally:
            for each in self.running:
                each.cancel()
            await asyncio.gather(*self.running, return_exceptions=True)
        await self._commit()
        if not feeder.cancelled():
            feeder.result()

    def _early_ending(self) -> str | None:
        if self.task.stopped.is_set():  # This is also set if the lease is lost, but then no write succeeds.
            return "cancelled"
        if self.batch.get("_given_up"):
            return "failed"
        return "expired" if time.time() >= self.batch["expires_at"] else None

    async def _start_rows(self) -> None:
        async for row in self._rows_to_do():
            if row.fault:
                self.unstored.append(results.unsent(self.name, row, row.fault))
                continue
            try:
                await self._start(row)
            except Exception as error:
                self.unstored.append(results.refused(self.name, row, as_api_error(error)))

    async def _start(self, row: Row) -> None:
        """Returns once the row has its place in the window."""
        body = row.body | {"model": self.batch["_model"]} if self.batch["_model"] else row.body
        request = await off_loop_if_large(row.size, as_request, self.batch["endpoint"], body)
        window = self.admission.window_of(request.model)
        place = Place(self.task.store.tenant, self.name, sequences_of(request))
        await window.enter(place)
        spawn(self._answer(row, request), self.running).add_done_callback(lambda _: window.leave(place))

    async def _answer(self, row: Row, request: RowRequest) -> None:
        if result := await answer_row(self.admission, self.task, row, request):
            self.unstored.append(result)

    async def _fail_unfinished(self, error: ApiError) -> None:
        async for row in self._rows_to_do():
            self.unstored.append(results.unsent(self.name, row, row.fault or error))
            if len(self.unstored) >= UNFINISHED_AT_ONCE:
                await self._commit()
        await self._commit()

    async def _commit(self) -> None:
        taken = self.unstored
        self.unstored = []
        if taken:
            self.batch = await self.task.write(partial(states.add_results, self.name, taken))

    async def _end(self, status: str, errors: list[Json]) -> None:
        batch = await self.task.write(partial(states.end_batch, self.name, status, errors))
        counts = batch["request_counts"]
        summary = f"{counts['completed']} of {counts['total']} rows answered"
        log_event("batch", f"The batch {self.name} is {batch['status']}, with {summary}.", id=self.name, **counts)

    async def _rows_to_do(self) -> AsyncIterator[Row]:
        done = await self.task.store.read(lambda records: records.contents.numbers(self.batch["_files"].values()))
        parser = RowParser(self.batch["endpoint"])
        async for line in self._lines():
            row = await parser.parse(line)
            if row.line not in done:
                yield row

    def _lines(self) -> AsyncIterator[Line]:
        return read_lines(read_file(self.task.store, self.batch["input_file_id"]))
