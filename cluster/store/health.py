"""Whether the store works, with one line in the log for each change."""

import logging
import math
import threading
import time

from latentserve.cluster.errors import ApiError

UNAVAILABLE = "store_unavailable"
log = logging.getLogger("ray.serve")


class Health:
    def __init__(self, password: str | None) -> None:
        self.password = password
        self.fault: str | None = None
        self.recovered_at = -math.inf
        self.changing = threading.Lock()

    @property
    def state(self) -> str:
        return "unavailable" if self.fault else "ok"

    def failed_within(self, seconds: float) -> bool:
        return bool(self.fault) or time.monotonic() - self.recovered_at < seconds

    def fail(self, cause: str) -> ApiError:
        """Marks the store as unavailable, and returns the error for the client."""
        if self.password:
            cause = cause.replace(self.password, "***")
        cause = cause.partition("\n")[0].rstrip(".")
        message = f"The store cannot be used: {cause}."
        with self.changing:
            if not self.fault:
                log.error("%s It is tried again every second.", message)
            self.fault = message
        return ApiError(message, status=503, code=UNAVAILABLE)

    def recover(self) -> None:
        with self.changing:
            if self.fault:
                log.warning("The store works again.")
                self.recovered_at = time.monotonic()
            self.fault = None
