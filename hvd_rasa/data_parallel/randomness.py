"""Random draws as a function of a key, so that a micro-batch can be computed twice alike.

TensorFlow's stateful random operations are replaced by their stateless twins. That also makes a
resume exact, and gives ranks that share a seed different dropout.
"""

from __future__ import annotations

import functools
from typing import Callable, ContextManager

import numpy as np
import tensorflow as tf

from hvd_rasa.compat import KERAS_3, keras
from hvd_rasa.compat.graphs import random_ops, unconverted
from hvd_rasa.kernels.draws import FIRST, GOLDEN, SECOND
from hvd_rasa.util.patching import Patch, installed

Draw = Callable[..., tf.Tensor]
_STATELESS = {
    "random_uniform": tf.raw_ops.StatelessRandomUniform,
    "random_standard_normal": tf.raw_ops.StatelessRandomNormal,
    "truncated_normal": tf.raw_ops.StatelessTruncatedNormal,
}
_HIDDEN_STATE = ("Random", "TruncatedNormal", "ParameterizedTruncated", "Multinomial", "Rng")


def key_of(*words: int) -> np.ndarray:
    state = np.random.SeedSequence(words).generate_state(2)
    return (state >> 2).astype(np.int64)  # Keras cuts a seed to 31 bits, and draws count up.


def keyed_draws(next_seed: Callable[[], tf.Tensor], paused: Callable[[], bool]) -> list[Patch]:
    """Each draw takes a seed from `next_seed`. While `paused`, draws are TensorFlow's own."""

    def real(name: str, shape: tf.Tensor, dtype: tf.DType, *_: object, **__: object) -> tf.Tensor:
        return _STATELESS[name](shape=shape, seed=next_seed(), dtype=dtype)

    def whole(shape: tf.Tensor, minval: tf.Tensor, maxval: tf.Tensor, **_: object) -> tf.Tensor:
        # A short clip, or a micro-batch with no tokens, may leave nothing to draw from.
        limits = {"minval": minval, "maxval": tf.maximum(maxval, minval + 1)}
        return tf.raw_ops.StatelessRandomUniformInt(shape=shape, seed=next_seed(), **limits)

    def shuffle(value: tf.Tensor, **_: object) -> tf.Tensor:
        draws = real("random_uniform", tf.shape(value)[:1], tf.float32)
        return tf.gather(value, tf.argsort(draws))

    draws: dict[str, Draw] = {name: functools.partial(real, name) for name in _STATELESS}
    draws.update(random_uniform_int=whole, random_shuffle=shuffle)
    patches = [Patch(random_ops, name, _unless(paused, draw)) for name, draw in draws.items()]
    if KERAS_3:
        patches.append(
            Patch(keras.random.SeedGenerator, "next", _unless(paused, lambda *_, **__: next_seed()))
        )
    return patches


def _unless(paused: Callable[[], bool], draw: Draw) -> Draw:
    return lambda stock, *args, **kwargs: (stock if paused() else draw)(*args, **kwargs)


class Draws:
    """Keeps the key in a variable that each draw advances, so that draws differ in a loop too."""

    def __init__(self, paused: Callable[[], bool] = bool) -> None:
        self._paused = paused
        with tf.init_scope():
            self._key = tf.Variable([0, 0], dtype=tf.int64, trainable=False)

    @unconverted
    def keyed(self, key: tf.Tensor) -> ContextManager[None]:
        """For a block that is traced, or that runs eagerly."""
        self._key.assign(key)
        return installed(keyed_draws(self._next_seed, self._paused))

    def new_key(self) -> tf.Tensor:
        """For another `Draws`, after `keyed`. It shares no draw with this one."""
        return tf.random.stateless_uniform([2], self._next_seed(), 0, 1 << 30, tf.int64)

    def _next_seed(self) -> tf.Tensor:
        return tf.cast(self._key.assign_add([0, 1]), tf.int32)  # XLA takes no other seed.


def unkeyed_draws(function: tf.types.experimental.ConcreteFunction) -> list[str]:
    """The operations of a concrete function that draw from a state of their own."""
    graph = function.graph.as_graph_def()
    nodes = [*graph.node, *(node for inner in graph.library.function for node in inner.node_def)]
    return sorted({node.op for node in nodes if node.op.startswith(_HIDDEN_STATE)})


def hashed_uniform(shape: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """Floats from 0 up to 1. `seed` is two integers.

    XLA fuses these few operations into the dropout that uses them. TensorFlow's Philox generator
    takes kernels and memory of its own, and most of the time of a compilation.
    """
    key, use = tf.unstack(tf.cast(seed, tf.uint32))
    offset = _mixed(key + use * GOLDEN, key)
    rows, columns = tf.reduce_prod(shape[:-1]), tf.reduce_prod(shape[-1:])
    # The key comes in first, or TensorFlow would fold all the numbers into one large constant.
    starts = tf.cast(tf.range(rows) * columns, tf.uint32) + offset
    bits = _mixed(starts[:, None] + tf.cast(tf.range(columns), tf.uint32), offset * GOLDEN)
    top = tf.cast(tf.bitwise.right_shift(bits, 8), tf.int32)
    return tf.reshape(tf.cast(top, tf.float32) * 2.0**-24, shape)


def _mixed(bits: tf.Tensor, salt: tf.Tensor) -> tf.Tensor:
    def folded(x: tf.Tensor, shift: int) -> tf.Tensor:
        return tf.bitwise.bitwise_xor(x, tf.bitwise.right_shift(x, shift))

    return folded(folded(folded(bits, 16) * FIRST + salt, 13) * SECOND, 16)
