"""Progress in whole lines, which a launcher does not garble."""

from __future__ import annotations

import numbers
import time
from typing import Any

from hvd_rasa.arguments import non_negative
from hvd_rasa.callbacks.base import Callback
from hvd_rasa.cluster.ranks import world
from hvd_rasa.console import say


class Progress(Callback):
    """Rank 0 reports each epoch, and every `every_seconds` within one, with the throughput."""

    def __init__(self, every_seconds: float = 10) -> None:
        super().__init__()
        self.every_seconds = non_negative("every_seconds", every_seconds)
        # A variable that counts this rank's examples. A distributed `fit` provides it.
        self.examples: Any = None

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._title = f"epoch {epoch + 1}/{self.params['epochs']}"
        self._start = self._last_line = self._last_batch = time.perf_counter()
        self._batches = 0
        self._examples_before = self._examples()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._last_batch = time.perf_counter()
        steps = self.params.get("steps")
        self._batches = min(batch + 1, steps or batch + 1)
        if world().rank == 0 and self._last_batch - self._last_line >= self.every_seconds:
            self._last_line = self._last_batch
            # No collective here: ranks may have different numbers of batches.
            speed = self._done() * world().size / (self._last_batch - self._start)
            position = f"batch {self._batches}/{steps or '?'}"
            say(f"{self._title}, {position}: about {speed:,.0f} {self._unit()}/s")

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        mine = (self._done(), self._last_batch - self._start)
        counts, times = zip(*world().allgather("reporting progress", mine))
        if world().rank == 0:
            count, seconds = sum(counts), max(*times, 1e-9)
            parts = [
                f"{count:,} {self._unit()} in {seconds:.1f} s",
                f"{count / seconds:,.0f} {self._unit()}/s",
                *(f"{k} {v:.4g}" for k, v in (logs or {}).items() if isinstance(v, numbers.Real)),
            ]
            say(f"{self._title}: {', '.join(parts)}")

    def _examples(self) -> int:
        return 0 if self.examples is None else int(self.examples)

    def _done(self) -> int:
        return self._batches if self.examples is None else self._examples() - self._examples_before

    def _unit(self) -> str:
        return "batches" if self.examples is None else "examples"
