import json
import logging
import subprocess
import sys

import pytest

from latentserve.cluster.observability.events import log_event
from latentserve.cluster.observability.forwarding import Forwarder
from latentserve.workers.protocol.logs import LIBRARY_LOGGERS, start_logging


@pytest.fixture(autouse=True)
def loggers_as_they_were():
    loggers = [logging.getLogger(name) for name in ("", "latentserve", *LIBRARY_LOGGERS)]
    saved = [(logger.level, logger.handlers, logger.propagate) for logger in loggers]
    for logger in loggers:
        logger.handlers = []
    yield
    logging.captureWarnings(False)
    for logger, (level, handlers, propagate) in zip(loggers, saved, strict=True):
        logger.setLevel(level)
        logger.handlers = handlers
        logger.propagate = propagate


def log_a_failure(text):
    try:
        raise ValueError("outer") from KeyError(text)
    except ValueError:
        logging.getLogger("ray.serve").exception("It failed.")


@pytest.mark.parametrize(("level", "expected"), [("debug", "abcde"), ("info", "bcde"), ("error", "e")])
def test_the_level_governs_events_ranks_serves_logger_and_forwarded_lines(capsys, level, expected):
    start_logging("router", level, "json")
    logging.getLogger("latentserve.workers.rank").debug("a")
    logging.getLogger("another.library").info("never")
    log_event("scaling", "b")
    logging.getLogger("ray.serve").warning("c")
    Forwarder().show("raylet", None, ["d", ""])
    logging.getLogger("latentserve.workers.rank").error("e")
    assert "".join(json.loads(line)["message"] for line in capsys.readouterr().err.splitlines()) == expected


def test_an_events_fields_and_a_traceback_stay_within_one_json_object_that_is_forwarded_as_it_is(capsys):
    start_logging("router", "info", "json")
    log_event("restart", "Down.\nBack.", group="group0")
    log_a_failure("the cause")
    written = capsys.readouterr().err
    event, failure = map(json.loads, written.splitlines())
    assert event.items() >= {"source": "router", "event": "restart", "group": "group0"}.items()
    assert "the cause" in failure["traceback"]
    Forwarder().show("Router", 1, written.splitlines())
    assert capsys.readouterr().err == written


def test_a_json_line_that_ray_cuts_anywhere_is_shown_whole_and_after_those_of_other_processes(capsys):
    start_logging("ingress", "info", "json")
    log_event("request", 'a {"time": "} b', id="x")
    line = capsys.readouterr().err.rstrip()
    other = line.replace("ingress", "router")
    forwarder = Forwarder()
    for cut in range(1, len(line)):
        forwarder.show("Ingress", 1, [line[:cut]])
        forwarder.show("Router", 2, [other])
        forwarder.show("Ingress", 1, [line[cut : cut + 3], line[cut + 3 :]])
        assert capsys.readouterr().err.splitlines() == [other, line]


def test_the_start_of_a_line_that_is_never_finished_is_wrapped_and_costs_no_other_line(capsys):
    start_logging("ingress", "info", "json")
    log_event("request", "a")
    line = capsys.readouterr().err.rstrip()
    Forwarder().show("Ingress", 1, [line[:40], line])
    wrapped, whole = capsys.readouterr().err.splitlines()
    assert (json.loads(wrapped)["message"], whole) == (line[:40], line)


def test_no_message_can_pass_for_another_line_of_text_or_move_a_terminal(capsys):
    start_logging("router", "info", "text")
    log_event("restart", "a\n2026-01-01T00:00:00.000Z INFO [router] forged\r\x1b[2J\x9b\u2028" + "b" * 10**6)
    first, second = capsys.readouterr().err.splitlines()
    assert first.endswith("INFO [router] a") and second.startswith("  | ")
    assert second.isprintable() and len(second) < 10**4


def test_an_ingresss_traceback_has_the_types_and_places_but_not_the_messages(capsys):
    start_logging("ingress", "info", "text", quote_errors=False)
    log_a_failure("zanzibar")
    written = capsys.readouterr().err
    assert "KeyError" in written and "in log_a_failure" in written and "zanzibar" not in written


def test_a_warning_from_the_hubs_library_is_one_json_line():
    program = (
        "from huggingface_hub import logging; from latentserve.workers.protocol.logs import start_logging;"
        "start_logging('command', 'info', 'json'); logging.get_logger('huggingface_hub.utils').warning('Retrying.')"
    )
    written = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stderr
    assert json.loads(written)["message"] == "Retrying."
