"""The callbacks that `fit` puts before and after the user's own, to keep all ranks one model."""

from __future__ import annotations

import functools
from typing import Sequence

from hvd_rasa.cluster.collectives.group import OUT_OF_STEP_REMEDY
from hvd_rasa.cluster.ranks import world
from hvd_rasa.compat import keras
from hvd_rasa.compat.fitting import Callback, Logs, share_restored_position
from hvd_rasa.compat.layers import weights_of
from hvd_rasa.data_parallel.agreement.broadcasting import broadcast
from hvd_rasa.data_parallel.agreement.changes import ChangeWatch, acts_on_batches, state_of
from hvd_rasa.data_parallel.agreement.rendezvous import rendezvous
from hvd_rasa.data_parallel.batch_norm import average_moving_statistics, synchronise_batch_norm
from hvd_rasa.data_parallel.input.shard import Sharding
from hvd_rasa.data_parallel.input.source import compare_orders
from hvd_rasa.data_parallel.update.synchroniser import flush, synchronisers_of
from hvd_rasa.errors import HvdRasaError

_SHARING, _GATHERING = "sharing a callback's changes", "gathering an optimizer's state"


class _First(Callback):
    """Notes the state that the user's callbacks find, and ends an epoch's training."""

    def __init__(self, watch: ChangeWatch, hooks: dict[str, bool], may_save: bool) -> None:
        """`may_save` says whether any rank has callbacks, which may then save the optimizer."""
        super().__init__()
        self._may_save = may_save
        self._watch, self._hooks = watch, hooks
        self._is_training = False

    def on_train_begin(self, logs: Logs = None) -> None:
        self._watch.remember()

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._is_training = True
        self._watch.remember()

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        if self._hooks["begin"]:
            self._watch.remember(each_batch=True)

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        rendezvous().run(_GATHERING)
        if self._hooks["end"]:
            if batch == 0:  # The first step may have made variables.
                self._watch.refresh()
            self._watch.remember(each_batch=True)

    def on_test_begin(self, logs: Logs = None) -> None:
        """Validation need not run on every rank, so the epoch's collectives come before it."""
        if self._is_training:
            self._is_training = False
            self._end_updates()
            if world().size > 1:
                average_moving_statistics(self.model)
            self._watch.remember()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.on_test_begin()

    def on_train_end(self, logs: Logs = None) -> None:
        self.gather_state(as_a_copy=False)
        self._watch.remember()

    def gather_state(self, as_a_copy: bool = True) -> None:
        for synchroniser in synchronisers_of(self.model):
            synchroniser.gather_state(as_a_copy)

    def _end_updates(self) -> None:
        """As in Horovod, micro-batches wait for the next epoch's, if all ranks have as many."""
        synchronisers, stopping = synchronisers_of(self.model), bool(self.model.stop_training)
        flush(synchronisers, stopping, keeps=True)
        if any(each.batches_per_update > 1 for each in synchronisers):
            pending = tuple(each.pending for each in synchronisers)
            if len(set(world().allgather("ending an epoch", pending))) > 1:
                flush(synchronisers, stopping)
        if self._may_save:
            self.gather_state()


class KeepTogether(Callback):
    """Runs after the user's callbacks, and gives all ranks what they changed or decided."""

    def __init__(
        self,
        model: keras.Model,
        users: Sequence[keras.callbacks.Callback],
        broadcast_later: bool,
        sharding: Sharding | None,
        first_epoch: int | None,
        validation: str | None,
    ) -> None:
        """A collective. `first_epoch` is given if the fit may resume from a later one."""
        super().__init__()
        self._broadcast_later, self._sharding = broadcast_later, sharding
        self._first_epoch = first_epoch
        self._epoch_offset: int | None = None
        self._is_first_batch = sharding is not None
        self._synchronisers = synchronisers_of(model)
        optimizers = [synchroniser.optimizer for synchroniser in self._synchronisers]
        ranks = world()
        self._watch = ChangeWatch(ranks, lambda: state_of(model, optimizers), watches=bool(users))
        mine = {when: ranks.size > 1 and acts_on_batches(users, when) for when in ("begin", "end")}
        saves = (bool(users), _may_save_after_a_batch(users))
        hooks, validations, saving = zip(
            *ranks.allgather("starting to fit", (mine, validation, saves))
        )
        may_save, self._saves_batches = map(any, zip(*saving))
        self.first = _First(self._watch, mine, may_save)
        self._meets = {when: any(theirs[when] for theirs in hooks) for when in mine}
        self._all_validate = len(set(validations)) == 1

    def release(self) -> None:
        """Call it when `fit` has ended, in any way."""
        for doing in (_SHARING, _GATHERING):
            rendezvous().remove(doing)
        if self._sharding:
            self._sharding.release()

    def on_train_begin(self, logs: Logs = None) -> None:
        ranks = world()
        if self._saves_batches and any(x.options.shard_update for x in self._synchronisers):
            rendezvous().add(_GATHERING, self.first.gather_state)
        if ranks.size == 1:
            return
        ranks.require_same("starting to fit", epochs=self.params["epochs"])
        steps = ranks.allgather("counting batches", self.params.get("steps"))
        if 0 in steps:
            raise HvdRasaError(f"Rank {steps.index(0)} has no batches. Use fewer ranks.")
        if synchronise_batch_norm(self.model) and len(set(steps) - {None}) > 1:
            raise HvdRasaError(f"Ranks have {steps} batches in an epoch. {OUT_OF_STEP_REMEDY}")
        self._share()
        if not self._broadcast_later and weights_of(self.model):
            broadcast(self.model)
        # Only rank 0 has a `BackupAndRestore`.
        share_restored_position(self.model, functools.partial(ranks.broadcast, "starting to fit"))
        if any(self._meets.values()):
            rendezvous().add(_SHARING, self._share)

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        world().require_same("starting an epoch", initial_epoch=epoch)
        self._share()
        for synchroniser in self._synchronisers:
            synchroniser.stop_requested.assign(False)
        # A rank that peeked at the data, or a resumed run, has counted other epochs.
        counted = world().allgather("starting an epoch", self._sharding and self._sharding.next)
        if self._sharding:
            if self._epoch_offset is None:
                first = epoch if self._first_epoch is None else self._first_epoch
                self._epoch_offset = max(max(count or 0 for count in counted) - first, 0)
            self._sharding.hold_at(epoch + self._epoch_offset)

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        if self._meets["begin"]:
            self._watch.compare()
            rendezvous().run(_SHARING)

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        if self._meets["end"]:
            self._watch.compare()
            rendezvous().run(_SHARING)
        if self._is_first_batch:  # Otherwise a whole epoch would pass before the error.
            self._is_first_batch = False
            compare_orders()
        if world().size > 1 and any(each.stop_requested.numpy() for each in self._synchronisers):
            self.model.stop_training = True

    def on_test_begin(self, logs: Logs = None) -> None:
        if self._all_validate:  # A callback may have swapped in other weights to validate.
            self._share()
            self._watch.remember()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._share()
        compare_orders()

    def on_train_end(self, logs: Logs = None) -> None:
        """Early stopping may have restored the best weights on one rank only."""
        self._share()
        for synchroniser in self._synchronisers:
            synchroniser.guard.end_training()

    def _share(self) -> None:
        self._watch.compare()
        self.model.stop_training = self._watch.share(bool(self.model.stop_training))


def _may_save_after_a_batch(callbacks: Sequence[keras.callbacks.Callback]) -> bool:
    frequencies = [getattr(callback, "save_freq", "epoch") for callback in callbacks]
    return acts_on_batches(callbacks, "end") or any(x and x != "epoch" for x in frequencies)
