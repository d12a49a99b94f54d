"""Epochs, validation, callbacks, progress and snapshots, around the updates of a `Trainer`."""

from __future__ import annotations

import contextlib
import time
from dataclasses import dataclass
from typing import Callable, Dict, Iterator, Protocol, Sequence

from hvd_rasa.cluster.collectives.group import Lockstep
from hvd_rasa.cluster.job import current_job
from hvd_rasa.cluster.report import stopwatch
from hvd_rasa.compat import keras
from hvd_rasa.compat.fitting import restored_epoch
from hvd_rasa.data_parallel.agreement.changes import (
    ChangeWatch,
    Variables,
    acts_on_batches,
    has_batch_hook,
)
from hvd_rasa.loop.progress import ProgressPrinter, Reading
from hvd_rasa.snapshots.checkpointer import Checkpointer

Logs = Dict[str, float]


class Trainer(Protocol):
    """What is particular to a framework. All ranks call every method together."""

    def begin_epoch(self, epoch: int) -> int | None:
        """Plans the epoch and resets its metrics. Returns its number of steps, if that is known."""

    def steps(self, first: int) -> Iterator[None]:
        """Yields before each of the epoch's steps, from `first` on."""

    def update(self) -> int:
        """Makes the step that was last yielded, and returns its examples on all ranks."""

    def batch_logs(self) -> Logs:
        """For the callbacks, after a step."""

    def end_epoch(self) -> Logs:
        """Leaves the model ready for the callbacks, and returns the epoch's figures."""

    def validates(self, epoch: int) -> bool: ...

    def validate(self) -> Logs: ...

    def end_training(self) -> None:
        """Leaves the trained weights in the model. Raises if they have diverged."""


@dataclass
class EpochLoop:
    ranks: Lockstep
    trainer: Trainer
    hooks: Hooks
    epochs: range
    progress: ProgressPrinter | None = None  # On the one rank that shows it.
    checkpointer: Checkpointer | None = None
    # Callbacks hear only of each group of so many steps, as with Keras's `steps_per_execution`.
    steps_per_hook: int = 1

    def run(self) -> None:
        """A collective."""
        hooks, checkpointer, logs = self.hooks, self.checkpointer, {}
        stopper = current_job().stopper
        with stopper.with_unsaved_work() if checkpointer else contextlib.nullcontext():
            hooks.call("on_train_begin")
            if checkpointer:
                checkpointer.begin_training(hooks.local.callbacks)
            for epoch in range(self._first_epoch(), self.epochs.stop):
                logs = self._run_epoch(epoch)
                if hooks.stops:
                    break
            if self.progress:
                self.progress.end()
            if checkpointer:  # The snapshot may be from the very end.
                checkpointer.resume(self.epochs.stop)
            self.trainer.end_training()
            hooks.call("on_train_end", logs)

    def _first_epoch(self) -> int:
        """Keras's `BackupAndRestore` may have found a later one than the snapshot's."""
        mine = max(self.epochs.start, restored_epoch(self.hooks.model))
        first = max(self.ranks.allgather("beginning to train", mine))
        if self.checkpointer and (snapshot := self.checkpointer.resumed):
            if snapshot.epoch >= first:
                return snapshot.epoch
            self.checkpointer.resumed = None
        return first

    def _run_epoch(self, epoch: int) -> Logs:
        hooks, trainer, first = self.hooks, self.trainer, 0
        hooks.call("on_epoch_begin", epoch)
        start, steps = time.perf_counter(), trainer.begin_epoch(epoch)
        if self.checkpointer and self.checkpointer.resumed:
            first = self.checkpointer.resumed.step
            self.checkpointer.resume(self.epochs.stop)
        reading = Reading(epoch, self.epochs.stop, first, steps, 0, 0.0, None)
        for step, _ in enumerate(trainer.steps(first), first):
            if (examples := self._run_step(step, steps)) is None:
                break
            stopwatch.account.steps += 1
            stopwatch.account.examples += examples
            reading = reading._replace(
                step=step + 1,
                examples=reading.examples + examples,
                seconds=time.perf_counter() - start,
            )
            if self.progress and reading.step != steps:
                self.progress.show(reading)
            if hooks.stops:
                break
            if self.checkpointer:
                self.checkpointer.consider(epoch, step + 1)
        stopwatch.account.epoch_seconds.append(time.perf_counter() - start)

        logs = trainer.end_epoch()
        if is_validated := trainer.validates(epoch):
            hooks.call("on_test_begin")
            scores = trainer.validate()
            hooks.call("on_test_end", scores)
            logs.update({f"val_{name}": value for name, value in scores.items()})
        stopwatch.account.log_epoch(epoch, logs)
        if self.progress:
            if is_validated:  # No later line would hold these scores.
                self.progress.hurry()
            self.progress.show(reading._replace(logs=logs))
        hooks.call("on_epoch_end", epoch, logs)
        return logs

    def _run_step(self, step: int, steps: int | None) -> int | None:
        """Returns its examples, or None if a callback has stopped training before it."""
        hooks, group = self.hooks, self.steps_per_hook
        if hooks.hear_batches and step % group == 0:
            hooks.call_for_batch("begin", step)
        if hooks.stops:
            return None
        examples = self.trainer.update()
        if hooks.hear_batches and ((step + 1) % group == 0 or step + 1 == steps):
            hooks.call_for_batch("end", step, self.trainer.batch_logs())
        return examples


class Hooks:
    def __init__(
        self,
        ranks: Lockstep,
        model: keras.Model | None = None,
        callbacks: Sequence[keras.callbacks.Callback] = (),
        shared: Callable[[], Variables] = dict,
        **params: object,
    ) -> None:
        """A collective. `shared` finds the variables of which other ranks hold a copy."""
        self.model, self.callbacks, self.stops = model, list(callbacks), False
        if model is not None:
            model.stop_training = False
        self.local = keras.callbacks.CallbackList(
            list(callbacks), add_history=model is not None, model=model, **params
        )
        self._watch = ChangeWatch(ranks, shared, watches=bool(callbacks))
        self._watches = {when: acts_on_batches(callbacks, when) for when in ("begin", "end")}
        everyones = ranks.allgather("comparing callbacks", has_batch_hook(callbacks))
        # If no rank has a callback that hears of batches, a step needs no logs and no agreement.
        self.hear_batches = any(everyones)

    def call(self, hook: str, *arguments: object) -> None:
        """A collective."""
        self._watch.remember()
        getattr(self.local, hook)(*arguments)
        self._share()

    def call_for_batch(self, when: str, *arguments: object) -> None:
        """A collective, at the "begin" or the "end" of a batch."""
        if self._watches[when]:
            self._watch.remember(each_batch=True)
        for callback in self.callbacks:  # Keras 2's list would leave TensorBoard out.
            getattr(callback, f"on_train_batch_{when}")(*arguments)
        self._share()

    def _share(self) -> None:
        self._watch.compare()
        with stopwatch.phase("waiting"):
            self.stops = self._watch.share(bool(getattr(self.model, "stop_training", False)))
        if self.model is not None:
            self.model.stop_training = self.stops
