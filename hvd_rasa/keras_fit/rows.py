"""Counts, cuts and joins the rows of a batch: dense, ragged or sparse tensors, in any nesting."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np
import tensorflow as tf

from hvd_rasa.cluster.collectives.graph_calls import call_numpy
from hvd_rasa.cluster.ranks import size, world

_TENSORS = (tf.Tensor, tf.RaggedTensor, tf.SparseTensor)


def has_rows(thing: Any) -> bool:
    return isinstance(thing, _TENSORS) and thing.shape.rank != 0


def count_rows(batch: object) -> tf.Tensor:
    """As int32, which stays on the host."""
    first = next(filter(has_rows, tf.nest.flatten(batch)), None)
    if isinstance(first, tf.RaggedTensor):
        return first.nrows(tf.int32)
    return tf.constant(1) if first is None else tf.shape(first)[0]


def part_of(count: tf.Tensor, parts: int | tf.Tensor, number: int | tf.Tensor) -> list[tf.Tensor]:
    """The start and the length of one of the parts that `np.array_split` makes."""
    each, more = count // parts, count % parts
    start, end = (x * each + tf.minimum(x, more) for x in (number, number + 1))
    return [start, end - start]


def cut(batch: object, start: int | tf.Tensor, length: int | tf.Tensor) -> Any:
    def of(tensor: Any) -> Any:
        if isinstance(tensor, tf.SparseTensor):
            first = tf.one_hot(0, tensor.shape.rank, tf.cast(start, tf.int64), dtype=tf.int64)
            part = tf.sparse.slice(tensor, first, _with_rows(tensor, length))
            return _shaped(part, tensor)
        return _shaped(tensor[start : start + length], tensor) if has_rows(tensor) else tensor

    return tf.nest.map_structure(of, batch)


def cut_or_filler(batch: object, start: tf.Tensor, length: tf.Tensor) -> Any:
    """Many layers and losses fail on no rows, so a part that has none is given the last row."""
    return cut(batch, tf.minimum(start, count_rows(batch) - 1), tf.maximum(length, 1))


def with_a_row(batch: object) -> Any:
    """Gives an empty batch one row of zeros."""
    missing = 1 - tf.minimum(count_rows(batch), 1)  # A GPU would do a cast, and send it back.

    def of(tensor: Any) -> Any:
        if isinstance(tensor, tf.SparseTensor):
            shape = _with_rows(tensor, count_rows(tensor) + missing)
            return _shaped(tf.SparseTensor(tensor.indices, tensor.values, shape), tensor)
        if isinstance(tensor, tf.RaggedTensor):
            splits = tf.pad(tensor.row_splits, [[0, missing]])
            return _shaped(tf.RaggedTensor.from_row_splits(tensor.values, splits, False), tensor)
        return _shaped(padded(tensor, 0, missing), tensor) if has_rows(tensor) else tensor

    return tf.nest.map_structure(of, batch)


def padded(tensor: tf.Tensor, before: int | tf.Tensor, after: int | tf.Tensor) -> tf.Tensor:
    gaps = tf.pad([[before, after]], [[0, tf.rank(tensor) - 1], [0, 0]])
    return tf.pad(tensor, gaps, constant_values=tf.zeros([], tensor.dtype))


def joined(batches: Sequence[object]) -> Any:
    """Parts of different lengths are padded with zeros to the longest."""

    def of(*parts: Any) -> Any:
        first = parts[0]
        if isinstance(first, tf.SparseTensor):
            return _shaped(tf.sparse.concat(0, list(parts), expand_nonconcat_dims=True), first)
        if not has_rows(first):
            return first
        if isinstance(first, tf.Tensor) and not first.shape[1:].is_fully_defined():
            longest = tf.reduce_max([tf.shape(x) * tf.sign(count_rows(x)) for x in parts], 0)
            shapes = [tf.concat([tf.shape(x)[:1], longest[1:]], 0) for x in parts]
            parts = tuple(map(_padded_to, parts, shapes))
        return _shaped(tf.concat(list(parts), 0), first)

    return tf.nest.map_structure(of, *batches)


def allgather_rows(batch: object) -> Any:
    """A collective. All ranks' rows, in rank order."""
    if size() == 1:
        return batch
    mine = components(batch)

    def exchange(*arrays: np.ndarray) -> list[np.ndarray]:
        return [x for theirs in world().allgather("gathering a batch", arrays) for x in theirs]

    found, count = call_numpy(exchange, mine, [x.dtype for x in mine] * size()), len(mine)
    by_rank = [assembled(batch, found[n * count : (n + 1) * count]) for n in range(size())]
    return tf.nest.map_structure(_shaped, joined(by_rank), batch)


def components(batch: object) -> list[tf.Tensor]:
    return [x for x in tf.nest.flatten(batch, expand_composites=True) if x is not None]


def assembled(like: object, parts: Sequence[tf.Tensor]) -> Any:
    """Undoes `components`, for a batch that may have other rows than `like`."""
    remaining = iter(parts)

    def part(old: tf.Tensor | None) -> tf.Tensor | None:
        if old is None:
            return None
        is_static = not tf.executing_eagerly() and old.shape.rank
        return tf.ensure_shape(next(remaining), [None, *old.shape[1:]] if is_static else None)

    return tf.nest.map_structure(part, like, expand_composites=True)


def _padded_to(tensor: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
    tensor = tf.slice(tensor, tf.zeros_like(shape), tf.minimum(shape, tf.shape(tensor)))
    gaps = tf.stack([tf.zeros_like(shape), shape - tf.shape(tensor)], 1)
    return tf.pad(tensor, gaps, constant_values=tf.zeros([], tensor.dtype))


def _with_rows(tensor: tf.SparseTensor, rows: int | tf.Tensor) -> tf.Tensor:
    return tf.concat([[tf.cast(rows, tf.int64)], tensor.dense_shape[1:]], 0)


def _shaped(tensor: Any, like: Any) -> Any:
    """Tells a graph again what it knew of the axes after the first."""
    if has_rows(like) and like.shape.rank and not tf.executing_eagerly():
        shape = [None, *like.shape[1:]]
        if isinstance(tensor, tf.RaggedTensor):
            tensor._set_shape(shape)
        else:
            tensor.set_shape(shape)
    return tensor
