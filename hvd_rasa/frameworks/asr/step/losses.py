"""Each clip's loss from its logits, without stock's long loops of small operations."""

from __future__ import annotations

from typing import Callable

import tensorflow as tf
from keras.losses import Loss
from tensorflow_asr.losses.ctc_loss import CtcLoss
from tensorflow_asr.losses.rnnt_loss import RnntLoss
from tensorflow_asr.schemas import TrainLabel, TrainOutput

from hvd_rasa.frameworks.asr.step.lattice import paths_through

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
