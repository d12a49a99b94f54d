"""Trains one Rasa model in the shared epoch loop, whose steps an engine makes."""

from __future__ import annotations

import contextlib
import functools
from dataclasses import replace
from typing import ContextManager, Iterator, Protocol

import numpy as np
import tensorflow as tf
from rasa.utils.tensorflow.models import RasaModel

from hvd_rasa.cluster.collectives.group import Group, Lockstep
from hvd_rasa.cluster.control.failure import exit_is_failure
from hvd_rasa.cluster.job import current_job
from hvd_rasa.cluster.report import stopwatch
from hvd_rasa.compat.fitting import count_step
from hvd_rasa.data_parallel.agreement.comparison import DriftGuard
from hvd_rasa.frameworks.rasa.data.dataset import Dataset
from hvd_rasa.frameworks.rasa.engines.device import DeviceEngine
from hvd_rasa.frameworks.rasa.engines.figures import DECODE_EVERY, FigureSums, add_to, logs_of
from hvd_rasa.frameworks.rasa.fit import resume, snapshot_service
from hvd_rasa.frameworks.rasa.fit.probe import untrained_variables
from hvd_rasa.frameworks.rasa.fit.task import Callbacks, Task
from hvd_rasa.frameworks.rasa.logs import training_progress
from hvd_rasa.frameworks.rasa.models.inputs import Step
from hvd_rasa.loop.epochs import EpochLoop, Hooks, Logs
from hvd_rasa.snapshots.checkpointer import Checkpointer, announce_resume
from hvd_rasa.snapshots.store import Snapshot


class Engine(Protocol):
    """All ranks call each method together."""

    def step(self, data: Dataset, step: Step, decodes: bool, rate_scale: float) -> None: ...

    def take_sums(self) -> FigureSums: ...

    def write_back(self) -> None:
        """Leaves the weights and Adam's state in the Keras model."""

    def end_training(self) -> None: ...


def device_of(task: Task) -> ContextManager[object]:
    return contextlib.nullcontext() if task.options.on_gpu else tf.device("/cpu:0")


def engine_for(task: Task, model: RasaModel | None, group: Group, root: int) -> Engine:
    """A collective. Rank `root` has the `model`, and the others make one if they need it."""
    if task.options.engine != "native":
        return DeviceEngine(task, model or task.recipe.make(), group, root)
    # This waits for the kernels to be compiled, which began when the job did.
    from hvd_rasa.frameworks.rasa.engines.native import NativeEngine

    return NativeEngine(task, model, group, root)


def train(
    task: Task, model: RasaModel | None, callbacks: Callbacks, group: Group, root: int
) -> None:
    """A collective. Only rank `root` has the model and the callbacks, and it shows progress."""
    stopwatch.account.engine = task.options.engine
    with device_of(task), exit_is_failure(task.name):
        if task.resume:
            if model:
                resume.restore_model(task, model, callbacks)
            if task.resume.epoch >= task.epochs:
                if model:
                    announce_resume(task.resume, task.epochs, task.name)
                return
            if task.adam:
                task = replace(
                    task, adam=task.adam._replace(updates=task.resume.metadata["updates"])
                )
        ranks, engine = Lockstep(group), engine_for(task, model, group, root)
        trainer = _Trainer(task, model, callbacks, engine, ranks, root)
        # Only a user's callbacks change variables, and with those there is no `task.adam`.
        shared = engine.state if isinstance(engine, DeviceEngine) and not task.adam else dict
        hooks = Hooks(ranks, model, callbacks, shared, verbose=0, epochs=task.epochs)
        hooks.hear_batches &= task.logs_each_step  # TensorBoard has such hooks, but seldom acts.
        checkpointer = None
        if task.saves:
            save = model and functools.partial(snapshot_service.save, task.name)
            checkpointer = Checkpointer(
                ranks, trainer, save, task.resume, name=task.name, delay=0.2
            )
        progress = model and training_progress(task.name, task.share)
        with current_job().stopper.with_unsaved_work() if task.saves else contextlib.nullcontext():
            EpochLoop(ranks, trainer, hooks, range(task.epochs), progress, checkpointer).run()
            if checkpointer:  # Other models may train for long before the archive is written.
                checkpointer.consider(task.epochs, 0, now=True)


def rate_scales(scale: float, epoch: int, steps: int, warmup_epochs: int) -> np.ndarray:
    """The learning rate's factor at each step of an epoch: a linear warm-up from 1 to `scale`."""
    done = epoch + np.arange(1, steps + 1) / steps
    warmed = np.minimum(done / warmup_epochs, 1) if warmup_epochs else np.ones(steps)
    return 1 + (scale - 1) * warmed


class _Trainer:
    """What the epoch loop calls, and what its snapshots hold."""

    def __init__(
        self,
        task: Task,
        model: RasaModel | None,
        callbacks: Callbacks,
        engine: Engine,
        ranks: Lockstep,
        root: int,
    ) -> None:
        self._task, self._model, self._callbacks = task, model, callbacks
        self._engine, self._ranks, self._root = engine, ranks, root
        # No rank's update makes up for a change to a variable that is not trained.
        is_watched = (
            isinstance(engine, DeviceEngine) and task.options.is_own_model and ranks.size > 1
        )
        self._copied = list(untrained_variables(engine.model).values()) if is_watched else []  # type: ignore[attr-defined]
        self._drift = DriftGuard(ranks, f"{task.name} may change variables only in a callback.")
        self._is_written_back = False
        self._sums: FigureSums = {}
        # The random keys are made from these two counts.
        self._steps, self._validations = task.adam.updates if task.adam else 0, 0

    def begin_epoch(self, epoch: int) -> int:
        self._epoch, self._sums = epoch, {}
        with stopwatch.phase("input"):
            self._batches = self._task.training.sampler.batches(epoch)
        return len(self._batches)

    def steps(self, first: int) -> Iterator[None]:
        warmup, count = current_job().settings.warmup_epochs, len(self._batches)
        self._scales = rate_scales(self._task.rate_scale, self._epoch, count, warmup)
        for self._index in range(first, count):  # noqa: B020
            yield

    def update(self) -> int:
        task, index, self._is_written_back = self._task, self._index, False
        if self._copied:
            self._drift.before_update(self._copied)
        step = Step.of(self._batches[index], task.recipe.seed, self._steps, training=True)
        self._engine.step(task.training, step, index % DECODE_EVERY == 0, self._scales[index])
        self._steps += 1
        return len(step.examples)

    def batch_logs(self) -> Logs:
        if not self._task.logs_each_step:
            return {}
        if self._model:
            count_step(self._model)
        return self._logs()

    def end_epoch(self) -> Logs:
        if self._epoch in self._task.shown_epochs:
            self._write_back()
        return self._logs()

    def validates(self, epoch: int) -> bool:
        return epoch in self._task.validation_epochs

    def validate(self) -> Logs:
        data, self._sums = self._task.validation, {}
        assert data is not None
        # As in stock, the validation batch grows with each validation, not with each epoch.
        for batch in data.sampler.batches(list(self._task.validation_epochs).index(self._epoch)):
            step = Step.of(batch, self._task.recipe.seed, self._validations, training=False)
            self._engine.step(data, step, True, 1.0)
            self._validations += 1
        return self._logs()

    def end_training(self) -> None:
        if self._copied:
            self._drift.check(self._copied)
        self._write_back()
        self._engine.end_training()

    def capture(self, epoch: int, step: int) -> Snapshot:
        if epoch < self._task.epochs:  # At the end a callback may have put back better weights.
            self._add_up()
            self._write_back()
        metadata, arrays = (
            resume.snapshot_of(self._model, self._callbacks) if self._model else ({}, {})
        )
        metadata["sums"] = {name: numbers.tolist() for name, numbers in self._sums.items()}
        # Nothing reads the first counter, but it is part of format 1.
        validations = sum(each < epoch for each in self._task.validation_epochs)
        metadata["counters"] = validations, self._steps, self._validations
        return Snapshot(epoch, step, metadata, arrays)

    def restore(self, snapshot: Snapshot) -> None:
        if isinstance(self._engine, DeviceEngine) and not self._task.adam:
            if self._model:  # A user's callbacks have run again since `restore_model`.
                resume.assign_state(self._model, snapshot.arrays)
            self._engine.broadcast_state()
        _, self._steps, self._validations = snapshot.metadata["counters"]
        self._sums = resume.sums_in(snapshot, self._model) if self._model else {}

    def _add_up(self) -> None:
        for sums in self._ranks.allgather("adding up figures", self._engine.take_sums()):
            add_to(self._sums, sums)

    def _logs(self) -> Logs:
        self._add_up()
        logs = self._model and logs_of(self._model, self._sums)
        return self._ranks.broadcast("sharing figures", logs, self._root)

    def _write_back(self) -> None:
        if not self._is_written_back:
            self._engine.write_back()
            self._is_written_back = True
