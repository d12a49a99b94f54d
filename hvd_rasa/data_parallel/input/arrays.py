"""Shards examples that are held in memory."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from hvd_rasa.batching.columns import Column
from hvd_rasa.batching.epochs import EpochPlan, shuffled
from hvd_rasa.compat.graphs import unconverted
from hvd_rasa.data_parallel.input.source import IN_ORDER, Source, parts_dataset, places_in
from hvd_rasa.errors import HvdRasaError

_MOST_INPUTS = 8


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
        return parts_dataset(self._planned, epoch).map(unconverted(self._collate))

    def places(self, rows: int) -> list[np.ndarray]:
        return places_in(self.plan, self._lengths)

    def _planned(self, epoch: int) -> list[np.ndarray]:
        """Each part is its length, its examples, and those of its global batch if it is padded."""
        order = np.arange(self.examples)
        if self.seed is not None and epoch != IN_ORDER:
            order = shuffled(self.examples, self.seed, int(epoch))
        return [
            np.concatenate([[len(part)], part, batch if self._lengths.any() else batch[:0]])
            for batch, part in self.plan.epoch(order, self._lengths)
        ]

    def _collate(self, planned: tf.Tensor) -> object:
        columns = self._columns

        def collate(planned: np.ndarray) -> list[np.ndarray] | np.ndarray:
            examples, batch = np.split(planned[1:], planned[:1])
            arrays = [column.collate(examples, batch) for column in columns]
            return arrays if len(arrays) > 1 else arrays[0]

        dtypes = [tf.as_dtype(column.dtype) for column in columns]
        tensors = tf.numpy_function(collate, [planned], dtypes)
        for tensor, column in zip(tensors, columns):
            tensor.set_shape([None, *column.shape])
        return tf.nest.pack_sequence_as(self._structure, tensors)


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
