"""The operations of `models/ops.py` in TensorFlow, which differentiates them and may compile them.

No shape depends on the data, since that could not be compiled, and would make a GPU wait for the
host. Any array may instead end in filler, whose indices are -1 and whose numbers are zero. Indices
are int64, since TensorFlow keeps int32 tensors on the host.
"""

from __future__ import annotations

from types import SimpleNamespace
from typing import Callable, Mapping, NamedTuple, Sequence, Union

import numpy as np
import tensorflow as tf

from hvd_rasa.frameworks.rasa.engines import device_crf
from hvd_rasa.frameworks.rasa.engines.device_crf import Tagging
from hvd_rasa.frameworks.rasa.engines.weights import Origin, Weights
from hvd_rasa.frameworks.rasa.models.inputs import Queries, Sequences
from hvd_rasa.frameworks.rasa.models.ops import (
    Attention,
    Crf,
    Dense,
    Descent,
    Dropout,
    Norm,
    Table,
    Weight,
    frequencies,
)
from hvd_rasa.kernels.draws import FIRST, GOLDEN, MOST_HEADS, SECOND, threshold_of

Size = Union[int, tf.Tensor]  # A tensor is an int32 scalar on the host.
_Move = Callable[[tf.Tensor], tf.Tensor]
# The part of NumPy that the losses use.
MATHS = SimpleNamespace(
    **{
        name: getattr(tf.math, name)
        for name in ("abs", "exp", "log", "log1p", "maximum", "sign", "square")
    },
    any=tf.reduce_any,
    concatenate=tf.concat,
    max=tf.reduce_max,
    sum=tf.reduce_sum,
    where=tf.where,
)


class Entries(NamedTuple):
    """Stands for a `Lookup`."""

    table: Table
    slots: tf.Tensor  # For each row.
    rows: tf.Tensor
    columns: tf.Tensor
    values: tf.Tensor


class TraceSettings(NamedTuple):
    training: bool
    is_compiled: bool
    on_gpu: bool
    in_bfloat16: bool
    stays_masked: bool = False  # Whether nothing but their gradient changes the masked kernels.


class DeviceOps:
    maths = MATHS

    def __init__(self, weights: Weights, key: tf.Tensor, settings: TraceSettings) -> None:
        self._weights, self._key, self._settings = weights, tf.cast(key, tf.uint32), settings
        self._values: dict[Weight, tf.Tensor] = {}
        # For a table of which only some rows are differentiated: those, and where each row is.
        self.in_use: Mapping[Weight, tuple[tf.Tensor, tf.Tensor]] = {}
        self.taggings: dict[str, Tagging] = {}
        self.slopes: list[tuple[tf.Tensor, tf.Tensor]] = []  # Of the loss, by each of its inputs.

    def weight(self, row: Weight) -> tf.Tensor:
        if row not in self._values:
            parts = list(map(self._masked, self._weights.sources[row]))
            self._values[row] = tf.reshape(tf.concat(parts, axis=-1), row.shape)
        return self._values[row]

    def bits(self, use: int, slots: tf.Tensor, elements: tf.Tensor) -> tf.Tensor:
        """The draws of `kernels/draws.py`. The last two arguments are broadcast together."""
        key = self._key + np.uint32(use * SECOND & 0xFFFFFFFF)
        rows = _mixed(tf.cast(slots, tf.uint32) * GOLDEN + key)
        return _mixed(rows + tf.cast(elements, tf.uint32) * GOLDEN)

    def is_kept(self, dropout: Dropout, slots: tf.Tensor, elements: tf.Tensor) -> tf.Tensor:
        return self.bits(dropout.use, slots, elements) >= np.uint32(threshold_of(dropout.rate))

    def constant(self, rows: tf.Tensor) -> tf.Tensor:
        return rows

    def one_hot(self, indices: tf.Tensor, count: int) -> tf.Tensor:
        return tf.one_hot(indices, count)

    def look_up(self, lookup: Entries) -> tf.Tensor:
        table, slots, rows, columns, values = lookup
        if table.before and self._settings.training:
            values = tf.where(self.is_kept(table.before, take(slots, rows), columns), values, 0.0)
        if table.kernel in self.in_use:
            kernel, places = self.in_use[table.kernel]
            columns = take(places, columns)
        else:
            kernel = self.weight(table.kernel)
        count = size_of(slots)
        # XLA has no sparse product, and on a GPU its gradient would fetch a shape from the card.
        if self._settings.is_compiled or self._settings.on_gpu:
            y = self.add_up(take(kernel, columns) * values[:, None], rows, count)
        else:
            with tf.device("/cpu:0"):
                shape = tf.cast([count, size_of(kernel)], tf.int64)
            entries = tf.maximum(tf.stack([rows, columns], axis=1), 0)
            y = tf.sparse.sparse_dense_matmul(tf.SparseTensor(entries, values, shape), kernel)
        y = tf.nn.bias_add(
            tf.ensure_shape(y, [None, table.kernel.shape[1]]), self.weight(table.bias)
        )
        return self.dropout(y, table.after, slots)

    def dense(self, layer: Dense, x: tf.Tensor) -> tf.Tensor:
        return self.each_dense([layer], x)[0]

    def each_dense(self, layers: Sequence[Dense], x: tf.Tensor) -> list[tf.Tensor]:
        is_hidden = layers[0].kernel not in self._weights.embeddings
        dtype = tf.bfloat16 if self._settings.in_bfloat16 and is_hidden else tf.float32
        kernel = self.join([self.weight(layer.kernel) for layer in layers])
        y = tf.cast(tf.matmul(tf.cast(x, dtype), tf.cast(kernel, dtype)), tf.float32)
        parts = tf.split(y, [each.kernel.shape[1] for each in layers], 1) if layers[1:] else [y]
        return [self._biased(part, layer.bias) for part, layer in zip(parts, layers)]

    def norm(self, layer: Norm, x: tf.Tensor) -> tf.Tensor:
        def mean(values: tf.Tensor) -> tf.Tensor:
            return tf.reduce_sum(values, axis=1, keepdims=True) * (1 / x.shape[1])

        @tf.custom_gradient
        def normalised(x: tf.Tensor) -> tuple[tf.Tensor, _Move]:
            middle = mean(x)  # One kernel finds both means.
            scale = tf.math.rsqrt(tf.maximum(mean(x * x) - middle * middle, 0) + layer.epsilon)
            y = (x - middle) * scale
            return y, lambda dy: (dy - mean(dy) - y * mean(dy * y)) * scale

        return tf.nn.bias_add(normalised(x) * self.weight(layer.gamma), self.weight(layer.beta))

    def gelu(self, x: tf.Tensor, dropout: Dropout | None, slots: tf.Tensor) -> tf.Tensor:
        @tf.custom_gradient
        def smooth(x: tf.Tensor) -> tuple[tf.Tensor, _Move]:
            below = 0.5 + 0.5 * tf.math.erf(x * 0.70710678)
            return x * below, lambda dy: dy * (below + 0.39894228 * x * tf.exp(-0.5 * x * x))

        return self.dropout(smooth(x), dropout, slots)

    def dropout(
        self, x: tf.Tensor, dropout: Dropout | None, slots: tf.Tensor, plus: tf.Tensor | None = None
    ) -> tf.Tensor:
        if dropout and self._settings.training:
            is_kept = self.is_kept(dropout, slots[:, None], np.arange(x.shape[1], dtype=np.uint32))
            factors = tf.cast(is_kept, tf.float32) * (1 / (1 - dropout.rate))
            x = _linear(lambda x: x * factors, lambda dy: dy * factors, x)
        return x if plus is None else plus + x

    def positioned(self, x: tf.Tensor, positions: tf.Tensor) -> tf.Tensor:
        width = x.shape[1]
        angles = tf.cast(positions, tf.float32)[:, None] * frequencies(width)
        return x * width**0.5 + tf.where(np.arange(width) % 2 == 1, tf.cos(angles), tf.sin(angles))

    def attend(
        self,
        layer: Attention,
        queries: tf.Tensor,
        keys: tf.Tensor,
        within: Sequences,
        only: Queries | None,
    ) -> tf.Tensor:
        heads, units, grid = layer.heads, queries.shape[1], PaddedRows(within)
        depth, columns = units // heads, grid.columns
        keys, values = (grid.pad(half, heads) for half in tf.split(keys, 2, axis=1))
        if only:
            queries = tf.reshape(queries, [-1, heads, 1, depth])
            positions, slots = only.positions[:, None], only.slots[:, None]
        else:
            queries = grid.pad(queries, heads)
            positions, slots = columns[None], take(within.slots, grid.rows)
        logits, distances = (
            tf.matmul(queries, keys, transpose_b=True),
            columns - positions[:, :, None],
        )
        if relative := layer.relative_keys or layer.relative_values:
            near = tf.clip_by_value(distances, -layer.reach, layer.reach) + layer.reach
            buckets = tf.one_hot(near, relative.shape[1])[:, None]
        if layer.relative_keys:
            by_bucket = tf.matmul(queries, self.weight(layer.relative_keys), transpose_b=True)
            logits += tf.matmul(buckets, by_bucket[..., None])[..., 0]

        is_seen = (columns < within.visible[:, None, None])[:, None]
        if layer.is_causal:
            is_seen &= (distances <= 0)[:, None]
        if layer.dropout and self._settings.training:
            # Rasa applies this dropout to the logits. If it drops all, they count alike.
            pairs = columns * MOST_HEADS + np.arange(heads)[:, None, None]
            logits -= tf.where(
                self.is_kept(layer.dropout, slots[:, None, :, None], pairs), 0.0, 1e9 * depth**0.5
            )
        weights = tf.nn.softmax(logits * depth**-0.5 - tf.where(is_seen, 0.0, 1e18))
        mixed = tf.matmul(weights, values)
        if layer.relative_values:
            masses = tf.matmul(weights[..., None, :], buckets)[..., 0, :]
            mixed += tf.matmul(masses, self.weight(layer.relative_values))
        return tf.reshape(mixed, [-1, units]) if only else grid.pack(mixed)

    def likelihood(
        self, layer: Crf, logits: tf.Tensor, tags: tf.Tensor, within: Sequences
    ) -> tf.Tensor:
        grid = PaddedRows(within)
        padded = tf.squeeze(grid.pad(logits, 1), 1), take(tags, grid.rows), grid.rows >= 0
        return self.padded_likelihood(layer, *padded)[:, None]

    def padded_likelihood(
        self, layer: Crf, logits: tf.Tensor, tags: tf.Tensor, mask: tf.Tensor
    ) -> tf.Tensor:
        tagging = self.taggings[layer.name] = Tagging(
            logits, tags, mask, self.weight(layer.transitions)
        )
        return device_crf.log_likelihood(
            tagging, self._settings.is_compiled and self._settings.on_gpu
        )

    def gather(self, *sources: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
        return tf.add_n([take(x, indices) for x, indices in sources])

    def add_up(self, x: tf.Tensor, targets: tf.Tensor, count: Size) -> tf.Tensor:
        return add_up(x, targets, count)

    def add(self, a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
        return a + b

    def join(self, parts: Sequence[tf.Tensor]) -> tf.Tensor:
        return tf.concat(list(parts), axis=1) if parts[1:] else parts[0]

    def unit_length(self, x: tf.Tensor) -> tf.Tensor:
        return tf.math.l2_normalize(x, axis=1)

    def fixed(self, x: tf.Tensor) -> tf.Tensor:
        return tf.stop_gradient(x)

    def similarities(self, whole: tf.Tensor, left: tf.Tensor, right: tf.Tensor) -> Descent:
        pairs = tf.stack([left, right])

        @tf.custom_gradient
        def products(rows: tf.Tensor) -> tuple[tf.Tensor, _Move]:
            def gradient(slopes: tf.Tensor) -> tf.Tensor:
                others = _rows(rows, tf.stack([right, left])) * slopes[..., None]
                return tf.math.unsorted_segment_sum(others, pairs, size_of(rows))

            return tf.reduce_sum(_rows(rows, left) * _rows(rows, right), axis=-1), gradient

        return self._descent(products(whole))

    def read(self, whole: tf.Tensor, rows: tf.Tensor) -> Descent:
        return self._descent(take(whole, rows))

    def anywhere(self, flag: tf.Tensor) -> tf.Tensor:
        """Each rank computes all of the loss, which takes no longer than another collective."""
        return flag

    def _biased(self, y: tf.Tensor, bias: Weight | None) -> tf.Tensor:
        if not bias:
            return y
        if self._settings.is_compiled:  # For a sum, XLA would launch a kernel to repeat the bias.
            return y - tf.negative(self.weight(bias))
        return tf.nn.bias_add(y, self.weight(bias))

    def _masked(self, source: Origin) -> tf.Tensor:
        """Stock overwrites a kernel with its masked self. Masking a copy masks the gradient too."""
        if source.mask is None:
            return source.variable
        if self._settings.stays_masked:
            return _linear(tf.identity, lambda dy: dy * source.mask, source.variable.value())
        return source.variable * source.mask

    def _descent(self, values: tf.Tensor) -> Descent:
        return values, lambda slopes: self.slopes.append((values, slopes))


class PaddedRows:
    """Moves rows between sequences that lie end to end, and ones that are padded alike.

    No row goes to two places, so each move's gradient is the other move, and not a scatter.
    """

    def __init__(self, sequences: Sequences) -> None:
        self._sequences, self.columns = sequences, count_to(sequences.longest)
        is_real = self.columns < sequences.lengths[:, None]
        self.rows = tf.where(is_real, sequences.starts[:, None] + self.columns, np.int64(-1))

    def pad(self, rows: tf.Tensor, heads: int) -> tf.Tensor:
        """Gives sequences x heads x positions x features."""
        return _linear(lambda x: self._pad(x, heads), self._pack, rows)

    def pack(self, padded: tf.Tensor) -> tf.Tensor:
        return _linear(self._pack, lambda x: self._pad(x, padded.shape[1]), padded)

    def _pad(self, rows: tf.Tensor, heads: int) -> tf.Tensor:
        by_head = tf.reshape(rows, [-1, rows.shape[1] // heads])
        return _rows(by_head, self.rows[:, None] * heads + np.arange(heads)[:, None])

    def _pack(self, padded: tf.Tensor) -> tf.Tensor:
        _, heads, _, depth = padded.shape
        owners, positions = self._sequences.owners[:, None], self._sequences.positions[:, None]
        # The device counts the columns by itself, which saves an upload.
        width = padded.shape[2] or tf.reduce_sum(tf.ones_like(self.columns))
        places = (owners * heads + np.arange(heads)) * width + positions
        return tf.reshape(_rows(tf.reshape(padded, [-1, depth]), places), [-1, heads * depth])


def count_to(size: Size) -> tf.Tensor:
    if isinstance(size, int):
        return tf.constant(np.arange(size))
    with tf.device("/cpu:0"):  # `tf.range` reads its limit on the host.
        limit = tf.cast(size, tf.int64)
    return tf.range(limit)


def size_of(tensor: tf.Tensor) -> Size:
    return tf.shape(tensor)[0] if tensor.shape[0] is None else tensor.shape[0]


def take(values: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    """`tf.gather`, but with zeros for a negative index, and a gradient that needs no download."""
    if not values.dtype.is_floating:
        return _rows(values, indices)
    count = size_of(values)
    return _linear(
        lambda x: _rows(x, indices),
        lambda dy: tf.math.unsorted_segment_sum(dy, indices, count),
        values,
    )


def add_up(rows: tf.Tensor, targets: tf.Tensor, count: Size) -> tf.Tensor:
    return _linear(
        lambda x: tf.math.unsorted_segment_sum(x, targets, count),
        lambda dy: _rows(dy, targets),
        rows,
    )


def _rows(values: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    is_real = indices >= 0
    for _ in values.shape[1:]:
        is_real = is_real[..., None]
    return tf.gather(values, tf.maximum(indices, 0)) * tf.cast(is_real, values.dtype)


def _linear(move: _Move, back: _Move, tensor: tf.Tensor) -> tf.Tensor:
    """`move(tensor)`, whose gradient is `back`."""

    @tf.custom_gradient
    def moved(values: tf.Tensor) -> tuple[tf.Tensor, _Move]:
        result = move(values)
        return result, lambda dy: back(tf.ensure_shape(tf.convert_to_tensor(dy), result.shape))

    return moved(tensor)


def _mixed(bits: tf.Tensor) -> tf.Tensor:
    def folded(x: tf.Tensor, shift: int) -> tf.Tensor:
        return tf.bitwise.bitwise_xor(x, tf.bitwise.right_shift(x, shift))

    return folded(folded(folded(bits, 16) * FIRST, 13) * SECOND, 16)
