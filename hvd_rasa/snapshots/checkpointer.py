"""Takes snapshots on a timer and when the job is told to stop, and resumes from one.

An adapter says only what its state is, and where its snapshots go.
"""

from __future__ import annotations

import time
from typing import Callable, Protocol, Sequence

from hvd_rasa.cluster.collectives.group import Lockstep
from hvd_rasa.cluster.job import current_job
from hvd_rasa.cluster.report import stopwatch
from hvd_rasa.compat import keras
from hvd_rasa.snapshots.callback_state import CallbackState
from hvd_rasa.snapshots.store import Snapshot
from hvd_rasa.util.console import logger

SECONDS = 30
_MOST_OF_THE_TIME = 0.02


class State(Protocol):
    """The weights, the optimizer, and whatever else an adapter needs to go on."""

    def capture(self, epoch: int, step: int) -> Snapshot:
        """A collective. Only the result on the rank that saves it needs to be whole."""

    def restore(self, snapshot: Snapshot) -> None: ...


class Checkpointer:
    def __init__(
        self,
        ranks: Lockstep,
        state: State,
        save: Callable[[Snapshot], None] | None,
        resumed: Snapshot | None = None,
        every_seconds: float | None = None,
        name: str = "",
        also_when: Callable[[], bool] = bool,
        delay: float = 0.0,
    ) -> None:
        """Only one rank has `save`, and it speaks. All have `resumed`, if there is one.

        With neither `every_seconds` nor the setting, slow snapshots are taken less often. Where
        steps are short, a `delay` of some seconds spares most of them the ranks' agreement.
        """
        self.resumed = resumed
        self._ranks, self._state, self._save, self._name = ranks, state, save, name
        self._also_when = also_when
        self._interval = every_seconds or current_job().settings.snapshot_seconds
        self._next = time.monotonic() + (self._interval or SECONDS)
        self._delay = min(delay, self._interval or SECONDS)
        self._last_asked, self._calls, self._calls_between = time.monotonic(), 0, 0
        self.callbacks = CallbackState([])

    def begin_training(self, callbacks: Sequence[keras.callbacks.Callback]) -> None:
        """Call it after their `on_train_begin`."""
        self.callbacks = CallbackState(callbacks)

    def resume(self, epochs: int) -> None:
        """Call it after `on_epoch_begin`, whose effects the snapshot holds already."""
        snapshot, self.resumed = self.resumed, None
        if snapshot:
            self._state.restore(snapshot)
            self.callbacks.restore(snapshot)
            if self._save:
                announce_resume(snapshot, epochs, self._name)

    def consider(self, epoch: int, step: int, now: bool = False, veto: bool = False) -> None:
        """A collective, which takes a snapshot if any rank wants one and none has a `veto`.

        After a signal it does not return. `step` is the largest that any rank gives.
        """
        self._calls += 1
        if self._calls < self._calls_between and not now:
            return
        stopper, asked = current_job().stopper, time.monotonic()
        is_due = now or self._also_when() or asked >= self._next
        mine = (is_due, bool(stopper.signal), veto, step, (asked - self._last_asked) / self._calls)
        with stopwatch.phase("waiting"):
            everyones = self._ranks.allgather("timing snapshots", mine)
        due, stopping, vetoed, step, pace = map(max, zip(*everyones))
        self._last_asked, self._calls, self._calls_between = asked, 0, int(self._delay / pace)
        if vetoed or not (due or stopping):
            return
        start = time.monotonic()
        with stopwatch.saving_snapshot():
            snapshot = self._state.capture(epoch, step)
            if self._save:
                snapshot.metadata["callbacks"], arrays = self.callbacks.capture()
                snapshot.arrays.update(arrays)
                self._save(snapshot)
                logger.debug(f"took a snapshot at {snapshot.position}")
        if stopping:
            stopper.saved()
        end = time.monotonic()
        self._next = end + (self._interval or max(SECONDS, (end - start) / _MOST_OF_THE_TIME))


def announce_resume(snapshot: Snapshot, epochs: int, name: str = "") -> None:
    position = "the end" if snapshot.epoch >= epochs else snapshot.position
    logger.info(f"Resuming from {position} of {name}" if name else f"Resuming from {position}")
