"""Regroups the micro-batches of `shard`, so that each of Keras's steps is one global batch.

Every rank then makes every step, on its whole share of that batch, which may be empty. Whatever
counts steps sees what it would in one process: the step's own state, callbacks, `steps_per_epoch`.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import tensorflow as tf

from hvd_rasa.cluster.ranks import world
from hvd_rasa.compat.graphs import unconverted
from hvd_rasa.data_parallel.input.shard import Sharding, sharding_of
from hvd_rasa.keras_fit.rows import assembled, components, count_rows, cut, joined
from hvd_rasa.util.patching import attach

_ATTRIBUTE = "_hvd_rasa_division"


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
