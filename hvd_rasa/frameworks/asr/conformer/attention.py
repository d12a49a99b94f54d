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

# All of n queries need 2n distances, and a tile of h queries only n + h.
_TILES = 4


class Context(NamedTuple):
    """What all blocks' attention shares. A static shape may hold more frames than stock's batch."""

    encodings: tf.Tensor  # By falling distance. The last row is zeros.
    distances: tf.Tensor  # See `distances_for`.
    attending: tf.Tensor  # As [clip, 1, frame, 1]: zero for a frame that gets the mean.
    within: tf.Tensor  # As [frame, 1]: one for the frames of stock's batch.
    barred: tf.Tensor | None  # Added to the scores.


def distances_for(lengths: np.ndarray, padded: int, room: int) -> np.ndarray:
    """For each clip and tile, the rows of the encodings that its queries need.

    A tile's query i and the key j read the row that is listed at `height - 1 - i + j`.
    """
    height = -(-room // _TILES)
    columns = room - height * np.arange(1, _TILES + 1)[:, None] + np.arange(room + height)
    lengths = lengths[:, None, None]
    is_encoded = (columns >= 0) & (columns < 2 * lengths - 1 + room - padded)
    return np.where(is_encoded, columns + padded - lengths, 2 * room - 1)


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
    places = context.distances[:, None] * heads + np.arange(heads)[:, None, None]
    by_content, by_position = ((query + bias[:, None]) * factor for bias in weights["biases"])
    scores = tf.matmul(by_content, key, transpose_b=True)
    scores += _position_scores(by_position, table, places)
    if context.barred is not None:
        scores += context.barred
    mixed = tf.matmul(tf.nn.softmax(scores), value)
    mean = tf.reduce_sum(value * (context.within / tf.reduce_sum(context.within)), 2, keepdims=True)
    mixed = mean + (mixed - mean) * context.attending
    return tf.reshape(tf.transpose(mixed, [0, 2, 1, 3]), [-1, heads * size])


def _position_scores(query: tf.Tensor, table: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    """`places` has the rows of `table` for each clip, head and tile."""
    clips, heads, n, size = tf.unstack(tf.shape(query))
    width = tf.shape(places)[3]
    height = width - n
    to_tiles = [[0, 0], [0, 0], [0, _TILES * height - n], [0, 0]]

    @tf.custom_gradient
    def forward(query: tf.Tensor, table: tf.Tensor) -> tuple[tf.Tensor, Backward]:
        tiles = tf.reshape(tf.pad(query, to_tiles), [clips, heads, _TILES, height, size])
        products = tf.matmul(tiles, tf.gather(table, places), transpose_b=True)
        # In rows that are one shorter, each row's scores begin one column further to the left.
        flat = tf.reshape(products, [-1, height * width])
        skewed = tf.slice(flat, [0, height - 1], [-1, height * (width - 1)])
        scores = tf.reshape(skewed, [clips, heads, -1, width - 1])

        def backward(upstream: tf.Tensor) -> list[tf.Tensor]:
            rows = tf.pad(upstream, [*to_tiles[:3], [0, height - 1]])
            whole = tf.pad(tf.reshape(rows, [-1, height * (width - 1)]), [[0, 0], [height - 1, 1]])
            whole = tf.reshape(whole, [clips, heads, _TILES, height, width])
            with tf.control_dependencies([upstream]):  # Gathered again, so as not to be held.
                position = tf.gather(table, places)
            of_query = tf.reshape(tf.matmul(whole, position), [clips, heads, -1, size])
            of_table = tf.math.unsorted_segment_sum(
                tf.matmul(whole, tiles, True), places, tf.shape(table)[0]
            )
            return [tf.slice(of_query, [0] * 4, [clips, heads, n, size]), of_table]

        return tf.slice(scores, [0] * 4, [clips, heads, n, n]), backward

    return forward(query, table)
