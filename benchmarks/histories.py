"""What a stored history adds to the cost of a turn."""

import gc
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import tiny
from scripted import ScriptedServer

from latentserve.cluster.settings import Settings
from latentserve.cluster.text.tokenizer import Tokenizer

LENGTHS = (50, 500)
SAMPLES = 21
TEXT = "A message of some length. " * 4
Turn = Callable[[], None]


def turns() -> dict[str, float]:
    """Processor time over HTTP, on SQLite, in front of an engine that costs nothing. Tokenizing is left out."""
    with tempfile.TemporaryDirectory() as folder:
        model = tiny.write("v3", Path(folder, "model"), max_position_embeddings=1 << 18)
        server = ScriptedServer(Settings(model=str(model), data_dir=folder))
        server.router._cached = lambda _: 0  # It would compare the prompt with every earlier one.
        gc.freeze()  # Or each full collection would go through torch, which an ingress does not load.
        try:
            return {
                f"{start.__name__}, ms at {length} turns": cost
                for start in (chain, conversation, thread)
                for length, cost in costs(server, start).items()
            }
        finally:
            gc.unfreeze()
            server.stop()


def costs(server: ScriptedServer, start: Callable[[ScriptedServer], Turn]) -> dict[int, float]:
    """The lengths take turns, since the host drifts."""
    histories = {length: start(server) for length in LENGTHS}
    with mock.patch.object(Tokenizer, "encode", return_value=[5]):
        for length, turn in histories.items():
            for _ in range(length - SAMPLES // 2):
                turn()
        rounds = [{length: milliseconds(turn) for length, turn in histories.items()} for _ in range(SAMPLES)]
    return {length: statistics.median(each[length] for each in rounds) for length in LENGTHS}


def milliseconds(turn: Turn) -> float:
    began = time.process_time()
    turn()
    return 1e3 * (time.process_time() - began)


def post(server: ScriptedServer, path: str, **body: object) -> str:
    return server.http.post(f"/v1/{path}", json=body).raise_for_status().json()["id"]


def chain(server: ScriptedServer) -> Turn:
    responses: list[str | None] = [None]
    return lambda: responses.append(post(server, "responses", input=TEXT, previous_response_id=responses[-1]))


def conversation(server: ScriptedServer) -> Turn:
    name = post(server, "conversations")

    def turn() -> None:
        post(server, "responses", input=TEXT, conversation=name)

    return turn


def thread(server: ScriptedServer) -> Turn:
    run = {"assistant_id": post(server, "assistants", model=server.model), "stream": True}
    run["additional_messages"] = [{"role": "user", "content": TEXT}]
    path = f"/v1/threads/{post(server, 'threads')}/runs"

    def turn() -> None:
        assert "thread.run.completed" in server.http.post(path, json=run).text

    return turn
