"""Compares and copies variables between ranks, and checks during training that none drift apart."""

from __future__ import annotations

import math
import time
from itertools import zip_longest
from typing import Sequence

import numpy as np
import tensorflow as tf

from hvd_rasa.cluster.collectives.backend import MpiBackend
from hvd_rasa.cluster.collectives.graph_calls import call_numpy, in_order, on_host
from hvd_rasa.cluster.collectives.group import Lockstep
from hvd_rasa.cluster.job import current_job
from hvd_rasa.compat.layers import stop_copying_on_read, tf_variable, variable_name
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.kernels.arrays import checksum

# Relative to a variable's norm. Unlike processors may round the same update differently.
_TOLERANCE = 1e-5
_DIRECTIONS = np.random.RandomState(0).standard_normal((1021, 4))
_SHARE_OF_THE_TIME = 0.002
_AT_START, _LATER = "Ranks start from different weights", "Ranks have drifted apart"


def require_same_shapes(ranks: Lockstep, variables: Sequence[tf.Variable]) -> None:
    mine = [(f"{tf_variable(v).dtype.name}{list(v.shape)}", variable_name(v)) for v in variables]
    everyones = ranks.allgather("comparing models", mine)
    for rank, theirs in enumerate(everyones):
        for first, other in zip_longest(everyones[0], theirs, fillvalue=("no", "more variables")):
            if first[0] != other[0]:
                raise HvdRasaError(
                    f"Ranks have different models: where rank 0 has {' '.join(first)}, rank {rank} "
                    f"has {' '.join(other)}. Build the same model and optimizer on every rank."
                )


def first_difference(
    ranks: Lockstep, variables: Sequence[tf.Variable], values: Sequence[np.ndarray] = ()
) -> str | None:
    """Says which variable differs between ranks, if one does. Sends a few numbers for each."""
    # `variable.numpy()` would make a copy.
    arrays = values or [np.asarray(stop_copying_on_read(x).read_value()) for x in variables]
    checksums = tuple((array.shape, checksum(array)) for array in arrays)
    if len(set(ranks.allgather("comparing checksums", checksums))) == 1:
        return None  # Like processors give the same bits.
    require_same_shapes(ranks, variables)
    mine = np.array([_sketch(value) for value in arrays]).reshape(-1, 5)
    # `ranks` may be only some of the job's, such as the replicas of one pipeline stage.
    number = current_job().world.rank
    numbers, everyones = zip(*ranks.allgather("comparing weights", (number, mine)))
    allowed = _TOLERANCE * np.nan_to_num(everyones[0][:, :1], posinf=0)
    for rank, theirs in zip(numbers, everyones):
        # Weights that are NaN on all ranks have diverged, but not from each other.
        same = np.isclose(theirs, everyones[0], rtol=0, atol=allowed, equal_nan=True).all(axis=1)
        if not same.all():
            name = variable_name(variables[int(same.argmin())])
            return f"{name} differs between rank {numbers[0]} and rank {rank}"
    return None


def _sketch(value: np.ndarray) -> list[float]:
    """The norm, and projections on a few fixed directions, which see a change anywhere."""
    flat = np.ravel(value)
    if flat.dtype not in (np.float32, np.float64):
        flat = flat.astype(np.float64)
    width = len(_DIRECTIONS)
    whole = len(flat) - len(flat) % width
    with np.errstate(all="ignore"):
        folded = flat[:whole].reshape(-1, width).sum(axis=0, dtype=np.float64)
        folded[: len(flat) - whole] += flat[whole:]
        norm = np.sqrt(np.einsum("i,i", flat, flat, dtype=np.float64))
        return [norm, *folded @ _DIRECTIONS]


def copy_from(ranks: Lockstep, root: int, variables: Sequence[tf.Variable]) -> None:
    require_same_shapes(ranks, variables)
    MpiBackend(ranks).broadcast("broadcasting variables", variables, root)


class DriftGuard:
    """Compares the ranks' weights at the first update, and then as often as is cheap."""

    def __init__(self, ranks: Lockstep, remedy: str) -> None:
        self._ranks, self._remedy = ranks, remedy
        with tf.init_scope(), on_host(ranks.size):
            self._updates_left = tf.Variable(0, dtype=tf.int64, trainable=False)
        self.restart()

    def restart(self) -> None:
        """Has the next update check that ranks start from the same weights."""
        self._complaint, self._interval, self._last = _AT_START, 1, time.perf_counter()
        self._updates_left.assign(0)

    def before_update(self, variables: Sequence[tf.Variable]) -> None:
        with on_host(self._ranks.size):
            (is_due,) = in_order(lambda: [self._updates_left.assign_sub(1) <= 0])
        tf.cond(is_due, lambda: self.check(variables), lambda: None)

    def check(self, variables: Sequence[tf.Variable]) -> None:
        """A collective, eagerly or in a graph."""

        def compare(*values: np.ndarray) -> list[np.int64]:
            self._ranks.barrier("checking for drift")  # Time spent waiting is no cost of the check.
            start = time.perf_counter()
            if difference := first_difference(self._ranks, variables, values):
                raise HvdRasaError(f"{self._complaint}: {difference}. {self._remedy}")
            self._complaint = _LATER
            return [np.int64(self._next_interval(start))]

        values = [tf_variable(variable).read_value() for variable in variables]
        (interval,) = call_numpy(compare, values, [tf.int64])
        with on_host(self._ranks.size):
            self._updates_left.assign(tf.reshape(interval, []))

    def _next_interval(self, start: float) -> int:
        """In updates, so that all ranks agree on the next check without talking."""
        now = time.perf_counter()
        update_seconds = max(start - self._last, 1e-9) / self._interval
        affordable = math.ceil((now - start) / _SHARE_OF_THE_TIME / update_seconds)
        # It grows slowly, so that one slow check does not put the next off for long.
        mine = min(affordable, 8 * self._interval)
        self._interval, self._last = max(self._ranks.allgather("timing drift checks", mine)), now
        return self._interval
