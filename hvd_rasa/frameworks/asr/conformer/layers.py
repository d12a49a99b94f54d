"""Layers on matrices with a row for each frame. Their gradients make few passes over memory."""

from __future__ import annotations

from typing import Callable, NamedTuple, Sequence, TypeVar

import keras
import tensorflow as tf

from hvd_rasa.data_parallel import randomness
from hvd_rasa.data_parallel.batch_norm import whole_batch_gradient, whole_batch_moments

Backward = Callable[..., object]
Pair = Sequence[tf.Tensor]  # A kernel and a bias, or a scale and a shift.
Nest = TypeVar("Nest")
_LEVELS = 1 << 16


class Moments(NamedTuple):
    count: tf.Tensor
    mean: tf.Tensor
    spread: tf.Tensor  # The sum of squares about the mean.


class FrameDropout:
    """Each draw has 16 bits, so the rate is rounded to a multiple of 1/65,536."""

    def __init__(self, rate: float, seed: tf.Tensor, xla: bool) -> None:
        """`seed` is two int64. The draws use its second number and those that follow."""
        self._dropped, self._seed, self._xla = round(rate * _LEVELS), seed, xla
        self.scale = _LEVELS / (_LEVELS - self._dropped)

    def kept(self, like: tf.Tensor) -> tf.Tensor | None:
        """A mask, or None if all are kept."""
        if not self._dropped:
            return None
        seed, self._seed = self._seed, self._seed + [0, 1]
        if self._xla:
            draws = randomness.hashed_uniform(tf.shape(like), seed)
            return draws >= self._dropped / _LEVELS
        size, (key, stream) = tf.size(like), (seed[:1], seed * [0, 1])
        words = tf.raw_ops.StatelessRandomUniformFullIntV2(
            shape=[(size + 3) // 4],
            key=tf.bitcast(key, tf.uint64),
            counter=tf.bitcast(stream, tf.uint64),
            alg=tf.random.Algorithm.PHILOX.value,
            dtype=tf.int64,
        )
        draws = tf.reshape(tf.bitcast(words, tf.int16), [-1])[:size]
        kept = draws >= self._dropped - _LEVELS // 2
        return tf.ensure_shape(tf.reshape(kept, tf.shape(like)), like.shape)

    def of_dense(self, rows: tf.Tensor, weights: Pair, factor: float, gain: float = 1) -> tf.Tensor:
        """A dense layer on `gain * rows`, its dropout, and `factor`."""
        kernel, bias = weights
        factor *= self.scale
        outputs = dense(rows, (kernel * (factor * gain), bias * factor))
        return masked(outputs, self.kept(outputs))


def dense(rows: tf.Tensor, weights: Pair) -> tf.Tensor:
    """Axes of length one, and those of attention's heads, are merged."""
    kernel, bias = weights
    product = tf.matmul(rows, tf.reshape(kernel, [rows.shape[1], -1]))
    return tf.nn.bias_add(product, tf.reshape(bias, [-1]))


def finishing_gradients(inputs: Nest) -> Nest:
    """Returns `inputs`, and lets no gradient of theirs pass on until all are known.

    TensorFlow would put off the weights' gradients to the end, and hold all that they need.
    """

    @tf.custom_gradient
    def forward(*flat: tf.Tensor) -> tuple[Sequence[tf.Tensor], Backward]:
        return flat, lambda *gradients: tf.identity_n(gradients)

    return tf.nest.pack_sequence_as(inputs, forward(*tf.nest.flatten(inputs)))


def masked(rows: tf.Tensor, kept: tf.Tensor | None) -> tf.Tensor:
    def times_mask(values: tf.Tensor) -> tf.Tensor:
        with tf.control_dependencies([values]):  # Until then, the mask is held in bytes.
            return values * tf.cast(kept, tf.float32)

    return rows if kept is None else tf.custom_gradient(lambda x: (times_mask(x), times_mask))(rows)


def swish(rows: tf.Tensor, kept: tf.Tensor | None = None) -> tf.Tensor:
    @tf.custom_gradient
    def forward(x: tf.Tensor) -> tuple[tf.Tensor, Backward]:
        sigmoid = tf.sigmoid(x)
        ones = None if kept is None else tf.cast(kept, tf.float32)
        gate = sigmoid if ones is None else sigmoid * ones
        # Only the slope is held for the backward pass.
        slope = gate + tf.raw_ops.SigmoidGrad(y=sigmoid, dy=x if ones is None else x * ones)
        with tf.control_dependencies([slope]):
            return x * gate, lambda upstream: upstream * slope

    return forward(rows)


def layer_norm(rows: tf.Tensor, weights: Pair, epsilon: float) -> tf.Tensor:
    @tf.custom_gradient
    def forward(x: tf.Tensor, scale: tf.Tensor, shift: tf.Tensor) -> tuple[tf.Tensor, Backward]:
        centred = x - tf.reduce_mean(x, 1, keepdims=True)
        inverse = tf.math.rsqrt(tf.reduce_mean(tf.square(centred), 1, keepdims=True) + epsilon)
        normal = centred * inverse

        def backward(upstream: tf.Tensor) -> list[tf.Tensor]:
            product, weights = upstream * normal, scale[:, None] / x.shape[1]
            along, level = tf.matmul(product, weights), tf.matmul(upstream, weights)
            of_x = (upstream * scale - level - normal * along) * inverse
            return [of_x, tf.reduce_sum(product, 0), tf.reduce_sum(upstream, 0)]

        return tf.nn.bias_add(normal * scale, shift), backward

    return forward(rows, *weights)


def rescaled(rows: tf.Tensor, weights: Pair) -> tf.Tensor:
    return tf.nn.bias_add(rows * weights[0], weights[1])


def moments(rows: tf.Tensor, counts: tf.Tensor) -> Moments:
    """Each row counts as often as the column `counts` says."""
    count = tf.reduce_sum(counts)

    @tf.custom_gradient
    def forward(x: tf.Tensor) -> tuple[Pair, Backward]:
        mean = tf.math.divide_no_nan(tf.matmul(counts, x, True)[0], count)
        centred = tf.nn.bias_add(x, -mean)

        def backward(of_mean: tf.Tensor, of_spread: tf.Tensor) -> tf.Tensor:
            each = tf.math.divide_no_nan(of_mean, count)
            return rescaled(centred, (2 * of_spread, each)) * counts

        return (mean, tf.matmul(counts, tf.square(centred), True)[0]), backward

    return Moments(count, *forward(rows))


def depthwise(values: tf.Tensor, kernel: tf.Tensor, before: int, xla: bool) -> tf.Tensor:
    """Convolves [clip, frame, channel] over time, with `before` frames of zeros ahead of a clip."""
    taps, channels = kernel.shape[:2]
    after = taps - 1 - before

    def convolved(padded: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
        if xla:  # It fuses these into one loop, and its own grouped convolution is slow on a CPU.
            length = values.shape[1]
            return tf.add_n([padded[:, at : at + length] * weights[at] for at in range(taps)])
        given = {"input": padded[:, None], "filter": weights[None, ..., None], "strides": [1] * 4}
        return tf.raw_ops.DepthwiseConv2dNative(**given, padding="VALID")[:, 0]

    @tf.custom_gradient
    def forward(x: tf.Tensor, weights: tf.Tensor) -> tuple[tf.Tensor, Backward]:
        padded = tf.pad(x, [[0, 0], [before, after], [0, 0]])

        def backward(upstream: tf.Tensor) -> list[tf.Tensor]:
            of_x = convolved(tf.pad(upstream, [[0, 0], [after, before], [0, 0]]), weights[::-1])
            if xla:
                windows = (padded[:, at : at + x.shape[1]] for at in range(taps))
                return [of_x, tf.stack([tf.reduce_sum(w * upstream, [0, 1]) for w in windows])]
            # With the clips as further channels, the kernel's gradient is a convolution too, and
            # ten times as fast on a CPU as TensorFlow's own operation for it.
            both = (tf.transpose(each, [1, 0, 2]) for each in (padded, upstream))
            signal, window = (tf.reshape(each, [tf.shape(each)[0], -1]) for each in both)
            by_clip = tf.reshape(convolved(signal[None], window), [taps, -1, channels])
            return [of_x, tf.reduce_sum(by_clip, 1)]

        return convolved(padded, weights), backward

    return forward(values, tf.reshape(kernel, [taps, channels]))


class FrameNorm:
    """Stock's batch or layer norm, split so that the allreduce falls between compiled parts."""

    def __init__(self, layer: keras.layers.BatchNormalization | keras.layers.LayerNormalization):
        self._layer = layer
        self.is_by_batch = isinstance(layer, keras.layers.BatchNormalization)
        self._gamma, self._beta, *self._moving = (weight.value for weight in layer.weights)

    def needs_moments(self, training: bool) -> bool:
        return self.is_by_batch and training and self._layer.trainable

    def weights(self, mine: Moments | None) -> Pair:
        """The scale and the shift. With this rank's moments, it is a collective."""
        gamma, beta = map(tf.convert_to_tensor, (self._gamma, self._beta))
        if not self.is_by_batch:
            return gamma, beta
        mean, variance = self._moving if mine is None else self._whole_batch(mine)[:2]
        scale = gamma * tf.math.rsqrt(variance + self._layer.epsilon)
        return scale, beta - mean * scale

    def in_training(self, rows: tf.Tensor, counts: tf.Tensor) -> tf.Tensor:
        """A collective. All of a batch norm, with its gradient in closed form."""

        @tf.custom_gradient
        def forward(x: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor) -> tuple[tf.Tensor, Backward]:
            mean, variance, count = self._whole_batch(moments(tf.stop_gradient(x), counts))
            inverse = tf.math.rsqrt(variance + self._layer.epsilon)
            normal = tf.nn.bias_add(x, -mean) * inverse

            def backward(upstream: tf.Tensor) -> list[tf.Tensor]:
                of_weights = [tf.reduce_sum(each, 0) for each in (upstream * normal, upstream)]
                total = whole_batch_gradient(tf.concat(of_weights, 0))
                level = rescaled(normal, tf.split(tf.math.divide_no_nan(total, count), 2))
                return [(upstream - level * counts) * (gamma * inverse), *of_weights]

            return rescaled(normal, (gamma, beta)), backward

        return forward(rows, *map(tf.convert_to_tensor, (self._gamma, self._beta)))

    def _whole_batch(self, mine: Moments) -> Sequence[tf.Tensor]:
        """All ranks' mean, variance and count. It updates the moving statistics."""
        whole, momentum = whole_batch_moments(*mine), self._layer.momentum
        for moving, new in zip(self._moving, whole):
            moving.assign(moving * momentum + new * (1 - momentum), read_value=False)
        return whole

    def apply(self, rows: tf.Tensor, weights: Pair) -> tf.Tensor:
        if self.is_by_batch:
            return rescaled(rows, weights)
        return layer_norm(rows, weights, self._layer.epsilon)
