"""What `model.fit` gains from a distributed optimizer, with no callback given."""

from __future__ import annotations

import contextlib
import inspect
import zlib
from typing import Any, Sequence

import numpy as np
import tensorflow as tf

from hvd_rasa.callbacks import ExactMetrics, Progress, Snapshots
from hvd_rasa.callbacks.base import Callback
from hvd_rasa.cluster.lockstep import OUT_OF_STEP_REMEDY
from hvd_rasa.cluster.ranks import world
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.keras_compat import attach, layers_of, weights_of
from hvd_rasa.optimizers.broadcasting import broadcast
from hvd_rasa.optimizers.synchroniser import flush, synchronisers_of
from hvd_rasa.replicas.batch_norm import average_moving_statistics, synchronise_batch_norm
from hvd_rasa.replicas.collectives import refuse_strategy
from hvd_rasa.replicas.sharded_input import EpochCounter, epoch_counter_of
from hvd_rasa.training.train_step import refuse_summed_loss, weigh_steps


def distributed_fit(fit: Any, model: Any, *arguments: Any, **options: Any) -> Any:
    synchronisers = synchronisers_of(model)
    if not synchronisers:
        return fit(model, *arguments, **options)
    with model.distribute_strategy.scope() if _has_strategy(model) else contextlib.nullcontext():
        refuse_strategy()
    ranks = world()
    if ranks.size > 1 or any(synchroniser.passes > 1 for synchroniser in synchronisers):
        refuse_summed_loss(model)

    call = inspect.signature(fit).bind(model, *arguments, **options)
    given = call.arguments.get("callbacks") or []
    given = tf.nest.flatten(getattr(given, "callbacks", given))
    progress = [callback for callback in given if isinstance(callback, Progress)]
    if ranks.rank > 0 or progress:
        call.arguments["verbose"] = 0
    for callback in progress:
        attach(callback, "examples", weigh_steps(model).examples)

    counter = epoch_counter_of(call.arguments.get("x"))
    snapshots = [callback for callback in given if isinstance(callback, Snapshots)][:1]
    first_epoch = call.arguments.get("initial_epoch", 0) if snapshots else None
    # Epochs are closed and their metrics made exact before any other callback looks at them.
    call.arguments["callbacks"] = [
        _CloseEpochs(),
        ExactMetrics(),
        *(callback for callback in given if not isinstance(callback, (ExactMetrics, Snapshots))),
        _KeepTogether(_broadcast_when_built(model), counter, given, first_epoch),
        *snapshots,
    ]
    with contextlib.ExitStack() as stack:
        if counter:
            stack.callback(counter.release)
        for callback in snapshots:
            epochs = call.arguments.get("epochs")
            data = counter.identity if counter else _identity_of(call.arguments)
            resuming = callback.around_fit(model, weigh_steps(model), [data, epochs], given)
            if (epoch := stack.enter_context(resuming)) is not None:
                call.arguments["initial_epoch"] = epoch
        return fit(*call.args, **call.kwargs)


def _identity_of(arguments: dict[str, Any]) -> Any:
    """Arrays are known by their contents, and a dataset only by the types of its batches."""
    return [
        zlib.crc32(np.ascontiguousarray(x).data)
        if isinstance(x, np.ndarray) and x.dtype != object
        else str(getattr(x, "element_spec", x if isinstance(x, int) else None))
        for x in tf.nest.flatten([arguments.get(name) for name in ("x", "y", "batch_size")])
    ]


def _has_strategy(model: Any) -> bool:
    return model.distribute_strategy is not tf.distribute.get_strategy()


def _broadcast_when_built(model: Any) -> bool:
    """If a rank has weights still to make, leaves the broadcast to the first step and says so."""
    step = weigh_steps(model)
    unbuilt = not int(step.examples) and not all(layer.built for layer in layers_of(model))
    synchronise_batch_norm(model)
    if world().size == 1 or not any(world().allgather("starting to fit", unbuilt)):
        return False
    step.once_built = lambda: broadcast(model)
    model.train_function = None
    return True


class _CloseEpochs(Callback):
    """Ends an epoch's training before validation, which need not run on every rank."""

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._open = True

    def on_test_begin(self, logs: Any = None) -> None:
        if getattr(self, "_open", False):
            self._open = False
            flush(synchronisers_of(self.model), bool(self.model.stop_training))
            if world().size > 1:
                average_moving_statistics(self.model)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.on_test_begin()


class _KeepTogether(Callback):
    """Runs last, so that it sees what other callbacks restore or decide on any one rank."""

    def __init__(
        self,
        broadcast_later: bool,
        counter: EpochCounter | None,
        others: Sequence[Any],
        first_epoch: int | None,
    ) -> None:
        """`first_epoch` is given if the fit may resume from a later one."""
        super().__init__()
        self._first_epoch = first_epoch
        self._restores = any(getattr(other, "restore_best_weights", False) for other in others)
        self._broadcast_later = broadcast_later
        self._counter = counter
        self._epoch_offset: int | None = None
        self._stop_flags: Sequence[Any] = []

    def on_train_begin(self, logs: Any = None) -> None:
        ranks = world()
        if ranks.size == 1:
            return
        ranks.require_same("starting to fit", epochs=self.params["epochs"])
        steps = ranks.allgather("counting batches", self.params.get("steps"))
        if 0 in steps:
            raise HvdRasaError(f"Rank {steps.index(0)} has no batches. Use fewer ranks.")
        if synchronise_batch_norm(self.model) and len(set(steps) - {None}) > 1:
            raise HvdRasaError(f"Ranks have {steps} batches in an epoch. {OUT_OF_STEP_REMEDY}")
        if not self._broadcast_later and weights_of(self.model):
            broadcast(self.model)
        self._stop_flags = [s.stop_requested for s in synchronisers_of(self.model)]

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        world().require_same("starting an epoch", initial_epoch=epoch)
        for flag in self._stop_flags:
            flag.assign(False)
        # A rank that peeked at the data, or a resumed run, has counted other epochs.
        counted = world().allgather("starting an epoch", self._counter and self._counter.next)
        if self._counter:
            if self._epoch_offset is None:
                first = epoch if self._first_epoch is None else self._first_epoch
                self._epoch_offset = max(max(count or 0 for count in counted) - first, 0)
            self._counter.hold_at(epoch + self._epoch_offset)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if any(flag.numpy() for flag in self._stop_flags):
            self.model.stop_training = True

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.model.stop_training = any(
            world().allgather("ending an epoch", self.model.stop_training)
        )

    def on_train_end(self, logs: Any = None) -> None:
        """Early stopping may have restored the best weights on one rank only."""
        ranks = world()
        restored = ranks.allgather("ending the fit", self._restores)
        if any(restored) and not all(restored):
            broadcast(self.model, root_rank=restored.index(True))
