"""One line for each thing that happens to the cluster: a restart, a hand-over, a change of size, a drain."""

import logging

log = logging.getLogger("latentserve.events")


def log_event(event: str, message: str, level: int = logging.INFO, **fields: object) -> None:
    """Logs a cluster event. `event` names its kind in one word. The message is for people, the fields for programs."""
    log.log(level, "%s", message, extra={"fields": {"event": event, **fields}})
