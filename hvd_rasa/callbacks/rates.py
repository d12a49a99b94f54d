"""The learning rate: a warm-up for the cluster, and Horovod's callbacks with Horovod's meanings."""

from __future__ import annotations

import functools
import math
from typing import Callable, Protocol, Sequence

import tensorflow as tf

from hvd_rasa.cluster.ranks import rank, size, world
from hvd_rasa.compat import keras
from hvd_rasa.compat.fitting import Callback, Logs, pipeline_of, steps_per_execution
from hvd_rasa.compat.optimizers import rate_variable, velocities
from hvd_rasa.data_parallel.agreement.rendezvous import rendezvous
from hvd_rasa.data_parallel.update.chain import RateRamp
from hvd_rasa.data_parallel.update.synchroniser import synchronisers_of
from hvd_rasa.errors import HvdRasaError, non_negative, whole_number
from hvd_rasa.util.console import logger

_SETTING = "setting the learning rate"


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


class LearningRateScheduleCallback(Callback):
    """From `start_epoch` until `end_epoch`, the rate is `initial_lr * multiplier(epoch)`.

    A `multiplier` that is a number applies once more in each epoch. Without `staircase`, the rate
    is set before each batch, and `epoch` has a fraction.
    """

    def __init__(
        self,
        initial_lr: float,
        multiplier: float | Callable[[float], float],
        start_epoch: float = 0,
        end_epoch: float | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__()
        self.initial_lr = non_negative("initial_lr", initial_lr)
        self.start_epoch = non_negative("start_epoch", start_epoch)
        self.end_epoch = math.inf if end_epoch is None else non_negative("end_epoch", end_epoch)
        if callable(multiplier):
            self.multiplier = multiplier
        else:
            decay = non_negative("multiplier", multiplier)
            self.multiplier = lambda epoch: decay ** (epoch - start_epoch)
        self.staircase, self.momentum_correction = staircase, momentum_correction
        self.steps_per_epoch = steps_per_epoch and whole_number(
            "steps_per_epoch", steps_per_epoch, 1
        )

    def on_train_begin(self, logs: Logs = None) -> None:
        rate = rate_variable(self.model.optimizer)
        if rate is None:
            raise HvdRasaError(f"{type(self).__name__} needs a constant learning_rate.")
        self._rate = rate
        steps = world().allgather("counting batches", self.params.get("steps"))
        self._steps = self.steps_per_epoch or max(count or 0 for count in steps)
        if not (self.staircase or self._steps):
            raise HvdRasaError(
                f"The length of an epoch is unknown: give {type(self).__name__} `steps_per_epoch`."
            )

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._epoch, self._is_active = epoch, self.start_epoch <= epoch < self.end_epoch
        if self._is_active and not self.staircase:
            # A rank that has run out of batches still makes every update.
            rendezvous().add(_SETTING, self._agree)

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        if not self._is_active:
            return
        if not self.staircase:
            change = self._change_at(self._epoch + batch / self._steps)
            rendezvous().run(_SETTING, functools.partial(self._agree, change))
        elif batch == 0:
            self._agree(self._change_at(self._epoch))

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if self._is_active and not self.staircase:
            rendezvous().remove(_SETTING)
        if logs is not None:
            logs["lr"] = float(self._rate.numpy())

    def _change_at(self, epoch: float) -> tuple[float, bool]:
        return self.initial_lr * float(self.multiplier(epoch)), self.momentum_correction

    def _agree(self, change: tuple[float, bool] | None = None) -> None:
        """A collective. All ranks make the change of the lowest one that has a batch."""
        new, corrects = next(filter(None, world().allgather(_SETTING, change)))
        old = float(self._rate.numpy())
        self._rate.assign(new)
        if corrects and old and old != float(self._rate.numpy()):
            # Keras's velocity is in units of the rate at which it was gathered.
            for velocity in velocities(self.model.optimizer):
                velocity.assign(velocity * tf.constant(new / old, velocity.dtype), read_value=False)


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Raises the rate in a line from `initial_lr / size()` to `initial_lr`, batch by batch."""

    def __init__(
        self,
        initial_lr: float,
        warmup_epochs: float = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
    ) -> None:
        end = non_negative("warmup_epochs", warmup_epochs)
        super().__init__(
            initial_lr, self._fraction, 0, end, False, momentum_correction, steps_per_epoch
        )
        self.verbose = verbose

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        super().on_epoch_end(epoch, logs)
        if self.verbose and rank() == 0 and epoch + 1 == math.ceil(self.end_epoch):
            logger.info(f"the warm-up has reached a learning rate of {self._rate.numpy():g}")

    def _fraction(self, epoch: float) -> float:
        """The line's value at the end of the step, so that the last step has the full rate."""
        done = epoch + steps_per_execution(self.model) / self._steps
        return (1 + (size() - 1) * min(done / self.end_epoch, 1)) / size()
