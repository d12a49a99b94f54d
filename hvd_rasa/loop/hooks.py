"""Calls Keras callbacks on the ranks that have them, and gives all ranks their effects."""

from __future__ import annotations

from typing import Callable, Sequence

from hvd_rasa.cluster.collectives.lockstep import Lockstep
from hvd_rasa.cluster.report import stopwatch
from hvd_rasa.compat.version import keras
from hvd_rasa.data_parallel.agreement.changes import (
    ChangeWatch,
    Variables,
    acts_on_batches,
    has_batch_hook,
)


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
