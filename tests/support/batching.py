"""Writing a batch's input, and reading its results."""

import json

from servers import wait_for

CHAT = "/v1/chat/completions"
ENDED = ("completed", "failed", "expired", "cancelled")


def row(name, url=CHAT, **body):
    if url == CHAT:
        body = {"messages": [{"role": "user", "content": f"Question {name}"}]} | body
    return {"custom_id": name, "method": "POST", "url": url, "body": body}


def jsonl(rows):
    """A row that is bytes is written as it is."""
    return b"".join((each if isinstance(each, bytes) else json.dumps(each).encode()) + b"\n" for each in rows)


def begin(client, data, endpoint=CHAT, **fields):
    file = client.files.create(file=("in.jsonl", data), purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint=endpoint, completion_window="24h", **fields)


def ended(client, batch):
    wait_for(lambda: client.batches.retrieve(batch.id).status in ENDED, pause=0.02)
    return client.batches.retrieve(batch.id)


def lines(client, file):
    return [json.loads(line) for line in client.files.content(file).text.splitlines()] if file else []


def run(client, data, endpoint=CHAT, **fields):
    """The batch, its results and its errors."""
    batch = ended(client, begin(client, data, endpoint, **fields))
    return batch, lines(client, batch.output_file_id), lines(client, batch.error_file_id)
