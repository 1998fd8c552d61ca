"""What the store holds of a batch. Each function but the first is part of a transaction.

A result is stored as a piece of the file that it will be read from, under its line's number. So the files are in the
input's order, a successor sees which lines are done, and ending a batch copies nothing.
"""

import time
from typing import Any

from latentserve.cluster.api.batches.files import file_object, new_file_id
from latentserve.cluster.api.batches.requests import DAY, BatchRequest
from latentserve.cluster.api.batches.results import Result, line_error
from latentserve.cluster.api.render import openai as render
from latentserve.cluster.errors import ApiError
from latentserve.cluster.ingress.outputs import Usage
from latentserve.cluster.parameters import Json
from latentserve.cluster.store.contents import Piece
from latentserve.cluster.store.records import Records, new_object

WINDOW_SECONDS = DAY
COUNTS = {"output": "completed", "error": "failed"}  # By file.
LATER_STATUSES = ("in_progress", "finalizing", "completed", "failed", "expired", "cancelling", "cancelled")
LOST = ApiError("Several replicas in turn stopped on this batch, and none finished a row of it.", status=500)


def new_batch(request: BatchRequest) -> Json:
    batch = new_object("batch", "batch") | request.model_dump(exclude={"output_expires_after"})
    batch |= dict.fromkeys(["errors", "output_file_id", "error_file_id", *(f"{each}_at" for each in LATER_STATUSES)])
    return batch | {
        "status": "validating",
        "expires_at": batch["created_at"] + WINDOW_SECONDS,
        "request_counts": {"total": 0, "completed": 0, "failed": 0},
        "usage": render.response_usage(Usage()),
        "_model": request.model,
        "_files": {file: new_file_id() for file in COUNTS},
        "_bytes": dict.fromkeys(COUNTS, 0),
        "_lifetime": request.output_expires_after.seconds if request.output_expires_after else None,
    }


def add_batch(batch: Json, records: Records) -> None:
    file = records.get("file", batch["input_file_id"])
    if file["purpose"] != "batch":
        raise ApiError(f"The file's purpose is {file['purpose']!r}; upload it with 'batch'.", "input_file_id")
    records.add("batch", [batch], follows=file["id"])


def begin_batch(name: str, total: int, model: str | None, records: Records) -> Json:
    batch = records.get("batch", name)
    changes = entering("in_progress") if batch["status"] == "validating" else {}
    counts = batch["request_counts"] | {"total": total}
    return records.patch("batch", name, request_counts=counts, model=batch["model"] or model, **changes)


def add_results(name: str, results: list[Result], records: Records) -> Json:
    batch = records.get("batch", name)
    records.contents.add(Piece(batch["_files"][result.file], result.line, result.data) for result in results)
    for result in results:
        batch["request_counts"][COUNTS[result.file]] += 1
        batch["_bytes"][result.file] += len(result.data)
        add_to(batch["usage"], render.response_usage(result.usage))
        if result.save:
            result.save(records)
    records.leases.forget_takeovers(name)
    return records.patch("batch", name, **batch)


def cancel_batch(name: str, records: Records) -> Json:
    batch = records.get("batch", name)
    if batch["status"] in ("cancelling", "cancelled"):
        return batch
    if batch["status"] not in ("validating", "in_progress"):
        raise ApiError(f"Cannot cancel a batch with status {batch['status']!r}.", status=409, code="batch_ended")
    records.leases.cancel(name)
    return records.patch("batch", name, **entering("cancelling"))


def end_batch(name: str, status: str, errors: list[Json], records: Records) -> Json:
    """Ends the batch, and publishes its files with whatever results it has."""
    batch = records.get("batch", name)
    changes = entering("cancelled" if batch["status"] == "cancelling" else status)
    if changes["status"] == "completed":
        changes["finalizing_at"] = changes["completed_at"]
    if errors:
        changes["errors"] = {"object": "list", "data": errors}
    for kind, size in batch["_bytes"].items():
        if size:
            file = file_object(batch["_files"][kind], f"{name}_{kind}.jsonl", "batch_output", size, batch["_lifetime"])
            records.add("file", [file])
            records.expire_at(file["id"], file["expires_at"])
            changes[f"{kind}_file_id"] = file["id"]
    records.stop_following(name)
    records.leases.release(name)
    return records.patch("batch", name, **changes)


def abandon_batch(records: Records, lease: Any) -> bool:
    """Gives up a batch. Returns True if a successor should list the unfinished rows, or False if that failed too."""
    if records.get("batch", lease.id).get("_given_up"):
        end_batch(lease.id, "failed", [line_error(LOST)], records)
        return False
    records.patch("batch", lease.id, _given_up=True)
    return True


def entering(status: str) -> Json:
    return {"status": status, f"{status}_at": int(time.time())}


def add_to(totals: Json, counts: Json) -> None:
    for name, count in counts.items():
        if isinstance(count, dict):
            add_to(totals[name], count)
        else:
            totals[name] += count
