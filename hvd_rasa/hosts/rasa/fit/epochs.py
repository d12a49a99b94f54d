"""Epochs, validation and Keras's callbacks, around the steps of a `Trainer`."""

from __future__ import annotations

import contextlib
import time
from dataclasses import replace
from typing import Any, Sequence

import numpy as np
import tensorflow as tf

from hvd_rasa.cluster.group import Group
from hvd_rasa.cluster.job import current_job
from hvd_rasa.hosts.rasa.fit import resume
from hvd_rasa.hosts.rasa.fit.task import Task
from hvd_rasa.hosts.rasa.fit.trainer import Trainer
from hvd_rasa.hosts.rasa.progress import TrainingProgress
from hvd_rasa.report import stopwatch


def device_of(task: Task) -> Any:
    return tf.device("/cpu:0") if task.on_cpu else contextlib.nullcontext()


def train(task: Task, model: Any, callbacks: Sequence[Any], group: Group, root: int) -> None:
    """A collective. Rank `root` has the callbacks, shows progress, and gets the trained model."""
    with device_of(task):
        if task.resume:
            if group.rank == root:
                resume.restore(task, model, callbacks)
            if task.resume.epoch >= task.epochs:
                return
            adam = task.adam and replace(task.adam, iterations=task.resume.facts["updates"])
            task = replace(task, adam=adam)
        epochs = _Epochs(task, model, callbacks, group, root)
        with current_job().stopper.with_unsaved_work():
            epochs.run()


def rate_scales(scale: float, epoch: int, steps: int, warmup_epochs: int) -> np.ndarray:
    """For each step of an epoch: from 1 up to `scale` in a straight line, and then level."""
    done = epoch + np.arange(1, steps + 1) / steps
    return 1 + (scale - 1) * (np.minimum(done / warmup_epochs, 1) if warmup_epochs else done**0)


class _Epochs:
    def __init__(
        self, task: Task, model: Any, callbacks: Sequence[Any], group: Group, root: int
    ) -> None:
        self._task, self._model, self._group, self._root = task, model, group, root
        self._trainer = Trainer(task, model, group, root)
        self._metrics = self._trainer.metrics
        self._progress = TrainingProgress(task.name, task.epochs, shown=group.rank == root)
        self._callbacks = tf.keras.callbacks.CallbackList(
            list(callbacks), add_history=True, model=model, verbose=0, epochs=task.epochs
        )
        self._validations = 0

    def run(self) -> None:
        task, logs, written = self._task, {}, False
        first, done = task.resume[:2] if task.resume else (0, 0)
        if task.resume:
            counters = task.resume.facts["counters"]
            self._validations, self._trainer.steps, self._trainer.validations = counters
        self._model.stop_training = False
        self._callbacks.on_train_begin()
        for epoch in range(first, task.epochs):
            self._callbacks.on_epoch_begin(epoch)
            logs = self._train_epoch(epoch, done if epoch == first else 0)
            if written := epoch in task.shown_epochs:
                self._trainer.update.write_back()
            if epoch in task.validation_epochs:
                logs.update(self._validate())
            self._callbacks.on_epoch_end(epoch, logs)
            self._progress.end_epoch(epoch, logs)
            if self._stops():
                break
        if not written:
            self._trainer.update.write_back()
        self._callbacks.on_train_end(logs)
        if task.saves:
            with stopwatch.saving_snapshot():
                self._save(task.epochs, 0)

    def _save(self, epoch: int, step: int) -> None:
        sums = self._metrics.sums()
        if self._group.rank == self._root:
            counters = self._validations, self._trainer.steps, self._trainer.validations
            updates = int(self._model.optimizer.iterations)
            facts = {"counters": counters, "updates": updates, "metrics": sums}
            resume.save(self._task, self._model, self._callbacks, epoch, step, **facts)

    def _train_epoch(self, epoch: int, done: int) -> dict[str, float]:
        task, start = self._task, time.perf_counter()
        self._metrics.reset()
        if done and task.resume:
            self._metrics.resume(task.resume.facts["metrics"], done)
        with stopwatch.phase("input"):
            batches = task.training.schedule.batches(epoch)
        warmup = current_job().settings.warmup_epochs
        self._callbacks.on_train_batch_begin(done)
        scales = rate_scales(task.rate_scale, epoch, len(batches), warmup)
        for index, wish in self._trainer.train(batches, scales, done):
            stopwatch.account.steps += 1
            stopwatch.account.examples += len(batches[index])
            self._progress.end_step(epoch + (index + 1) / len(batches), len(batches[index]))
            if task.logs_each_step and not self._after_step(index, len(batches)):
                break
            if wish:
                with self._trainer.pace.saving(wish), stopwatch.saving_snapshot():
                    self._trainer.update.write_back()
                    self._save(epoch, index + 1)
        logs = self._metrics.logs()
        stopwatch.account.epoch_seconds.append(time.perf_counter() - start)
        return logs

    def _after_step(self, index: int, steps: int) -> bool:
        logs = self._metrics.logs()
        if self._group.rank == self._root:
            self._model._train_counter.assign_add(1)
            for callback in self._callbacks:
                callback.on_train_batch_end(index, logs)
        if self._stops():
            return False
        if index + 1 < steps:
            self._callbacks.on_train_batch_begin(index + 1)
        return True

    def _validate(self) -> dict[str, float]:
        data = self._task.validation
        assert data is not None
        self._metrics.reset()
        self._callbacks.on_test_begin()
        # As in stock, the validation batch grows with each validation, not with each epoch.
        self._trainer.validate(data, data.schedule.batches(self._validations))
        self._validations += 1
        logs = self._metrics.logs()
        self._callbacks.on_test_end(logs)
        return {f"val_{name}": value for name, value in logs.items()}

    def _stops(self) -> bool:
        with stopwatch.phase("waiting"):
            return self._group.broadcast(self._model.stop_training, self._root)
