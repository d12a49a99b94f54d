"""Each clip's loss and the weights' penalties, without stock's long loops of small operations.

The RNN-T loss is the forward-backward algorithm, a label at a time for all clips and frames.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Callable, NamedTuple

import keras
import tensorflow as tf
from keras.losses import Loss
from tensorflow_asr.losses.ctc_loss import CtcLoss
from tensorflow_asr.losses.rnnt_loss import RnntLoss
from tensorflow_asr.schemas import TrainLabel, TrainOutput

_NEVER = -1e30  # The logarithm of zero. Differences of infinities would be NaN.
ClipLosses = Callable[[TrainLabel, TrainOutput], tf.Tensor]


def clip_losses(stock: Loss, on_cpu_without_xla: bool) -> ClipLosses:
    if type(stock) is RnntLoss:
        return _transducer
    if type(stock) is CtcLoss and on_cpu_without_xla:
        return _ctc
    return stock.call


def _ctc(targets: TrainLabel, outputs: TrainOutput) -> tf.Tensor:
    """TensorFlow's kernel wants time first and the blank last. In float32 it would underflow."""
    logits = tf.roll(tf.transpose(outputs.logits, [1, 0, 2]), -1, axis=2)
    indices = tf.where(tf.sequence_mask(targets.labels_length))
    losses, _ = tf.raw_ops.CTCLoss(
        inputs=tf.cast(logits, tf.float64),
        labels_indices=indices,
        labels_values=tf.gather_nd(targets.labels, indices) - 1,
        sequence_length=outputs.logits_length,
    )
    return tf.cast(losses, tf.float32)


def _transducer(targets: TrainLabel, outputs: TrainOutput) -> tf.Tensor:
    @tf.custom_gradient
    def of_logits(logits: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        vocabulary = tf.shape(logits)[-1]
        next_label = tf.one_hot(tf.pad(targets.labels, [[0, 0], [0, 1]]), vocabulary)[:, None]
        log_probabilities = tf.nn.log_softmax(logits)
        moves = log_probabilities[..., 0], tf.reduce_sum(log_probabilities * next_label, -1)
        losses, by_blank, by_label = paths_through(
            *moves, outputs.logits_length, targets.labels_length
        )

        def backward(upstream: tf.Tensor) -> tf.Tensor:
            scale = tf.reshape(upstream, [-1, 1, 1])
            blank, label = ((x * scale)[..., None] for x in (by_blank, by_label))
            taken = blank * tf.one_hot(0, vocabulary) + label * next_label
            gradient = tf.exp(log_probabilities) * (blank + label) - taken
            return tf.ensure_shape(gradient, logits.shape)

        return tf.ensure_shape(losses, [None]), backward

    return of_logits(outputs.logits)


class Paths(NamedTuple):
    losses: tf.Tensor
    # The probability that a clip's path leaves each node by a blank, and by its next label.
    by_blank: tf.Tensor
    by_label: tf.Tensor


def first(counts: tf.Tensor, length: tf.Tensor | int) -> tf.Tensor:
    """Marks the first `counts` of `length` places. In int32, a GPU would ask the host to."""
    return tf.cast(tf.range(length), tf.int64) < tf.cast(counts, tf.int64)[..., None]


def real_nodes(like: tf.Tensor, frames: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """Marks the nodes of a lattice that are not padding."""
    shape = tf.shape(like)
    times, columns = first(frames, shape[1]), first(labels + 1, shape[2])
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
    is_end &= ~tf.transpose(first(labels, columns))[:, :, None]
    never = tf.fill([1, clips, length], tf.constant(_NEVER, tf.float64))

    # A path that emits no label takes only blanks, so its score is a difference of these sums.
    waited = tf.cumsum(blank, axis=2, exclusive=True)
    emitting = tf.concat([label[:-1] + waited[:-1] - waited[1:], never], 0)
    rest = [[0, columns - 1], [0, 0], [0, length - 1]]
    starting = tf.pad(tf.zeros([1, clips, 1], tf.float64), rest, constant_values=_NEVER)
    ending = tf.where(is_end, blank + waited, never)

    # The backward variables are the forward ones of the mirrored lattice, so one loop finds both.
    steps = tf.concat([tf.concat([never, emitting[:-1]], 0), tf.reverse(emitting, [0, 2])], 1)
    entries = tf.concat([starting, tf.reverse(ending, [0, 2])], 1)
    both = _sums_over_paths(steps, entries)
    before, mirrored = tf.split(both, 2, axis=1)
    after = tf.reverse(mirrored, [0, 2])

    # The running sums above drop a NaN, and the caller needs it to name the clip.
    losses = 0 * tf.reduce_sum(blank + label, [0, 2]) - after[0, :, 0]
    reached = before + losses[None, :, None]
    by_label = tf.exp(reached + emitting + tf.concat([after[1:], never], 0))
    by_blank = tf.exp(reached + after) - by_label
    taken = (tf.transpose(tf.cast(x, tf.float32), [1, 2, 0]) for x in (by_blank, by_label))
    return Paths(tf.cast(losses, tf.float32), *taken)


def _sums_over_paths(steps: tf.Tensor, entries: tf.Tensor) -> tf.Tensor:
    """A path comes to a node by a step from the last column or by an entry, and then waits."""

    def column(at: tf.Tensor, last: tf.Tensor, found: tf.TensorArray) -> tuple[object, ...]:
        sums = tf.math.cumulative_logsumexp(tf.maximum(last + steps[at], entries[at]), axis=1)
        return at + 1, sums, found.write(at, sums)

    columns, nothing = tf.shape(steps)[0], tf.zeros_like(steps[0]) + _NEVER
    start = 0, nothing, tf.TensorArray(tf.float64, columns, element_shape=nothing.shape)
    # `tf.scan` would have a GPU send each step's condition to the host.
    return tf.while_loop(lambda at, *_: at < columns, column, start)[-1].stack()


def penalties_of(model: keras.Model) -> list[tf.Tensor]:
    """The weights' regularisers, with two operations for each L2 penalty."""
    by_factor, others = defaultdict(list), []
    for weight in model.trainable_weights:
        if type(weight.regularizer) is keras.regularizers.L2 and weight.dtype == "float32":
            by_factor[float(weight.regularizer.l2)].append(tf.nn.l2_loss(weight.value))
        elif weight.regularizer is not None:
            others.append(weight.regularizer(weight))
    return [*others, *(2 * factor * tf.add_n(halves) for factor, halves in by_factor.items())]
