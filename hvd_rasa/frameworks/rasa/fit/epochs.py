"""Trains one Rasa model in the shared epoch loop, whose steps an engine's runner makes."""

from __future__ import annotations

import contextlib
import functools
from dataclasses import replace
from typing import ContextManager, Iterator

import numpy as np
import tensorflow as tf
from rasa.utils.tensorflow.models import RasaModel

from hvd_rasa.cluster.failure import exit_is_failure
from hvd_rasa.cluster.group import Group
from hvd_rasa.cluster.job import current_job
from hvd_rasa.cluster.lockstep import Lockstep
from hvd_rasa.cluster.report import stopwatch
from hvd_rasa.data_parallel.agreement.drift import DriftGuard
from hvd_rasa.data_parallel.user_code import is_users
from hvd_rasa.frameworks.rasa import snapshot_service
from hvd_rasa.frameworks.rasa.fit.device_runner import DeviceRunner
from hvd_rasa.frameworks.rasa.fit.resume import RasaState, Runner, restore_model
from hvd_rasa.frameworks.rasa.fit.step_runner import StepRunner
from hvd_rasa.frameworks.rasa.fit.task import Callbacks, Task
from hvd_rasa.frameworks.rasa.logs import training_progress
from hvd_rasa.frameworks.rasa.step.gradients import untrained_variables
from hvd_rasa.keras_compat import count_step
from hvd_rasa.loop.epochs import EpochLoop, Logs
from hvd_rasa.loop.hooks import Hooks
from hvd_rasa.snapshots.checkpointer import Checkpointer, announce_resume


def device_of(task: Task) -> ContextManager[object]:
    return contextlib.nullcontext() if task.options.on_gpu else tf.device("/cpu:0")


def train(task: Task, model: RasaModel, callbacks: Callbacks, group: Group, root: int) -> None:
    """A collective. Rank `root` has the callbacks, shows progress, and gets the trained model."""
    is_root, stopwatch.account.engine = group.rank == root, task.options.engine
    with device_of(task), exit_is_failure(task.name):
        if task.resume:
            if is_root:
                restore_model(task, model, callbacks)
            if task.resume.epoch >= task.epochs:
                if is_root:
                    announce_resume(task.resume, task.epochs, task.name)
                return
            if task.adam:
                adam = replace(task.adam, iterations=task.resume.metadata["updates"])
                task = replace(task, adam=adam)
        kind = StepRunner if task.options.engine == "native" else DeviceRunner
        ranks, runner = Lockstep(group), kind(task, model, group, root)
        # Only a user's callbacks change variables, and with those there is no `task.adam`.
        shared = dict if task.adam else runner.state
        hooks = Hooks(ranks, model, callbacks, shared, verbose=0, epochs=task.epochs)
        checkpointer = None
        if task.saves:
            state = RasaState(task, model, callbacks, runner, is_root)
            save = functools.partial(snapshot_service.save, task.name) if is_root else None
            checkpointer = Checkpointer(ranks, state, save, task.resume, name=task.name)
        progress = training_progress(task.name) if is_root else None
        trainer = _RasaTrainer(task, model, runner, ranks)
        with current_job().stopper.with_unsaved_work() if task.saves else contextlib.nullcontext():
            EpochLoop(ranks, trainer, hooks, range(task.epochs), progress, checkpointer).run()
            if checkpointer:  # Other models may train for long before the archive is written.
                checkpointer.consider(task.epochs, 0, now=True)


def rate_scales(scale: float, epoch: int, steps: int, warmup_epochs: int) -> np.ndarray:
    """The learning rate's factor at each step of an epoch: a linear warm-up from 1 to `scale`."""
    done = epoch + np.arange(1, steps + 1) / steps
    warmed = np.minimum(done / warmup_epochs, 1) if warmup_epochs else np.ones(steps)
    return 1 + (scale - 1) * warmed


class _RasaTrainer:
    def __init__(self, task: Task, model: RasaModel, runner: Runner, ranks: Lockstep) -> None:
        self._task, self._model, self._runner = task, model, runner
        # A trained weight has one owner and cannot drift, but all ranks copy the other variables.
        is_custom = is_users(type(model)) and ranks.size > 1
        self._copied = list(untrained_variables(model).values()) if is_custom else []
        self._drift = DriftGuard(ranks, f"{task.name} may change variables only in a callback.")
        self._is_written_back = False

    def begin_epoch(self, epoch: int) -> int:
        self._epoch = epoch
        self._runner.metrics.reset()
        with stopwatch.phase("input"):
            self._batches = self._task.training.sampler.batches(epoch)
        return len(self._batches)

    def steps(self, first: int) -> Iterator[None]:
        warmup, count = current_job().settings.warmup_epochs, len(self._batches)
        scales = rate_scales(self._task.rate_scale, self._epoch, count, warmup)
        self._updates = self._runner.train(self._batches, scales, first)
        return iter([None] * (count - first))

    def update(self) -> int:
        self._is_written_back = False
        if self._copied:
            self._drift.before_update(self._copied)
        index = next(self._updates)  # Runs one training step.
        return len(self._batches[index])

    def batch_logs(self) -> Logs:
        if not self._task.logs_each_step:
            return {}
        count_step(self._model)
        return self._runner.metrics.logs()

    def end_epoch(self) -> Logs:
        if self._epoch in self._task.shown_epochs:
            self._write_back()
        return self._runner.metrics.logs()

    def validates(self, epoch: int) -> bool:
        return epoch in self._task.validation_epochs

    def validate(self) -> Logs:
        data = self._task.validation
        assert data is not None
        self._runner.metrics.reset()
        # As in stock, the validation batch grows with each validation, not with each epoch.
        number = list(self._task.validation_epochs).index(self._epoch)
        self._runner.validate(data, data.sampler.batches(number))
        return self._runner.metrics.logs()

    def end_training(self) -> None:
        if self._copied:
            self._drift.check(self._copied)
        self._runner.end_training()
        self._write_back()

    def _write_back(self) -> None:
        if not self._is_written_back:
            self._runner.write_back()
            self._is_written_back = True
