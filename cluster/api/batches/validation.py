"""A first reading of a batch's input. A bad row fails alone; a batch fails if it has too many rows, or no good one."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from latentserve.cluster.api.batches.results import line_error
from latentserve.cluster.api.batches.rows import Line, RowParser
from latentserve.cluster.errors import ApiError
from latentserve.cluster.parameters import Json

MAX_ROWS = 50_000
MAX_ERRORS = 100


@dataclass(slots=True)
class Survey:
    total: int = 0
    model: str | None = None  # The model that the first valid row names.
    errors: list[Json] = field(default_factory=list)  # Any of these fails the batch.


async def survey(lines: AsyncIterator[Line], endpoint: str) -> Survey:
    try:
        return await count_rows(lines, RowParser(endpoint))
    except ApiError as error:
        if error.status >= 500:  # The store's fault, and not the file's.
            raise
        return Survey(errors=[line_error(error)])


async def count_rows(lines: AsyncIterator[Line], parser: RowParser) -> Survey:
    found = Survey()
    has_request = False
    async for line in lines:
        found.total += 1
        if found.total > MAX_ROWS:
            raise ApiError(f"The file has more rows than the limit of {MAX_ROWS:,}; split it.", code="too_many_tasks")
        if has_request:
            continue
        row = await parser.parse(line)
        if not row.fault:
            has_request = True
            model = row.body.get("model")
            found = Survey(found.total, model[:200] if isinstance(model, str) else None)
        elif len(found.errors) < MAX_ERRORS:
            found.errors.append(line_error(row.fault, row.line))
    if not found.total:
        raise ApiError("The file has no rows.", code="empty_file")
    return found
