"""When to try again after a break, and when to give up."""

import time

from .._errors import Timeout, Unavailable

# For calls without a timeout. It also keeps a resend well within the time for which the node remembers a producer.
_PATIENCE = 120.0
_FIRST_PAUSE = 0.01
_LONGEST_PAUSE = 0.5


class Outage:
    def __init__(self, resend: bool, patience: float | None) -> None:
        self._resend = resend
        self._patience = _PATIENCE if patience is None else patience
        self._since: float | None = None

    def end(self) -> None:
        self._since = None

    def pause_after(self, error: Unavailable) -> float:
        """The seconds until the next try. Raises if there is to be none."""
        if not self._resend:
            raise error
        now = time.monotonic()
        if self._since is None:
            self._since = now
        if now - self._since >= self._patience:
            raise Timeout(f"gave up after {self._patience} seconds: {error}") from None
        return min(max(now - self._since, _FIRST_PAUSE), _LONGEST_PAUSE)
