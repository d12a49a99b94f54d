"""Shards examples that can be reached by number: arrays, or a Keras `Sequence` of batches.

A rank's share of a global batch is a run of consecutive rows, so it loads few of those batches.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import random
from typing import Any, Iterator

import numpy as np
import tensorflow as tf

from hvd_rasa.batching.columns import Column
from hvd_rasa.batching.plan import EpochPlan, shuffled
from hvd_rasa.compat import keras
from hvd_rasa.compat.graphs import unconverted
from hvd_rasa.data_parallel.input.source import IN_ORDER, Source, parts_dataset, places_in
from hvd_rasa.data_parallel.randomness import key_of
from hvd_rasa.errors import HvdRasaError

_MOST_INPUTS = 8
_VALUES_AT_ONCE = 1 << 18  # A call of Python costs a small model a tenth of its step.


class Arrays(Source):
    """Each rank collates only its own examples."""

    def __init__(self, data: object, plan: EpochPlan, seed: int | None) -> None:
        super().__init__(plan, seed)
        self._structure = _as_columns(data, _example_count(data, plan.global_batch_size))
        self._columns = tf.nest.flatten(self._structure)
        counts = [len(column) for column in self._columns]
        if len(set(counts)) != 1:
            raise HvdRasaError(f"shard() needs as many examples in each column, but got {counts}.")
        self.examples: int = counts[0]
        self.fingerprint = [column.fingerprint() for column in self._columns]
        lengths = [column.lengths for column in self._columns if column.lengths is not None]
        self._lengths = sum(lengths, np.zeros(self.examples, np.int64))

    def contents(self) -> list[str]:
        """A digest of every example."""
        return [column.fingerprint(self.examples) for column in self._columns]

    def batches(self, epoch: tf.Tensor) -> tf.data.Dataset:
        return parts_dataset(self._planned, epoch).flat_map(unconverted(self._collate))

    def places(self, rows: int) -> list[np.ndarray]:
        return places_in(self.plan, self._lengths)

    def _planned(self, epoch: int) -> list[np.ndarray]:
        """Runs of micro-batches of one size, which are collated in one call.

        Each is their number and size, their examples, and those of a padded global batch.
        """
        order = np.arange(self.examples)
        if self.seed is not None and epoch != IN_ORDER:
            order = shuffled(self.examples, self.seed, int(epoch))
        planned = self.plan.epoch(order, self._lengths)
        if self._lengths.any():
            return [np.concatenate([[1, len(part)], part, batch]) for batch, part in planned]
        runs, values = [], sum(math.prod(x or 1 for x in each.shape) for each in self._columns)
        for size, alike in itertools.groupby((part for _, part in planned), len):
            most = max(_VALUES_AT_ONCE // max(size * values, 1), 1)
            while parts := list(itertools.islice(alike, most)):
                runs.append(np.concatenate([[len(parts), size], *parts]))
        return runs

    def _collate(self, planned: tf.Tensor) -> tf.data.Dataset:
        columns, plan = self._columns, self.plan

        def collate(planned: np.ndarray) -> list[np.ndarray] | np.ndarray:
            examples, batch = np.split(planned[2:], [planned[0] * planned[1]])
            arrays = [column.collate(examples, batch) for column in columns]
            arrays = [array.reshape(*planned[:2], *array.shape[1:]) for array in arrays]
            return arrays if len(arrays) > 1 else arrays[0]

        # As in Keras, a size that never changes is static, which spares a graph much of its work.
        rows, *others = set(map(len, plan.step(np.zeros(plan.global_batch_size))))
        is_static = not (others or self.examples % plan.global_batch_size)
        dtypes = [tf.as_dtype(column.dtype) for column in columns]
        tensors = tf.numpy_function(collate, [planned], dtypes)
        for tensor, column in zip(tensors, columns):
            tensor.set_shape([None, rows if is_static else None, *column.shape])
        run = tf.nest.pack_sequence_as(self._structure, tensors)
        return tf.data.Dataset.from_tensor_slices(run)


def _as_columns(data: Any, examples: int | None) -> object:
    if isinstance(data, dict):
        return {name: _as_columns(value, examples) for name, value in data.items()}
    if isinstance(data, tuple) or (_may_be_inputs(data) and len(data[0]) == examples != len(data)):
        members = [_as_columns(value, examples) for value in data]
        return type(data)(*members) if hasattr(data, "_fields") else tuple(members)
    if isinstance(data, tf.RaggedTensor):
        data = list(data.numpy())
    return Column(data)


def _may_be_inputs(data: object) -> bool:
    """Keras takes a list of arrays for several inputs, whereas here a list holds examples."""
    return (
        isinstance(data, list)
        and all(len(getattr(member, "shape", ())) for member in data)
        and len({member.shape[0] for member in data}) == 1
    )


def _example_count(data: Any, batch_size: int) -> int | None:
    """What the columns say that cannot be a list of inputs, if there are any."""
    columns = [data]
    while any(isinstance(column, (tuple, dict)) for column in columns):
        columns = [
            member
            for x in columns
            for member in (
                x.values() if isinstance(x, dict) else x if isinstance(x, tuple) else [x]
            )
        ]
    for column in columns:
        if not _may_be_inputs(column):
            return len(column) if isinstance(column, list) or np.ndim(column) else None
    for column in columns:
        if len(column) <= _MOST_INPUTS and len(column) < min(len(column[0]), batch_size):
            raise HvdRasaError(
                f"shard() cannot tell whether a list of {len(column)} arrays with {len(column[0])} "
                "rows each holds inputs or examples. Use a tuple for inputs, or one array for "
                "examples."
            )
    return None


class Batches(Source):
    def __init__(self, sequence: keras.utils.Sequence, plan: EpochPlan, seed: int | None) -> None:
        super().__init__(plan, seed)
        self._sequence, self._items = sequence, _length_of(sequence)
        sampled = sorted({0, 1 % self._items, self._items - 1})
        samples = [_columns(sequence[item]) for item in sampled]
        self._outline = tf.nest.map_structure(lambda _: None, samples[0])
        self._rows, last = (len(tf.nest.flatten(samples[n])[0]) for n in (0, -1))
        self.examples: int = (self._items - 1) * self._rows + min(last, self._rows)
        self.fingerprint = f"batches of {self._rows}"
        self._specs = [_spec_of(*column) for column in zip(*map(tf.nest.flatten, samples))]
        for item, sample in zip(sampled, samples):
            self._checked(item, sample)
        self._ended = 0  # The epochs whose end the sequence has been told of.
        self._workers = max(getattr(sequence, "workers", 1), 1)
        # Neighbouring micro-batches often come from one item.
        self._load = functools.lru_cache(self._workers + 1)(
            lambda item: self._checked(item, _columns(sequence[item]))
        )

    def contents(self) -> list[str]:
        return []  # Augmentation would give other contents in every run.

    def batches(self, epoch: tf.Tensor) -> tf.data.Dataset:
        parts = parts_dataset(self._planned, epoch)
        return parts.map(unconverted(self._collate), self._workers, deterministic=True).prefetch(1)

    def _planned(self, epoch: int) -> list[np.ndarray]:
        """Shuffles the items, as Keras does. A short one stays last, to keep the others aligned."""
        order, whole = np.arange(self.examples), self.examples // self._rows
        if epoch != IN_ORDER:
            self._turn_to(int(epoch))
            if self.seed is not None:
                starts = shuffled(whole, self.seed, int(epoch)) * self._rows
                order[: whole * self._rows] = (starts[:, None] + np.arange(self._rows)).ravel()
        self._load.cache_clear()
        if self.plan.ranks > 1:
            self.note_first_batch(int(epoch), list(map(_all_of, self._load(0))))
        return [part for _, part in self.plan.epoch(order, np.zeros(self.examples, np.int64))]

    def _turn_to(self, epoch: int) -> None:
        """Ends every earlier epoch, so that a resumed run finds the sequence in the same state."""
        while self._ended < epoch:
            with _drawing_alike(self.seed or 0, self._ended, 0):
                self._sequence.on_epoch_end()
            self._ended += 1
        if hasattr(self._sequence, "on_epoch_begin"):
            with _drawing_alike(self.seed or 0, epoch, 1):
                self._sequence.on_epoch_begin()

    def _checked(self, item: int, batch: object) -> list[Column]:
        columns = tf.nest.flatten(batch)
        rows = min(self._rows, self.examples - item * self._rows)
        for column, spec in zip(columns, self._specs):
            shape = [len(column), *column.shape]
            if len(column) != rows or not spec.shape.is_compatible_with(shape):
                raise HvdRasaError(
                    f"Batch {item} of the Sequence has the shape {shape}, where shard() expects "
                    f"{[rows, *spec.shape[1:]]}. All batches but the last must be of one size, and "
                    "a length that varies must do so among the first two batches and the last."
                )
        return columns

    def _collate(self, examples: tf.Tensor) -> object:
        def collate(examples: np.ndarray) -> list[np.ndarray] | np.ndarray:
            items, rows = np.divmod(examples, self._rows)
            pieces = [
                [column.collate(rows[items == item]) for column in self._load(item)]
                for item in dict.fromkeys(items.tolist() or [0])
            ]
            arrays = [
                _joined(parts).astype(spec.dtype.as_numpy_dtype, copy=False)
                for spec, *parts in zip(self._specs, *pieces)
            ]
            return arrays if len(arrays) > 1 else arrays[0]

        tensors = tf.numpy_function(collate, [examples], [spec.dtype for spec in self._specs])
        for tensor, spec in zip(tensors, self._specs):
            tensor.set_shape(spec.shape)
        return tf.nest.pack_sequence_as(self._outline, tensors)


def _length_of(sequence: keras.utils.Sequence) -> int:
    items = sequence.num_batches if hasattr(type(sequence), "num_batches") else len(sequence)
    if not items:
        raise HvdRasaError("shard() needs a Sequence that has a length of one batch or more.")
    return int(items)


def _columns(item: object) -> object:
    """In a batch, a list of arrays holds several inputs, as it does for Keras."""
    if isinstance(item, dict):
        return {name: _columns(value) for name, value in item.items()}
    if isinstance(item, tuple) or (
        isinstance(item, list) and any(len(getattr(member, "shape", ())) for member in item)
    ):
        return tuple(_columns(member) for member in item if member is not None)
    return Column(item)


def _all_of(column: Column) -> np.ndarray:
    return column.collate(np.arange(len(column)))


def _spec_of(*samples: Column) -> tf.TensorSpec:
    sizes = zip(*(sample.shape for sample in samples))
    shape = [each[0] if len(set(each)) == 1 else None for each in sizes]
    return tf.TensorSpec([None, *shape], tf.as_dtype(samples[0].dtype))


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    """Pads with zeros if the items were padded to different lengths."""
    if len({part.shape[1:] for part in parts}) == 1:
        return np.concatenate(parts)
    return _all_of(Column([row for part in parts for row in part]))


@contextlib.contextmanager
def _drawing_alike(*words: int) -> Iterator[None]:
    """A sequence often shuffles itself between epochs, and must do so alike on all ranks."""
    numpys, pythons, seed = np.random.get_state(), random.getstate(), int(key_of(*words)[0])
    np.random.seed(seed)
    random.seed(seed)
    try:
        yield
    finally:
        np.random.set_state(numpys)
        random.setstate(pythons)
