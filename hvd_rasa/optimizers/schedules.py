"""The learning-rate schedule that goes with LARS."""

from __future__ import annotations

import tensorflow as tf

from hvd_rasa.compat import keras
from hvd_rasa.errors import non_negative, whole_number


@keras.utils.register_keras_serializable(package="hvd_rasa")
class PolynomialDecayWithWarmup(keras.optimizers.schedules.LearningRateSchedule):
    """Rises in a line to `peak_rate`, and falls to `end_rate` at `total_updates`, to stay there."""

    def __init__(
        self,
        peak_rate: float,
        total_updates: int,
        warmup_updates: int = 0,
        end_rate: float = 0.0,
        power: float = 2.0,
    ) -> None:
        self.peak_rate = non_negative("peak_rate", peak_rate)
        self.warmup_updates = whole_number("warmup_updates", warmup_updates, 0)
        self.total_updates = whole_number("total_updates", total_updates, self.warmup_updates + 1)
        self.end_rate = non_negative("end_rate", end_rate)
        self.power = non_negative("power", power)

    def __call__(self, step: int | tf.Tensor) -> tf.Tensor:
        step = tf.cast(step, tf.float32)
        rising = self.peak_rate * (step + 1) / max(self.warmup_updates, 1)
        left = (self.total_updates - step) / (self.total_updates - self.warmup_updates)
        falling = self.end_rate + (self.peak_rate - self.end_rate) * tf.nn.relu(left) ** self.power
        return tf.where(step < self.warmup_updates, rising, falling)

    def get_config(self) -> dict[str, object]:
        names = ("peak_rate", "total_updates", "warmup_updates", "end_rate", "power")
        return {name: getattr(self, name) for name in names}
