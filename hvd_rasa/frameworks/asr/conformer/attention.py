"""Stock's relative self-attention, with the positions projected once for all clips.

Stock's masks have three effects, which are kept. A real frame attends to padded ones too. A padded
frame gets the plain mean of all frames' values. And for a clip of L frames that is padded to T, the
distance from frame i to frame j is i - j - (T - L), and has no encoding if it is -L or less.
"""

from __future__ import annotations

from typing import Mapping, NamedTuple

import numpy as np
import tensorflow as tf

from hvd_rasa.frameworks.asr.conformer.layers import Backward, Pair, dense


class Context(NamedTuple):
    """What all blocks' attention shares. A static shape may hold more frames than stock's batch."""

    encodings: tf.Tensor  # By falling distance. The last row is zeros.
    distances: tf.Tensor  # See `distances_for`.
    attending: tf.Tensor  # As [clip, 1, frame, 1]: zero for a frame that gets the mean.
    within: tf.Tensor  # As [frame, 1]: one for the frames of stock's batch.
    barred: tf.Tensor | None  # Added to the scores.


def distances_for(lengths: np.ndarray, padded: int, room: int) -> np.ndarray:
    """For each clip, the row of the encodings that frames i and j read, at `room - 1 - i + j`."""
    columns = np.arange(2 * room)
    is_encoded = columns < 2 * lengths[:, None] - 1 + room - padded
    return np.where(is_encoded, columns + padded - lengths[:, None], 2 * room - 1)


def attend(rows: tf.Tensor, weights: Mapping[str, Pair], context: Context) -> tf.Tensor:
    """Takes and returns a row for each frame. The output layer is left to the caller."""
    _, heads, size = weights["query"][0].shape
    shape, factor = tf.shape(context.attending), size**-0.5
    query, key, value = (
        tf.transpose(
            tf.reshape(dense(rows, weights[name]), [shape[0], shape[2], heads, size]), [0, 2, 1, 3]
        )
        for name in ("query", "key", "value")
    )
    table = tf.reshape(dense(context.encodings, weights["position"]), [-1, size])
    position = tf.gather(table, context.distances[:, None] * heads + np.arange(heads)[:, None])
    by_content, by_position = ((query + bias[:, None]) * factor for bias in weights["biases"])
    scores = tf.matmul(by_content, key, transpose_b=True)
    scores += _skewed(tf.matmul(by_position, position, transpose_b=True))
    if context.barred is not None:
        scores += context.barred
    mixed = tf.matmul(tf.nn.softmax(scores), value)
    mean = tf.reduce_sum(value * (context.within / tf.reduce_sum(context.within)), 2, keepdims=True)
    mixed = mean + (mixed - mean) * context.attending
    return tf.reshape(tf.transpose(mixed, [0, 2, 1, 3]), [-1, heads * size])


@tf.custom_gradient
def _skewed(scores: tf.Tensor) -> tuple[tf.Tensor, Backward]:
    """From n rows of 2n columns, takes the n that start at column n - 1 - row."""
    clips, heads, n, _ = tf.unstack(tf.shape(scores))
    flat = tf.slice(tf.reshape(scores, [clips * heads, -1]), [0, n - 1], [-1, n * (2 * n - 1)])
    taken = tf.slice(tf.reshape(flat, [-1, 2 * n - 1]), [0, 0], [-1, n])

    def backward(upstream: tf.Tensor) -> tf.Tensor:
        wide = tf.pad(tf.reshape(upstream, [-1, n]), [[0, 0], [0, n - 1]])
        whole = tf.pad(tf.reshape(wide, [clips * heads, -1]), [[0, 0], [n - 1, 1]])
        return tf.reshape(whole, [clips, heads, n, 2 * n])

    return tf.reshape(taken, [clips, heads, n, n]), backward
