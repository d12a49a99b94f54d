"""A Transformer language model as a list of unbuilt Keras layers, with tied embeddings."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

keras: Any = tf.keras


class Embed(keras.layers.Layer):
    """Tokens and their positions. Token 0 is padding."""

    def __init__(self, vocabulary: int, width: int, longest: int, **options: Any) -> None:
        super().__init__(**options)
        start = {"embeddings_initializer": keras.initializers.RandomNormal(stddev=width**-0.5)}
        self.tokens = keras.layers.Embedding(vocabulary, width, **start)
        self.positions = keras.layers.Embedding(longest, width)

    def call(self, ids: tf.Tensor) -> tf.Tensor:
        return self.tokens(ids) + self.positions(tf.range(tf.shape(ids)[1]))

    def compute_mask(self, ids: tf.Tensor, mask: Any = None) -> tf.Tensor:
        return keras.ops.not_equal(ids, 0) if hasattr(keras, "ops") else ids != 0


class Block(keras.layers.Layer):
    def __init__(self, width: int, heads: int, dropout: float, **options: Any) -> None:
        super().__init__(**options)
        self.supports_masking = True
        self.width, self.heads = width, heads
        self.norms = [keras.layers.LayerNormalization(epsilon=1e-4) for _ in range(2)]
        self.project, self.combine = keras.layers.Dense(3 * width), keras.layers.Dense(width)
        self.widen, self.narrow = keras.layers.Dense(4 * width, "relu"), keras.layers.Dense(width)
        self.drop = keras.layers.Dropout(dropout)

    def call(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        x += self.drop(self.attend(self.norms[0](x)), training=training)
        return x + self.drop(self.narrow(self.widen(self.norms[1](x))), training=training)

    def attend(self, x: tf.Tensor) -> tf.Tensor:
        """A token sees only earlier ones, so none sees the padding at the end."""
        rows, length, size = tf.shape(x)[0], tf.shape(x)[1], self.width // self.heads
        parts = tf.reshape(self.project(x), [rows, length, 3, self.heads, size])
        query, key, value = tf.unstack(tf.transpose(parts, [2, 0, 3, 1, 4]))
        later = 1 - tf.linalg.band_part(tf.ones([length, length]), -1, 0)
        shares = tf.nn.softmax(tf.matmul(query * size**-0.5, key, transpose_b=True) - 1e9 * later)
        mixed = tf.transpose(shares @ value, [0, 2, 1, 3])
        return self.combine(tf.reshape(mixed, [rows, length, self.width]))


class Logits(keras.layers.Layer):
    def __init__(self, tokens: Any, **options: Any) -> None:
        super().__init__(**options)
        self.supports_masking = True
        self.tokens, self.norm = tokens, keras.layers.LayerNormalization(epsilon=1e-4)

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return tf.einsum("btw,vw->btv", self.norm(x), self.tokens.embeddings)


def transformer(
    vocabulary: int, width: int, blocks: int, longest: int, dropout: float = 0.0
) -> list[Any]:
    embed = Embed(vocabulary, width, longest)
    middle = [Block(width, max(2, width // 64), dropout) for _ in range(blocks)]
    return [embed, *middle, Logits(embed.tokens)]
