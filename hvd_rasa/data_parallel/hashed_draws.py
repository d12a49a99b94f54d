"""Uniform draws as a hash of each element's number, for a compiled step.

XLA fuses these few operations into the dropout that uses them. TensorFlow's Philox generator takes
kernels and memory of its own, and most of the time of a compilation.
"""

from __future__ import annotations

import tensorflow as tf

# The golden ratio in 32 bits, and the multipliers of MurmurHash3's finaliser.
_GOLDEN, _FIRST, _SECOND = 0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35


def uniform(shape: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """Floats from 0 up to 1. `seed` is two integers."""
    key, use = tf.unstack(tf.cast(seed, tf.uint32))
    offset = _mixed(key + use * _GOLDEN, key)
    rows, columns = tf.reduce_prod(shape[:-1]), tf.reduce_prod(shape[-1:])
    # The key comes in first, or TensorFlow would fold all the numbers into one large constant.
    starts = tf.cast(tf.range(rows) * columns, tf.uint32) + offset
    bits = _mixed(starts[:, None] + tf.cast(tf.range(columns), tf.uint32), offset * _GOLDEN)
    top = tf.cast(tf.bitwise.right_shift(bits, 8), tf.int32)
    return tf.reshape(tf.cast(top, tf.float32) * 2.0**-24, shape)


def _mixed(bits: tf.Tensor, salt: tf.Tensor) -> tf.Tensor:
    def folded(x: tf.Tensor, shift: int) -> tf.Tensor:
        return tf.bitwise.bitwise_xor(x, tf.bitwise.right_shift(x, shift))

    return folded(folded(folded(bits, 16) * _FIRST + salt, 13) * _SECOND, 16)
