"""LARS: Algorithm 1 of You, Gitman and Ginsburg, arXiv:1708.03888."""

from __future__ import annotations

from typing import Sequence

import tensorflow as tf

from hvd_rasa.compat import keras
from hvd_rasa.compat.layers import tf_variable, variable_key
from hvd_rasa.compat.optimizers import PortableOptimizer
from hvd_rasa.errors import invalid, non_negative
from hvd_rasa.util.patching import attach


@keras.utils.register_keras_serializable(package="hvd_rasa")
class LARS(PortableOptimizer):
    """SGD with momentum, whose step for each variable is in proportion to that variable's norm.

        trust = trust_coefficient * |w| / (|g| + weight_decay * |w|)
        v = momentum * v + learning_rate * trust * (g + weight_decay * w)
        w = w - v

    Where a norm is zero, `trust` is 1. With `skip_vectors`, biases and batch norm's parameters
    take plain momentum steps, without trust or decay.
    """

    def __init__(
        self,
        learning_rate: float | keras.optimizers.schedules.LearningRateSchedule | tf.Tensor = 1.0,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        trust_coefficient: float = 0.001,
        skip_vectors: bool = False,
        name: str = "LARS",
        **options: object,
    ) -> None:
        weight_decay = non_negative("weight_decay", weight_decay)
        super().__init__(learning_rate, name=name, weight_decay=weight_decay, **options)
        self.momentum = non_negative("momentum", momentum)
        if self.momentum >= 1:
            raise invalid("momentum", momentum, "a number below 1")
        self.trust_coefficient = non_negative("trust_coefficient", trust_coefficient)
        self.skip_vectors = bool(skip_vectors)

    def make_slots(self, variables: Sequence[tf.Variable]) -> None:
        self._velocities = [self.add_variable_from_reference(v, "velocity") for v in variables]
        plan = {
            variable_key(v): (place, self._use_weight_decay(v)) for place, v in enumerate(variables)
        }
        attach(self, "_plan", plan)

    def update_variable(self, gradient: tf.Tensor, variable: tf.Variable, rate: tf.Tensor) -> None:
        place, decays = self._plan[variable_key(variable)]
        gradient = tf.convert_to_tensor(gradient)
        if variable.shape.rank > 1 or not self.skip_vectors:
            decay = self.weight_decay if decays else 0.0
            weights = variable.read_value()
            # `l2_loss` is half the squared norm, in one op. The halves cancel in the ratio.
            weight_norm = tf.sqrt(tf.nn.l2_loss(weights))
            gradient_norm = tf.sqrt(tf.nn.l2_loss(gradient))
            trust = self.trust_coefficient * weight_norm / (gradient_norm + decay * weight_norm)
            rate = tf.where(tf.minimum(weight_norm, gradient_norm) > 0, rate * trust, rate)
            if decay:
                gradient += decay * weights
        tf.raw_ops.ResourceApplyKerasMomentum(
            var=variable.handle,
            accum=tf_variable(self._velocities[place]).handle,
            lr=rate,
            grad=gradient,
            momentum=tf.constant(self.momentum, variable.dtype),
        )

    def _apply_weight_decay(self, variables: Sequence[tf.Variable]) -> None:
        """Keras would decay the weights directly. Here decay is part of the gradient."""

    def get_config(self) -> dict[str, object]:
        names = ("momentum", "trust_coefficient", "skip_vectors")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}
