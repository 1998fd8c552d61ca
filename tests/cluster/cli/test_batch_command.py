"""What `latentserve batch` does while its server is away, and before it sends anything."""

import http.server
import json
import threading

import pytest

from latentserve.cluster.cli import batch
from latentserve.cluster.client import Client, ClientError
from latentserve.cluster.terminal import plain_console


def test_it_waits_through_a_restart_and_not_for_a_batch_that_is_gone(monkeypatch):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = answers.pop(0)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body.encode())

    answers = [
        (503, json.dumps({"error": {"message": "The store cannot be used."}})),
        (404, "Serve's proxy has no such route yet."),
        (200, json.dumps({"status": "completed"})),
        (404, json.dumps({"error": {"message": "No batch found."}})),
    ]
    monkeypatch.setattr(batch, "POLL_SECONDS", 0)
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        client = Client(f"127.0.0.1:{server.server_port}")
        assert batch.follow(client, "batch_1", plain_console()) == {"status": "completed"}
        with pytest.raises(ClientError, match="No batch found"):
            batch.follow(client, "batch_1", plain_console())
        server.shutdown()


@pytest.mark.parametrize(("output", "cause"), [("in.jsonl", "different files"), ("no/out.jsonl", "cannot be written")])
def test_an_output_that_would_lose_the_input_or_the_results_is_refused_at_once(tmp_path, output, cause):
    with pytest.raises(ClientError, match=cause):
        batch.check_paths(tmp_path / "in.jsonl", tmp_path / output, tmp_path / "errors.jsonl")
