"""The RNN-T loss by the forward-backward algorithm, a label at a time for all clips and frames."""

from __future__ import annotations

from typing import NamedTuple

import tensorflow as tf

_NEVER = -1e30  # The logarithm of zero. Differences of infinities would be NaN.


class Paths(NamedTuple):
    losses: tf.Tensor
    # The probability that a clip's path leaves each node by a blank, and by its next label.
    by_blank: tf.Tensor
    by_label: tf.Tensor


def real_nodes(like: tf.Tensor, frames: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """Marks the nodes of a lattice that are not padding."""
    shape = tf.shape(like)
    times, columns = tf.sequence_mask(frames, shape[1]), tf.sequence_mask(labels + 1, shape[2])
    return times[:, :, None] & columns[:, None, :]


def paths_through(
    blank: tf.Tensor, label: tf.Tensor, frames: tf.Tensor, labels: tf.Tensor
) -> Paths:
    """`blank` and `label` are log probabilities, as [clip, frame, labels emitted so far]."""
    real = real_nodes(blank, frames, labels)
    blank, label = (
        tf.transpose(tf.cast(tf.where(real, x, 0.0), tf.float64), [2, 0, 1]) for x in (blank, label)
    )
    columns, clips, length = tf.unstack(tf.shape(blank))
    is_end = tf.transpose(real & ~real_nodes(real, frames - 1, labels), [2, 0, 1])
    is_end &= ~tf.transpose(tf.sequence_mask(labels, columns))[:, :, None]
    never = tf.fill([1, clips, length], tf.constant(_NEVER, tf.float64))

    # A path that emits no label takes only blanks, so its score is a difference of these sums.
    waited = tf.cumsum(blank, axis=2, exclusive=True)
    emitting = tf.concat([label[:-1] + waited[:-1] - waited[1:], never], 0)
    rest = [[0, columns - 1], [0, 0], [0, length - 1]]
    starting = tf.pad(tf.zeros([1, clips, 1], tf.float64), rest, constant_values=_NEVER)
    ending = tf.where(is_end, blank + waited, never)

    def column(last: tf.Tensor, moves: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
        return tf.math.cumulative_logsumexp(tf.maximum(last + moves[0], moves[1]), axis=1)

    # The backward variables are the forward ones of the mirrored lattice, so one loop finds both.
    steps = tf.concat([tf.concat([never, emitting[:-1]], 0), tf.reverse(emitting, [0, 2])], 1)
    entries = tf.concat([starting, tf.reverse(ending, [0, 2])], 1)
    both = tf.scan(column, (steps, entries), tf.zeros_like(steps[0]) + _NEVER)
    before, mirrored = tf.split(both, 2, axis=1)
    after = tf.reverse(mirrored, [0, 2])

    losses = -after[0, :, 0]
    reached = before + losses[None, :, None]
    by_label = tf.exp(reached + emitting + tf.concat([after[1:], never], 0))
    by_blank = tf.exp(reached + after) - by_label
    taken = (tf.transpose(tf.cast(x, tf.float32), [1, 2, 0]) for x in (by_blank, by_label))
    return Paths(tf.cast(losses, tf.float32), *taken)
