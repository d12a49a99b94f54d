"""When to take a snapshot: on a timer, and when the job is told to stop."""

from __future__ import annotations

import contextlib
import time
from typing import Iterator

from hvd_rasa.cluster.job import current_job

_SECONDS = 30
_MOST_OF_THE_TIME = 0.02
_TO_GO_ON, _TO_STOP = 1, 2


class Pace:
    def __init__(self, seconds: float | None = None) -> None:
        """`seconds` overrides the setting. With neither, slow snapshots are taken less often."""
        self._chosen = seconds or current_job().settings.snapshot_seconds
        self._next = time.monotonic() + (self._chosen or _SECONDS)

    def wish(self) -> int:
        """Ranks follow the largest of their wishes. 0 means no snapshot."""
        if current_job().stopper.signal:
            return _TO_STOP
        return _TO_GO_ON if time.monotonic() >= self._next else 0

    @contextlib.contextmanager
    def saving(self, wish: int) -> Iterator[None]:
        start = time.monotonic()
        yield
        if wish == _TO_STOP:
            current_job().stopper.saved()
        end = time.monotonic()
        self._next = end + (self._chosen or max(_SECONDS, (end - start) / _MOST_OF_THE_TIME))
