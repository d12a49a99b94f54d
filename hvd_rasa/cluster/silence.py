"""Says what a training command is doing whenever it has said nothing for a while."""

from __future__ import annotations

import contextlib
import threading
from typing import Iterator

from hvd_rasa.cluster.report import stopwatch
from hvd_rasa.util import notices
from hvd_rasa.util.console import duration, show_status, silence

_SECONDS = 9  # A model's own lines of progress come sooner.
_SECONDS_ON_A_TERMINAL = 1
_POLL_SECONDS = 0.25


@contextlib.contextmanager
def breaking_silence() -> Iterator[None]:
    """For rank 0."""
    ended = threading.Event()
    longest = _SECONDS_ON_A_TERMINAL if notices.has_terminal() else _SECONDS

    def watch() -> None:
        while not ended.wait(_POLL_SECONDS):
            if silence.seconds() >= longest:
                elapsed = duration(stopwatch.elapsed())
                show_status(f"{stopwatch.describe()} ({elapsed} since the job began)")

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()
