"""A pipeline's epochs and callbacks."""

from __future__ import annotations

import itertools
from typing import Any, Callable, Iterator, Sequence

import numpy as np

from hvd_rasa.callbacks import Broadcast, ExactMetrics, Progress
from hvd_rasa.callbacks.writers import atomic
from hvd_rasa.cluster.ranks import world
from hvd_rasa.keras_compat import attach, keras, rate_variable
from hvd_rasa.stages.batches import Source
from hvd_rasa.stages.runner import Runner


class StageModel(keras.Model):
    """What callbacks see: this rank's layers and optimizer. Saving it saves the whole model."""

    def __init__(self, runner: Runner, gather: Callable[[], Any]) -> None:
        super().__init__(name="stage")
        self.own_layers = list(runner.placed.span.layers)
        self.optimizer = runner.optimizer
        self.built, self.stop_training = True, False
        attach(self, "pipeline_runner", runner)
        attach(self, "_gather", gather)

    def save(self, *arguments: Any, **options: Any) -> None:
        if model := self._gather():
            atomic(model.save)(*arguments, **options)

    def save_weights(self, *arguments: Any, **options: Any) -> None:
        if model := self._gather():
            atomic(model.save_weights)(*arguments, **options)


class Fit:
    def __init__(self, runner: Runner, data: Source, epochs: range, steps: int | None) -> None:
        self._runner, self._data, self._epochs, self._steps = runner, data, epochs, steps
        self._endless = self._repeated()
        self._examples = np.zeros((), int)

    def run(
        self, gather: Any, given: Sequence[Any], validation: Source | None, verbose: bool
    ) -> Any:
        shares = self._shares(self._epochs.start)
        self._model = model = StageModel(self._runner, gather)
        self._hooks = hooks = self._callbacks(given, verbose)
        logs: dict[str, Any] = {}
        hooks.on_train_begin()
        for epoch in self._epochs:
            hooks.on_epoch_begin(epoch)
            logs = self._train(shares if epoch == self._epochs.start else self._shares(epoch))
            if validation:
                hooks.on_test_begin()
                scores = self._runner.evaluate(validation.epoch(0))
                hooks.on_test_end(scores)
                logs.update({f"val_{name}": value for name, value in scores.items()})
            hooks.on_epoch_end(epoch, logs)
            if self._must_stop():
                break
        hooks.on_train_end(logs)
        return model.history

    def _callbacks(self, given: Sequence[Any], verbose: bool) -> Any:
        # A pipeline does the work of these two by itself.
        members = [x for x in given if not isinstance(x, (Broadcast, ExactMetrics))]
        if verbose and not any(isinstance(member, Progress) for member in members):
            members.append(Progress())
        for member in members:
            if isinstance(member, Progress):
                attach(member, "examples", self._examples)
        steps = world().broadcast("starting to fit", self._steps or self._data.steps)
        options = {"epochs": self._epochs.stop, "steps": steps, "verbose": 0}
        return keras.callbacks.CallbackList(members, add_history=True, model=self._model, **options)

    def _shares(self, epoch: int) -> Iterator[Any]:
        if self._steps:
            return self._runner.shares(itertools.islice(self._endless, self._steps))
        return self._runner.shares(self._data.epoch(epoch))

    def _repeated(self) -> Iterator[Any]:
        for number in itertools.count(self._epochs.start):
            batches = self._data.epoch(number)
            if (first := next(batches, None)) is None:
                return
            yield from itertools.chain([first], batches)

    def _train(self, shares: Iterator[Any]) -> dict[str, Any]:
        scores, rank, size = self._runner.scores, world().rank, world().size
        scores.reset()
        for number, share in enumerate(shares):
            self._hooks.on_train_batch_begin(number)
            if self._must_stop():
                break
            self._runner.train(share)
            self._examples += (share.rows + rank) // size  # Progress adds up the ranks' counts.
            self._hooks.on_train_batch_end(number, scores.logs())
        return scores.logs()

    def _must_stop(self) -> bool:
        """Also gives all ranks the learning rate that a callback may have set on rank 0."""
        rate = rate_variable(self._runner.optimizer)
        mine = (bool(self._model.stop_training), None if rate is None else rate.numpy())
        stops, rates = zip(*world().allgather("following the callbacks", mine))
        if rates[0] != mine[1]:
            rate.assign(rates[0])
        return any(stops)
