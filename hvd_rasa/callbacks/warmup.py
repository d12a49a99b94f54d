"""Scales the learning rate with the cluster, gradually."""

from __future__ import annotations

import math
from typing import Protocol, Sequence

from hvd_rasa.callbacks.base import Callback, Logs, pipeline_of
from hvd_rasa.cluster.ranks import world
from hvd_rasa.data_parallel.synchroniser import synchronisers_of
from hvd_rasa.data_parallel.update import RateRamp
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.keras_compat import keras, rate_variable
from hvd_rasa.util.arguments import non_negative, whole_number


class Updater(Protocol):
    """What makes the updates: a distributed optimizer's synchroniser, or a pipeline's updater."""

    optimizer: keras.optimizers.Optimizer
    ramp: RateRamp
    batches_per_update: int
    replicas: int


class LearningRateWarmup(Callback):
    """Raises the rate in a line, update by update, from the optimizer's own to `scale` times that.

    `scale` defaults to the number of replicas. `warmup_updates` overrides `warmup_epochs`.
    """

    def __init__(
        self,
        warmup_epochs: float = 1,
        scale: float | None = None,
        warmup_updates: int | None = None,
    ) -> None:
        super().__init__()
        self.warmup_epochs = non_negative("warmup_epochs", warmup_epochs)
        self.scale = None if scale is None else non_negative("scale", scale)
        self.warmup_updates = warmup_updates
        if warmup_updates is not None:
            whole_number("warmup_updates", warmup_updates, 0)

    def on_train_begin(self, logs: Logs = None) -> None:
        self._started = False
        if not self._updaters():
            raise HvdRasaError("LearningRateWarmup needs a model with a DistributedOptimizer.")

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        if not self._started:  # Not before: a checkpoint may still be restored.
            self._started = True
            for updater in self._updaters():
                self._start(updater)

    def on_train_end(self, logs: Logs = None) -> None:
        for updater in self._updaters():
            updater.ramp.stop()

    def _updaters(self) -> Sequence[Updater]:
        pipeline = pipeline_of(self.model)
        return [pipeline.updater] if pipeline else synchronisers_of(self.model)

    def _start(self, updater: Updater) -> None:
        variable = rate_variable(updater.optimizer)
        if variable is None:
            raise HvdRasaError(
                "LearningRateWarmup needs a constant learning_rate. Put the warm-up in the "
                "schedule, as hvd_rasa.PolynomialDecayWithWarmup does."
            )
        mine = (float(variable.numpy()), int(updater.optimizer.iterations.numpy()))
        rate, done = world().broadcast("starting the warm-up", mine)
        updates = self._updates(updater.batches_per_update)
        scale = updater.replicas if self.scale is None else self.scale
        if done <= updates:
            # A resumed optimizer holds the rate of its last update, part of the way up.
            first = rate / (1 + (scale - 1) * (done - 1) / updates) if done else rate
            updater.ramp.start(updates, first, first * scale)

    def _updates(self, batches_per_update: int) -> int:
        if self.warmup_updates is not None or not self.warmup_epochs:
            return self.warmup_updates or 0
        steps = world().allgather("counting batches", self.params.get("steps"))
        if None in steps:
            raise HvdRasaError(
                "The length of an epoch is unknown: give LearningRateWarmup `warmup_updates`."
            )
        return math.ceil(self.warmup_epochs * max(steps) / batches_per_update)
