"""What `shard` needs of each kind of data."""

from __future__ import annotations

import abc
import itertools
from typing import Callable, Sequence

import numpy as np
import tensorflow as tf

from hvd_rasa.batching.plan import EpochPlan
from hvd_rasa.cluster.ranks import world
from hvd_rasa.compat.graphs import unconverted
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.kernels.arrays import checksum

IN_ORDER = -1  # The epoch of `evaluate` and `predict`, which is never shuffled.
_numbers = itertools.count()
# By source and epoch, until the ranks have compared them.
_first_batches: dict[tuple[int, int], list[int | None]] = {}


class Source(abc.ABC):
    examples: int | None  # None if only reading would tell.
    given: object  # What the user gave to `shard`.
    fingerprint: object  # It must be the same on all ranks.

    def __init__(self, plan: EpochPlan, seed: int | None) -> None:
        """`seed` is None for no shuffling."""
        self.plan, self.seed = plan, seed
        self._number = next(_numbers)

    def note_first_batch(self, epoch: int, columns: Sequence[np.ndarray]) -> None:
        """Of an epoch, if all ranks should have read it alike."""
        _first_batches[self._number, epoch] = list(map(_order_checksum, columns))

    @abc.abstractmethod
    def contents(self) -> list[str]:
        """Digests of as much of the data as is at hand."""

    @abc.abstractmethod
    def batches(self, epoch: tf.Tensor) -> tf.data.Dataset:
        """This rank's micro-batches."""

    def places(self, rows: int) -> list[np.ndarray]:
        """Where in the data the rows of each micro-batch of the epoch `IN_ORDER` are from.

        All ranks call it. `rows` is how many they have read together.
        """
        return places_in(self.plan, np.zeros(self.examples or rows, np.int64))


def compare_orders() -> None:
    """A collective. Data may shuffle by itself, which nothing can tell before it has been read.

    One column that agrees is enough, since each rank may augment the others in its own way.
    """
    by_rank = world().allgather("comparing the data's order", dict(_first_batches))
    for key in set(by_rank[0]).intersection(*by_rank):
        del _first_batches[key]
        columns = [set(x) for x in zip(*(theirs[key] for theirs in by_rank)) if set(x) != {None}]
        if columns and all(len(checksums) > 1 for checksums in columns):
            raise HvdRasaError(
                "Ranks read different examples from the data that shard() was given, so some would "
                "be doubled and others lost. Leave shuffling to shard(), and augment after it, or "
                "give the data's own random choices a seed."
            )


def places_in(plan: EpochPlan, lengths: np.ndarray) -> list[np.ndarray]:
    return [part for _, part in plan.epoch(np.arange(len(lengths)), lengths)]


def _order_checksum(column: np.ndarray) -> int | None:
    """None if all rows are alike, since they would be so in any order."""
    column = np.asarray(column)
    return checksum(column) if column.ndim and (column != column[:1]).any() else None


def parts_dataset(plan: Callable[..., list[np.ndarray]], argument: tf.Tensor) -> tf.data.Dataset:
    """A dataset of the index arrays that `plan(argument)` lists."""

    def flat_plan(value: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        parts = plan(value)
        bounds = np.cumsum([0, *map(len, parts)], dtype=np.int64)
        return np.concatenate([np.zeros(0, np.int64), *parts]), bounds

    indices, bounds = tf.numpy_function(flat_plan, [argument], [tf.int64, tf.int64])
    indices.set_shape([None])
    bounds.set_shape([None])
    spans = tf.data.Dataset.from_tensor_slices((bounds[:-1], bounds[1:]))
    return spans.map(unconverted(lambda start, stop: indices[start:stop]))
