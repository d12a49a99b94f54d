"""Lets `model.fit` go on in mid-epoch after the job was stopped."""

from __future__ import annotations

import collections
import contextlib
import functools
import math
import os
import random
from typing import Callable, Iterator, Protocol, Sequence

import numpy as np

from hvd_rasa.callbacks.metrics import Counted, MetricState
from hvd_rasa.cluster.job import current_job
from hvd_rasa.cluster.ranks import world
from hvd_rasa.compat import keras
from hvd_rasa.compat.fitting import Callback, Logs, steps_per_execution
from hvd_rasa.compat.layers import weights_of
from hvd_rasa.compat.optimizers import build_optimizer, is_built
from hvd_rasa.data_parallel.agreement.rendezvous import rendezvous
from hvd_rasa.data_parallel.batch_norm import moving_statistics
from hvd_rasa.data_parallel.input.contents import describe_contents
from hvd_rasa.data_parallel.update.synchroniser import synchronisers_of
from hvd_rasa.errors import HvdRasaError, non_negative
from hvd_rasa.snapshots.checkpointer import Checkpointer
from hvd_rasa.snapshots.keras_model import ReplicaState
from hvd_rasa.snapshots.store import Identity, Snapshot, Store, digest, report_leftovers
from hvd_rasa.util.patching import replaced

_TIMING = "considering a snapshot"
# How many fits of each identity this process has finished, as in a loop that trains an ensemble.
_finished: collections.Counter[str] = collections.Counter()


class KeyedStep(Protocol):
    def keyed(self, seed: int) -> contextlib.AbstractContextManager[None]: ...

    def start_epoch(self, epoch: int, batch: int) -> None: ...

    def restore_metrics(self, values: Sequence[np.ndarray]) -> None: ...


class Snapshots(Callback):
    """Rank 0 keeps the state of a `fit` in `folder`, and the same `fit` resumes from it."""

    def __init__(self, folder: str | os.PathLike[str], every_seconds: float | None = None) -> None:
        super().__init__()
        self.folder = os.fspath(folder)
        self.every_seconds = every_seconds and non_negative("every_seconds", every_seconds)
        self._step: KeyedStep | None = None

    @contextlib.contextmanager
    def around_fit(
        self,
        model: keras.Model,
        step: KeyedStep,
        identify: Callable[[], Identity],
        data: object,
        others: Sequence[keras.callbacks.Callback],
    ) -> Iterator[int | None]:
        """For the distributed `fit`. Gives the epoch to resume, if there is one."""
        ranks, stopper, state = world(), current_job().stopper, _FitState(model, step)
        with self.opened("fit", identify, data) as store:
            mine = (store.latest(), random.getrandbits(30)) if store else None
            resumed, state.seed = ranks.broadcast("looking for a snapshot", mine)
            if resumed:
                state.seed = resumed.metadata["seed"]
                state.carried = resumed.metadata.get("carried", 0)
            save = store.save if store else None
            self._checkpointer = Checkpointer(ranks, state, save, resumed, self.every_seconds)
            self._step, self._others, self._passing_over = step, others, contextlib.ExitStack()
            self._state = state
            keyed = step.keyed(state.seed)
            try:
                with stopper.catching_signals(), stopper.with_unsaved_work(), keyed:
                    try:
                        yield resumed.epoch if resumed else None
                    finally:
                        self._passing_over.close()
            finally:
                self._step = None
                rendezvous().remove(_TIMING)

    @contextlib.contextmanager
    def opened(
        self, name: str, identify: Callable[[], Identity], data: object
    ) -> Iterator[Store | None]:
        """A collective. Gives rank 0 the store of one fit, which lasts as long as the block."""
        job, store = current_job(), None
        contents = digest(describe_contents(data, self.folder))
        if world().rank == 0:
            names, details = identify()
            details = {**details, "data's contents": contents}
            key = digest([os.path.abspath(self.folder), names, details])
            identity = Identity(names, {**details, "place in the script": str(_finished[key])})
            store = Store(self.folder, name, identity)
        try:
            yield store
        finally:
            if store:
                store.close(succeeded=False)
        if store:
            # The script has yet to save the model, so the last snapshot stays until it has ended.
            _finished[key] += 1
            store.keep_last(1)
            job.after_success.insert(0, functools.partial(store.close, succeeded=True))
            if (report := _reporter(os.path.abspath(self.folder))) not in job.after_success:
                job.after_success.append(report)

    def on_train_begin(self, logs: Logs = None) -> None:
        if self._step is None:
            raise HvdRasaError("Snapshots needs a Keras model with a DistributedOptimizer.")
        self._checkpointer.begin_training(self._others)
        self._per_update = synchronisers_of(self.model)[0].batches_per_update
        resumed = self._checkpointer.resumed
        self._was_finished = bool(resumed and resumed.epoch >= self.params["epochs"])
        if self._was_finished:
            self._checkpointer.resume(self.params["epochs"])
        rendezvous().add(_TIMING, self._consider)

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        assert self._step
        self._epoch, self._done, self._skipped = epoch, 0, 0
        if resumed := self._checkpointer.resumed:
            self._checkpointer.resume(self.params["epochs"])
            self._skipped = resumed.step * self._per_update - self._state.carried
            if self._skipped:
                self._pass_over(self._skipped)
        else:
            self._state.carried = synchronisers_of(self.model)[0].pending
            self._consider()
        self._step.start_epoch(epoch, self._skipped)

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        self._done = batch + 1
        if self._done <= self._skipped:
            if self._done == self._skipped:
                self._passing_over.close()
        elif (self._done + self._state.carried) % self._per_update == 0:
            rendezvous().run(_TIMING)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._passing_over.close()  # This rank may have fewer batches than were done.

    def on_train_end(self, logs: Logs = None) -> None:
        self._checkpointer.consider(self.params["epochs"], 0, now=not self._was_finished)

    def _consider(self) -> None:
        # A resumed run would know nothing of a stop, nor of gradients that wait for an update.
        is_whole = not any(each.pending for each in synchronisers_of(self.model))
        # With no batch left on some rank, Keras would have no logs there for the resumed epoch.
        is_last = self._done >= (self.params.get("steps") or math.inf)
        veto = bool(self.model.stop_training) or is_last or not is_whole
        updates = (self._done + self._state.carried) // self._per_update
        self._checkpointer.consider(self._epoch, updates, veto=veto)

    def _pass_over(self, batches: int) -> None:
        """Keras's loop goes through the batches that are done, and each is only read."""
        model, at_once = self.model, steps_per_execution(self.model)

        def read(iterator: Iterator[object]) -> dict[str, object]:
            for _ in range(at_once):
                next(iterator, None)
            return {}

        self._passing_over.enter_context(replaced(model, "train_function", read))
        for callback in self._others:  # They have seen these batches.
            for hook in ("on_train_batch_begin", "on_train_batch_end"):
                self._passing_over.enter_context(replaced(callback, hook, lambda *_, **__: None))


@functools.lru_cache(maxsize=None)
def _reporter(folder: str) -> Callable[[], None]:
    return functools.partial(report_leftovers, folder)


class _FitState:
    def __init__(self, model: keras.Model, step: KeyedStep) -> None:
        weights, synchronisers = weights_of(model), synchronisers_of(model)
        if not weights:
            raise HvdRasaError("Snapshots needs a built model. Give it an Input, or call it once.")
        if len(synchronisers) == 1:
            build_optimizer(synchronisers[0].optimizer, model.trainable_weights)
        if not all(is_built(each.optimizer) for each in synchronisers):
            raise HvdRasaError("With several optimizers, Snapshots needs each to be built first.")
        alike = weights + [variable for each in synchronisers for variable in each.state()]
        own = moving_statistics(model, synchronised_too=False)
        self._model, self._replica = model, ReplicaState(model, alike, own)
        self._step, self.seed = step, 0
        self.carried = 0  # The micro-batches that the epoch before left to this one's first update.

    def capture(self, epoch: int, step: int) -> Snapshot:
        arrays = self._replica.capture()
        metadata = {"seed": self.seed, "carried": self.carried if step else 0}
        if step:  # A callback that watches the epoch's loss must see all of its batches.
            state = MetricState(self._model, self._model.train_step)
            by_rank = world().allgather("adding up metrics", state.values)
            metadata["whole batches"] = state.counted is Counted.WHOLE_BATCHES
            for place, each in enumerate(zip(*by_rank)):
                total = each[0] if metadata["whole batches"] else np.sum(each, 0)
                arrays[f"metrics/{place}"] = total
        return Snapshot(epoch, step, metadata, arrays)

    def restore(self, snapshot: Snapshot) -> None:
        self._replica.restore(snapshot.arrays)
        values = [x for name, x in snapshot.arrays.items() if name.startswith("metrics/")]
        if values and (world().rank == 0 or snapshot.metadata.get("whole batches")):
            self._step.restore_metrics(values)  # Sums of all ranks count once.
