"""The training loop: several passes in each call, inside one `tf.while_loop`."""

from __future__ import annotations

from typing import Any, Callable

import tensorflow as tf

LABEL_SMOOTHING = 0.1


def mean_loss(model: Any, images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    logits = model(images, training=True)
    classes = logits.shape[-1]
    targets = tf.one_hot(labels, classes) * (1 - LABEL_SMOOTHING) + LABEL_SMOOTHING / classes
    return tf.reduce_mean(tf.nn.softmax_cross_entropy_with_logits(targets, logits))


def make_loop(model: Any, optimizer: Any, passes_per_loop: int) -> Callable[[Any], tf.Tensor]:
    """The function takes an iterator of batches, and says whether there may be more in it."""

    def one_pass(images: tf.Tensor, labels: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            loss = mean_loss(model, images, labels)
        gradients = tape.gradient(loss, model.trainable_variables)
        # The optimizer decides, in a `tf.cond` of its own, whether this pass ends an update.
        optimizer.apply_gradients(
            zip(gradients, model.trainable_variables), weight=tf.shape(images)[0]
        )

    @tf.function(autograph=False)
    def loop(batches: Any) -> tf.Tensor:
        def body(_: tf.Tensor) -> list[tf.Tensor]:
            batch = batches.get_next_as_optional()
            tf.cond(batch.has_value(), lambda: one_pass(*batch.get_value()), lambda: None)
            return [batch.has_value()]

        return tf.while_loop(lambda more: more, body, [True], maximum_iterations=passes_per_loop)[0]

    return loop
