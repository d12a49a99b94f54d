"""Shards a Keras `Sequence` or `PyDataset`, whose items are batches.

A rank's share of a global batch is a run of consecutive rows, so it loads few of the items.
"""

from __future__ import annotations

import contextlib
import functools
import random
from typing import Iterator

import numpy as np
import tensorflow as tf

from hvd_rasa.batching.columns import Column
from hvd_rasa.batching.epochs import EpochPlan, shuffled
from hvd_rasa.compat.graphs import unconverted
from hvd_rasa.compat.version import keras
from hvd_rasa.data_parallel.input.source import IN_ORDER, Source, parts_dataset
from hvd_rasa.data_parallel.randomness import key_of
from hvd_rasa.errors import HvdRasaError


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
