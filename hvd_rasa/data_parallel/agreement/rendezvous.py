"""Collectives between two batches, although ranks may have different numbers of batches.

A rank that has run out waits in `flush`, where it expects only allreduces. So while any work is on
the agenda, every allreduce starts with a rendezvous at which each rank says what it has come for,
and a waiting rank takes part in whatever the others have come to do.
"""

from __future__ import annotations

import functools
from typing import Callable

import numpy as np
import tensorflow as tf

from hvd_rasa.cluster.collectives.graph_calls import call_numpy, on_host
from hvd_rasa.cluster.collectives.group import out_of_step
from hvd_rasa.cluster.ranks import size, world

_TRAINING, _WAITING = "about to sum gradients", "out of batches"


class Rendezvous:
    def __init__(self) -> None:
        self._agenda: dict[str, Callable[[], object]] = {}
        self._owes_update = False
        with tf.init_scope(), on_host(size()):
            self._on = tf.Variable(False, trainable=False)

    def add(self, doing: str, work: Callable[[], object]) -> None:
        """On all ranks at the same point. `work` is a collective."""
        if not self._agenda:
            self._on.assign(True)
        self._agenda[doing] = work

    def remove(self, doing: str) -> None:
        """On all ranks at the same point."""
        self._agenda.pop(doing, None)
        self._on.assign(bool(self._agenda))

    def run(self, doing: str, own_part: Callable[[], object] | None = None) -> None:
        """Does that work with all other ranks, if it is on the agenda.

        `own_part` is for a rank that has something to bring that a waiting rank has not.
        """
        if doing not in self._agenda or self._owes_update:
            return
        labels = world().labels(doing)
        if not set(labels) <= {doing, _TRAINING, _WAITING}:
            raise out_of_step(labels)
        # With `steps_per_execution`, this rank can run out of batches while another is still in
        # its graph. That one goes on to its update, and this one will join it in `flush`.
        self._owes_update = _TRAINING in labels
        if not self._owes_update:
            (own_part or self._agenda[doing])()

    def before_reduction(self, waiting: bool) -> None:
        """Eagerly or in a graph. `waiting` is True in `flush`."""

        def announce() -> None:
            call_numpy(functools.partial(self._announce, waiting), [], [tf.bool])

        with on_host(size()):
            is_on = self._on.read_value()
        tf.cond(is_on, announce, lambda: None)

    def _announce(self, waiting: bool) -> list[np.bool_]:
        while self._agenda and not self._owes_update:
            labels = world().labels(_WAITING if waiting else _TRAINING)
            others = set(labels) - {_TRAINING, _WAITING}
            if len(others) > 1 or not others <= set(self._agenda):
                raise out_of_step(labels)
            if _TRAINING in labels or not others:
                break
            self._agenda[others.pop()]()
        self._owes_update = False
        return [np.True_]


@functools.lru_cache(maxsize=None)
def rendezvous() -> Rendezvous:
    return Rendezvous()
