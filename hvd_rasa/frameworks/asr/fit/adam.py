"""Keras's Adam by TensorFlow's fused kernel: one operation a variable, in place of thirty."""

from __future__ import annotations

from typing import Sequence

import keras
import tensorflow as tf

from hvd_rasa import keras_compat
from hvd_rasa.util.patching import attach


def fuse_adam(optimizer: keras.optimizers.Optimizer, weights: Sequence[keras.Variable]) -> None:
    """Leaves other optimizers as they are. Clipping, decay and averaging stay Keras's."""
    adam = keras_compat.inner_optimizer(optimizer)
    is_adam = type(adam) in (keras.optimizers.Adam, keras.optimizers.AdamW) and not adam.amsgrad
    if not is_adam or any(weight.dtype != "float32" for weight in weights):
        return

    def update_all(
        gradients: Sequence[tf.Tensor], variables: Sequence[keras.Variable], rate: tf.Tensor
    ) -> None:
        step = tf.cast(adam.iterations + 1, tf.float32)
        given = {"lr": rate, "beta1": adam.beta_1, "beta2": adam.beta_2, "epsilon": adam.epsilon}
        shared = {name: tf.cast(value, tf.float32) for name, value in given.items()}
        shared.update(beta1_power=shared["beta1"] ** step, beta2_power=shared["beta2"] ** step)
        for gradient, variable in zip(gradients, variables):
            state = (variable, *keras_compat.adam_moments(adam, variable))
            weight, first, second = (keras_compat.tf_variable(x).handle for x in state)
            tf.raw_ops.ResourceApplyAdam(var=weight, m=first, v=second, grad=gradient, **shared)

    attach(adam, keras_compat.UPDATE_ALL, update_all)
