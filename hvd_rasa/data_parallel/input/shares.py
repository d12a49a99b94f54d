"""A rank's share of a global batch: how it is made from `shard`'s micro-batches, cut and joined.

Each of Keras's steps is one global batch. Every rank makes every step, on its whole share, which
may be empty, so whatever counts steps sees what it would in one process. A batch is dense, ragged
or sparse tensors, in any nesting.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple, Sequence

import numpy as np
import tensorflow as tf

from hvd_rasa.cluster.collectives.graph_calls import call_numpy
from hvd_rasa.cluster.ranks import size, world
from hvd_rasa.compat.graphs import unconverted
from hvd_rasa.data_parallel.input.shard import Sharding, sharding_of
from hvd_rasa.util.patching import attach

_ATTRIBUTE = "_hvd_rasa_division"
_TENSORS = (tf.Tensor, tf.RaggedTensor, tf.SparseTensor)


class Division(NamedTuple):
    """How a step finds its global batch divided."""

    micro_batches: int
    local_statistics: bool
    # Empty shares follow the data for ever, and the first step that has no other ends the epoch.
    is_endless: bool = False
    # For `train_on_batch`, where each call is given one micro-batch, and not a whole share.
    is_piecemeal: bool = False


def division_of(data: object) -> Division | None:
    """Of what `in_shares` has returned."""
    return getattr(data, _ATTRIBUTE, None)


def in_shares(data: tf.data.Dataset, steps: int | None) -> tuple[tf.data.Dataset, int | None]:
    """A collective, if `data` is from `shard`. Also returns the `steps` that all ranks make."""
    sharding = sharding_of(data)
    if not sharding or division_of(data) or world().size == sharding.micro_batches == 1:
        return data, steps
    passes = sharding.micro_batches
    data, count = _with_short_batches_filled(data, sharding)
    counts, limits = zip(*world().allgather("counting batches", (count, steps or 0)))
    is_endless = tf.data.UNKNOWN_CARDINALITY in counts
    length = math.ceil(max(counts) / passes) if min(counts) >= 0 else None
    if is_endless or (length and count < length * passes):
        data = _followed_by_empty_ones(data)
    if passes > 1:
        data = data.window(passes).map(unconverted(lambda *x: _as_one(x, data, passes)))
    if length is not None:
        data = data.take(length).apply(tf.data.experimental.assert_cardinality(length))
    elif is_endless:  # Keras must take its length to be unknown, and not infinite.
        data = data.take_while(unconverted(lambda *_: True))
    data = data.with_options(tf.data.Options())  # The user's own dataset gets no attribute.
    attach(data, _ATTRIBUTE, Division(passes, sharding.local_statistics, is_endless))
    return data, min(max(limits), length or max(limits)) or None


def _with_short_batches_filled(
    data: tf.data.Dataset, sharding: Sharding
) -> tuple[tf.data.Dataset, int]:
    """An epoch's last batch may give this rank too few micro-batches. Also counts them."""
    source, count = sharding.source, int(data.cardinality())
    if source.examples is None:
        return data, count
    mine = source.plan.count(source.examples)
    missing = math.ceil(source.examples / source.plan.global_batch_size) * sharding.micro_batches
    missing -= mine
    if not missing or 0 <= count <= mine:
        return data, count

    def filled(number: tf.Tensor, batch: object) -> tf.data.Dataset:
        more = tf.where(number % mine == mine - 1, missing, 0)
        rows = tf.data.Dataset.range(1 + tf.cast(more, tf.int64))
        return rows.map(lambda n: cut(batch, 0, tf.where(n == 0, count_rows(batch), 0)))

    total = count + count // mine * missing if count > 0 else count
    return data.enumerate().flat_map(unconverted(filled)), total


def _followed_by_empty_ones(data: tf.data.Dataset) -> tf.data.Dataset:
    """These keep the shape of the last real batch, since a model may need a certain length."""

    def carry(last: tuple[tf.Tensor, ...], batch: object) -> tuple[object, object]:
        """TensorFlow 2.12 takes only dense tensors for a state."""
        parts = tf.cond(count_rows(batch) > 0, lambda: components(batch), lambda: list(last))
        batch = assembled(batch, parts)
        return tuple(components(cut(batch, 0, 0))), batch

    empty = tf.nest.map_structure(_empty, data.element_spec)
    endless = data.concatenate(tf.data.Dataset.from_tensors(empty).repeat())
    return endless.scan(tuple(components(empty)), unconverted(carry))


def _empty(spec: tf.TypeSpec) -> object:
    if not hasattr(spec, "shape"):  # It stands for None.
        return None
    shape = [length or 1 for length in spec.shape]
    zeros = tf.zeros([0, *shape[1:]] if shape else [], spec.dtype)
    if isinstance(spec, tf.RaggedTensorSpec):
        options = {"ragged_rank": spec.ragged_rank, "row_splits_dtype": spec.row_splits_dtype}
        return tf.RaggedTensor.from_tensor(zeros, **options)
    return tf.sparse.from_dense(zeros) if isinstance(spec, tf.SparseTensorSpec) else zeros


def _as_one(windows: tuple[object, ...], data: tf.data.Dataset, passes: int) -> object:
    def join(window: tf.data.Dataset) -> object:
        return joined([window.skip(n).take(1).get_single_element() for n in range(passes)])

    return tf.nest.pack_sequence_as(data.element_spec, list(map(join, tf.nest.flatten(windows))))


def has_rows(thing: Any) -> bool:
    return isinstance(thing, _TENSORS) and thing.shape.rank != 0


def count_rows(batch: object) -> tf.Tensor:
    """As int32, which stays on the host. It is a constant where tracing knows it."""
    first = next(filter(has_rows, tf.nest.flatten(batch)), None)
    if isinstance(first, tf.RaggedTensor):
        return first.nrows(tf.int32)
    known = 1 if first is None else first.shape[0]
    return tf.shape(first)[0] if known is None else tf.constant(known)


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
    if tf.get_static_value(count_rows(batch)):
        return batch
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
