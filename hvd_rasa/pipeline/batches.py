"""Turns the data that users give a pipeline into batches of arrays.

Only rank 0's batches are used. With `shard`, all ranks read, and their shares are joined.
"""

from __future__ import annotations

import itertools
from contextlib import nullcontext
from typing import Any, ContextManager, Iterator, Mapping, NamedTuple, Tuple

import numpy as np
import tensorflow as tf

from hvd_rasa.batching.plan import shuffled
from hvd_rasa.cluster.ranks import world
from hvd_rasa.compat import keras
from hvd_rasa.data_parallel.input.shard import epoch_sharding_of, in_order, sharding_of
from hvd_rasa.data_parallel.input.shares import allgather_rows, count_rows, in_shares
from hvd_rasa.data_parallel.input.source import compare_orders
from hvd_rasa.errors import HvdRasaError, invalid, non_negative, whole_number

KerasBatch = Tuple[Any, Any, Any]  # Inputs, targets and sample weights: nested arrays, or None.


def as_arrays(x: object, y: object = None, sample_weight: object = None) -> KerasBatch:
    batch = tuple(map(_arrays, (x, y, sample_weight)))
    rows = [len(a) if a.ndim else 0 for a in tf.nest.flatten(batch) if a is not None]
    if x is None or len(set(rows)) != 1 or not rows[0]:
        raise HvdRasaError(
            f"The inputs, targets and weights must have as many rows, and some. They have {rows}."
        )
    return batch


def _arrays(value: Any) -> Any:
    if value is None:
        return None
    if isinstance(value, dict):
        return {name: _arrays(member) for name, member in value.items()}
    members = value if isinstance(value, list) else []
    is_several = members and all(x is None or getattr(x, "shape", ()) for x in members)
    if isinstance(value, tuple) or is_several:
        return (list if is_several else tuple)(map(_arrays, value))
    array = np.asarray(value)
    return array.astype(keras.backend.floatx()) if array.dtype == np.float64 else array


class ClassWeights:
    """Keras's `class_weight`: a class that it leaves out has weight 1."""

    def __init__(self, given: object) -> None:
        if not isinstance(given, Mapping):
            raise invalid("class_weight", given, "a dict from class numbers to weights")
        self.by_class = {
            whole_number("a key of class_weight", key, 0): non_negative(f"class_weight[{key}]", x)
            for key, x in given.items()
        }

    def times(self, weights: np.ndarray | None, y: np.ndarray, output_rank: int) -> np.ndarray:
        """Multiplies sample weights. `y` holds classes, or one-hot rows like the model's output."""
        if y.ndim == output_rank > 1:
            y = y.argmax(-1) if y.shape[-1] > 1 else y[..., 0]
        classes, places = np.unique(np.round(y), return_inverse=True)
        factors = np.array([self.by_class.get(each, 1) for each in classes.tolist()], np.float32)
        factors = factors[places].reshape(y.shape)
        if weights is None:
            return factors
        rank = max(factors.ndim, weights.ndim)
        factors, weights = (x[(...,) + (None,) * (rank - x.ndim)] for x in (factors, weights))
        return factors * weights


class BatchSource:
    """The data of `fit`, `evaluate` or `predict`: arrays, whole batches, or those of `shard`."""

    def __init__(
        self, x: Any, y: object, weights: object, batch_size: int | None, shuffle: bool = False
    ) -> None:
        self.size = whole_number("batch_size", 32 if batch_size is None else batch_size, 1)
        self.shuffle, self._arrays, self._batches = shuffle, None, x
        self.steps: int | None = None
        is_list_of_batches = isinstance(x, list) and x and isinstance(x[0], tuple)
        kinds = (np.ndarray, tf.Tensor, list, tuple, dict)
        is_arrays = y is not None or (isinstance(x, kinds) and not is_list_of_batches)
        if x is not None and weights is not None and not is_arrays:
            raise HvdRasaError("sample_weight goes with arrays. Give batches of (x, y, weights).")
        self._shares: Any = in_shares(x, None)[0] if sharding_of(x) and not is_arrays else None
        if self._shares is not None:
            self.steps = count if (count := int(self._shares.cardinality())) >= 0 else None
            return
        if world().rank:
            self._batches = ()
            return
        if is_arrays:
            self._arrays = as_arrays(x, y, weights)
            self._rows = len(tf.nest.flatten(self._arrays)[0])
            self.steps = -(-self._rows // self.size)
        elif isinstance(x, tf.data.Dataset):
            self.steps = count if (count := int(x.cardinality())) >= 0 else None
        elif hasattr(x, "__len__"):
            self.steps = len(x)
        elif not hasattr(x, "__iter__"):
            raise HvdRasaError(f"Expected arrays, a dataset or batches, not {type(x).__name__}.")

    @property
    def contents(self) -> object:
        """The arrays, or else the batches."""
        return self._batches if self._arrays is None else self._arrays

    def in_order(self) -> Iterator[KerasBatch]:
        return self.epoch(0) if self._shares is None else self._gathered(in_order(self._shares))

    def epoch(self, number: int) -> Iterator[KerasBatch]:
        if self._shares is not None:
            sharding = epoch_sharding_of(self._batches)
            yield from self._gathered(sharding.holding(number) if sharding else nullcontext())
            return
        if self._arrays is None:
            batches = self._batches
            if hasattr(batches, "on_epoch_begin"):
                batches.on_epoch_begin()
            if hasattr(batches, "__getitem__") and self.steps is not None:
                batches = map(batches.__getitem__, range(self.steps))
            for batch in batches:
                yield as_arrays(*batch) if isinstance(batch, tuple) else as_arrays(batch)
            if hasattr(self._batches, "on_epoch_end"):  # A `Sequence` shuffles itself there.
                self._batches.on_epoch_end()
            return
        order = shuffled(self._rows, 0, number) if self.shuffle else np.arange(self._rows)
        for rows in np.split(order, range(self.size, self._rows, self.size)):
            members = [None if x is None else x[rows] for x in tf.nest.flatten(self._arrays)]
            yield tf.nest.pack_sequence_as(self._arrays, members)

    def _gathered(self, choosing_epoch: ContextManager[None]) -> Iterator[KerasBatch]:
        """A collective. Every rank reads its share, but only the first stages need the inputs."""
        with choosing_epoch:
            shares = iter(self._shares)
            first = list(itertools.islice(shares, 1))
        compare_orders()
        for batch in map(allgather_rows, itertools.chain(first, shares)):
            if not count_rows(batch):  # Empty shares follow data of unknown length.
                return
            yield as_arrays(*batch) if isinstance(batch, tuple) else as_arrays(batch)


class FitPlan(NamedTuple):
    """What a `fit` trains on, and for how long."""

    data: BatchSource
    validation: BatchSource | None
    span: range  # Of epochs.
    steps: int | None  # In an epoch. If this is given, epochs go on where the last has stopped.
    class_weights: ClassWeights | None
