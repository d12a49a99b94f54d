"""Runs `Pipeline.fit` on the epoch loop, with Keras callbacks."""

from __future__ import annotations

import itertools
from collections import deque
from typing import Callable, Iterator, Sequence

from hvd_rasa.callbacks import Broadcast, ExactMetrics, Progress, Snapshots
from hvd_rasa.callbacks.writers import atomic, without_writers
from hvd_rasa.cluster.ranks import world
from hvd_rasa.compat.version import keras
from hvd_rasa.loop.epochs import EpochLoop, Logs
from hvd_rasa.loop.hooks import Hooks
from hvd_rasa.loop.progress import ProgressPrinter, keras_line
from hvd_rasa.pipeline.batches import FitPlan, KerasBatch
from hvd_rasa.pipeline.resume import Position, resuming
from hvd_rasa.pipeline.runner import Runner
from hvd_rasa.util.patching import attach


class StageModel(keras.Model):
    """What callbacks see: this rank's layers and optimizer. Saving it saves the whole model."""

    def __init__(self, runner: Runner, gather: Callable[[], keras.Model | None]) -> None:
        super().__init__(name="stage")
        self.own_layers = list(runner.partition.span.layers)
        self.optimizer = runner.optimizer
        self.built, self.stop_training = True, False
        attach(self, "pipeline_runner", runner)
        attach(self, "_gather", gather)

    def save(self, *arguments: object, **options: object) -> None:
        if model := self._gather():
            atomic(model.save)(*arguments, **options)

    def save_weights(self, *arguments: object, **options: object) -> None:
        if model := self._gather():
            atomic(model.save_weights)(*arguments, **options)


def fit(
    runner: Runner,
    gather: Callable[[], keras.Model | None],
    plan: FitPlan,
    given: Sequence[keras.callbacks.Callback],
    verbose: bool,
) -> keras.callbacks.History:
    # The loop and the pipeline already do what these callbacks would.
    callbacks = [x for x in given if not isinstance(x, (Broadcast, ExactMetrics, Snapshots))]
    callbacks = [x for x in callbacks if type(x) is not Progress]
    # All stages take part in a checkpoint. The other writers would overwrite each other's files.
    kept = without_writers(callbacks)
    callbacks = [
        x for x in callbacks if x in kept or isinstance(x, keras.callbacks.ModelCheckpoint)
    ]
    seconds = [x.every_seconds for x in given if type(x) is Progress]
    shows = world().rank == 0 and (verbose or seconds)
    snapshots = next((x for x in given if isinstance(x, Snapshots)), None)
    weights = lambda: StageModel(runner, gather).weights  # noqa: E731
    with resuming(snapshots, runner, plan, callbacks, weights) as (start, checkpointer):
        epochs, model = PipelineTrainer(runner, plan, start), StageModel(runner, gather)
        progress = ProgressPrinter(keras_line, *seconds[:1]) if shows else None
        params = {"epochs": plan.span.stop, "steps": epochs.length, "verbose": 0}
        hooks = Hooks(world(), model, callbacks, runner.shared_variables, **params)
        EpochLoop(world(), epochs, hooks, plan.span, progress, checkpointer).run()
    return model.history


class PipelineTrainer:
    """The epoch loop's `Trainer` for a pipeline."""

    def __init__(self, runner: Runner, plan: FitPlan, start: Position) -> None:
        """A collective, which builds the pipeline if need be."""
        self._runner, self._plan = runner, plan
        self._epoch = start.epoch
        batches = self._repeated() if plan.steps else plan.data.epoch(start.epoch)
        self._batches = runner.build(batches, start.sizes)
        if plan.steps:
            deque(itertools.islice(self._batches, start.earlier_steps), maxlen=0)
        self.length = world().broadcast("starting to fit", plan.steps or plan.data.steps)

    def begin_epoch(self, epoch: int) -> int | None:
        if epoch != self._epoch:
            self._epoch = epoch
            batches = self._batches if self._plan.steps else self._plan.data.epoch(epoch)
            self._this_epoch = self._runner.build(batches)
        else:
            self._this_epoch = self._batches
        self._runner.metrics.reset()
        return self.length

    def steps(self, first: int) -> Iterator[None]:
        batches = itertools.islice(self._this_epoch, first, self._plan.steps)
        for share in self._runner.shares(batches, self._plan.class_weights):
            self._share = share
            yield

    def update(self) -> int:
        self._runner.train(self._share)
        return self._share.rows

    def batch_logs(self) -> Logs:
        return self._runner.metrics.logs()

    def end_epoch(self) -> Logs:
        return self._runner.metrics.logs()

    def validates(self, epoch: int) -> bool:
        return self._plan.validation is not None

    def validate(self) -> Logs:
        assert self._plan.validation
        return self._runner.evaluate(self._plan.validation.in_order())

    def end_training(self) -> None:
        self._runner.updater.end_training()

    def _repeated(self) -> Iterator[KerasBatch]:
        for number in itertools.count(self._plan.span.start):
            batches = self._plan.data.epoch(number)
            if (first := next(batches, None)) is None:
                return
            yield from itertools.chain([first], batches)
