"""The regularisers of a model's weights, with two operations for each L2 penalty."""

from __future__ import annotations

from collections import defaultdict

import keras
import tensorflow as tf


def penalties_of(model: keras.Model) -> list[tf.Tensor]:
    by_factor, others = defaultdict(list), []
    for weight in model.trainable_weights:
        if type(weight.regularizer) is keras.regularizers.L2 and weight.dtype == "float32":
            by_factor[float(weight.regularizer.l2)].append(tf.nn.l2_loss(weight.value))
        elif weight.regularizer is not None:
            others.append(weight.regularizer(weight))
    return [*others, *(2 * factor * tf.add_n(halves) for factor, halves in by_factor.items())]
