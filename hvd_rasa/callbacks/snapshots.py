"""Lets `model.fit` go on in mid-epoch after the job was stopped."""

from __future__ import annotations

import contextlib
import os
import random
from typing import Any, Iterator, Sequence

from hvd_rasa import keras_compat
from hvd_rasa.arguments import non_negative
from hvd_rasa.callbacks.base import Callback
from hvd_rasa.cluster.job import current_job
from hvd_rasa.cluster.ranks import world
from hvd_rasa.console import say
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.optimizers.synchroniser import synchronisers_of
from hvd_rasa.replicas.batch_norm import moving_statistics
from hvd_rasa.snapshots import keras_state
from hvd_rasa.snapshots.pace import Pace
from hvd_rasa.snapshots.store import Snapshot, Store, digest


class Snapshots(Callback):
    """Rank 0 keeps the state of a `fit` in `folder`, and the same `fit` resumes from it."""

    def __init__(self, folder: str | os.PathLike[str], every_seconds: float | None = None) -> None:
        super().__init__()
        self.folder = os.fspath(folder)
        self.every_seconds = every_seconds and non_negative("every_seconds", every_seconds)
        self._step: Any = None

    @contextlib.contextmanager
    def around_fit(
        self, model: Any, step: Any, data: Any, others: Sequence[Any]
    ) -> Iterator[int | None]:
        """For the distributed `fit`. Gives the epoch to resume, if there is one."""
        self._step, self._others = step, others
        self._prepare(model)
        identity = {
            "model or optimizer": self._description(model),
            "data or number of epochs": digest(data),
        }
        ranks, stopper = world(), current_job().stopper
        self._store: Any = Store(self.folder, "fit", identity) if ranks.rank == 0 else None
        mine = self._store and (self._store.latest(), random.getrandbits(30))
        self._resumed, self._seed = ranks.broadcast("looking for a snapshot", mine)
        if self._resumed:
            self._seed = self._resumed.facts["seed"]
        succeeded = False
        try:
            with stopper.catching_signals(), stopper.with_unsaved_work(), step.keyed(self._seed):
                yield self._resumed and self._resumed.epoch
            succeeded = True
        finally:
            self._step = None
            if self._store:
                self._store.close(succeeded)

    def on_train_begin(self, logs: Any = None) -> None:
        if self._step is None:
            raise HvdRasaError("Snapshots needs a Keras model with a DistributedOptimizer.")
        steps = world().allgather("counting batches", self.params.get("steps"))
        # Only up to there are all ranks known to have a batch.
        self._common = 0 if None in steps else min(steps)
        self._pace = Pace(self.every_seconds)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch, self._skipped = epoch, 0
        resumed, self._resumed = self._resumed, None
        if resumed:
            self._resume(resumed)
        else:
            self._consider(0)
        self._step.start_epoch(epoch, self._skipped)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        done = batch + 1
        between_updates = not any(done % each.passes for each in synchronisers_of(self.model))
        if between_updates and self._skipped < done < self._common:
            self._consider(done)

    def _prepare(self, model: Any) -> None:
        weights = keras_compat.weights_of(model)
        if not weights:
            raise HvdRasaError("Snapshots needs a built model. Give it an Input, or call it once.")
        synchronisers = synchronisers_of(model)
        if len(synchronisers) == 1:
            keras_compat.build_optimizer(synchronisers[0].optimizer, model.trainable_weights)
        if not all(keras_compat.is_built(each.optimizer) for each in synchronisers):
            raise HvdRasaError("With several optimizers, Snapshots needs each to be built first.")
        self._own = moving_statistics(model, synchronised_too=False)
        self._alike = weights + [v for each in synchronisers for v in each.state()]

    def _description(self, model: Any) -> str:
        optimizers = [
            (x.optimizer.get_config(), int(x.optimizer.iterations)) for x in synchronisers_of(model)
        ]
        layers = [keras_compat.settings_of(layer) for layer in keras_compat.layers_of(model)]
        return digest([optimizers, layers, [list(variable.shape) for variable in self._alike]])

    def _consider(self, batches: int) -> None:
        if wish := max(world().allgather("timing snapshots", self._pace.wish())):
            with self._pace.saving(wish):
                arrays = keras_state.capture(self._alike, self._own)
                if self._store:
                    arrays.update(keras_state.capture_callbacks(self._others))
                    step = batches // synchronisers_of(self.model)[0].passes
                    self._store.save(Snapshot(self._epoch, step, {"seed": self._seed}, arrays))

    def _resume(self, snapshot: Snapshot) -> None:
        keras_state.restore(snapshot.arrays, self._alike, self._own)
        keras_state.restore_callbacks(snapshot, self._others)
        self._skipped = snapshot.step * synchronisers_of(self.model)[0].passes
        if world().rank == 0:
            say(f"Resuming from {snapshot.position}")
        if self._skipped:
            self._pass_over(self._skipped)

    def _pass_over(self, batches: int) -> None:
        """Keras's loop goes through the batches that are done, and each is only read."""
        model: Any = self.model
        train, at_once = model.train_function, keras_compat.steps_per_execution(model)

        def read(iterator: Any) -> dict[str, Any]:
            nonlocal batches
            count = min(batches, at_once)
            batches -= count
            for _ in range(count):
                next(iterator, None)
            if not batches:
                model.train_function = train
            return {}

        model.train_function = read
