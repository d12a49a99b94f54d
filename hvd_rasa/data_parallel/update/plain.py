"""One update by a plain Keras optimizer, which clips, decays and scales as it always does."""

from __future__ import annotations

from typing import Callable, List, Mapping, Sequence

import tensorflow as tf

from hvd_rasa.cluster.collectives.lockstep import Lockstep
from hvd_rasa.compat.layers import tf_variable, variable_key
from hvd_rasa.compat.optimizers import (
    gradient_scale,
    inner_optimizer,
    plain_apply,
    rate_variable,
    update_method,
)
from hvd_rasa.compat.version import keras
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.util.patching import replaced

Hook = Callable[[List[tf.Tensor], List[tf.Variable]], Sequence[tf.Tensor]]


class PlainUpdate:
    """Turns the mean gradient into new weights: the warm-up, the user's hook, the optimizer."""

    def __init__(self, optimizer: keras.optimizers.Optimizer, after_reduction: Hook | None) -> None:
        self.optimizer, self._hook = optimizer, after_reduction
        self.ramp = RateRamp()
        self.is_running = False

    @property
    def scales_loss(self) -> bool:
        """If so, a gradient that is not finite is an overflow, which is the scaler's business."""
        return inner_optimizer(self.optimizer) is not self.optimizer

    def apply(
        self,
        gradients: Sequence[tf.Tensor | None],
        variables: Sequence[tf.Variable],
        used: Mapping[int, tf.Tensor],
    ) -> None:
        self.ramp.set_rate(self.optimizer)
        self.is_running = True
        try:
            if self._hook:
                gradients = self._after_hook(self._hook, gradients, variables)
            _apply_update(self.optimizer, gradients, variables, used)
        finally:
            self.is_running = False

    def _after_hook(
        self, hook: Hook, gradients: Sequence[tf.Tensor | None], variables: Sequence[tf.Variable]
    ) -> list[tf.Tensor | None]:
        """The hook sees no loss scale and no None, so that it need not know how it is run."""
        scale = gradient_scale(self.optimizer)
        given = [tf.zeros_like(v) if g is None else g for g, v in zip(gradients, variables)]
        if scale is not None:
            given = [gradient / tf.cast(scale, gradient.dtype) for gradient in given]
        results = hook(list(given), list(variables))
        if not isinstance(results, (list, tuple)) or len(results) != len(given):
            raise HvdRasaError(
                f"after_reduction must return a list of {len(given)} gradients, one for each "
                "variable."
            )
        if scale is not None:
            results = [result * tf.cast(scale, result.dtype) for result in results]
        if self.scales_loss:  # A hook that clips must not hide an overflow from the scaler.
            results = [tf.where(tf.math.is_finite(g), new, g) for g, new in zip(given, results)]
        return [None if g is None else result for g, result in zip(gradients, results)]


def _apply_update(
    optimizer: keras.optimizers.Optimizer,
    gradients: Sequence[tf.Tensor | None],
    variables: Sequence[tf.Variable],
    used: Mapping[int, tf.Tensor],
) -> None:
    """`used` says, by position, whether any rank had a gradient. The others certainly had.

    Keras leaves a variable with no gradient alone, whereas zeros would move it by momentum and
    decay. In a graph that is only known at run time.
    """
    inner = inner_optimizer(optimizer)
    method = update_method(inner)
    update_one = getattr(inner, method)
    used_by_key = {variable_key(variables[place]): flag for place, flag in used.items()}

    def update_if_used(
        gradient: tf.Tensor, variable: tf.Variable, *rest: object, **options: object
    ) -> tf.Operation | None:
        def update() -> None:
            update_one(gradient, variable, *rest, **options)

        flag = used_by_key.get(variable_key(variable))
        if flag is None:
            return update_one(gradient, variable, *rest, **options)
        tf.cond(flag, update, lambda: None)
        return tf.no_op()

    before = {place: tf_variable(variables[place]).read_value() for place in used}
    with replaced(inner, method, update_if_used):
        plain_apply(optimizer)(gradients, variables)
    for place, value in before.items():  # Undoes weight decay and constraints.
        variable = tf_variable(variables[place])
        variable.assign(tf.where(used[place], variable, value))


class RateRamp:
    """Sets the learning rate before each update of a warm-up.

    It is part of the update, since no callback runs within `steps_per_execution`, nor on a rank
    that has run out of batches.
    """

    def __init__(self) -> None:
        with tf.init_scope():
            self.line = tf.Variable([-1, 0, 0], dtype=tf.float64, trainable=False)

    def start(self, updates: int, first_rate: float, last_rate: float) -> None:
        self.line.assign([updates, first_rate, last_rate])

    def stop(self) -> None:
        self.start(-1, 0, 0)

    def set_rate(self, optimizer: keras.optimizers.Optimizer) -> None:
        rate = rate_variable(optimizer)
        if rate is not None:
            rate = tf_variable(rate)
            updates, first, last = tf.unstack(self.line)
            done = tf.cast(optimizer.iterations, tf.float64)
            ramped = last - (last - first) * tf.math.divide_no_nan(updates - done, updates)
            rate.assign(tf.where(done <= updates, tf.cast(ramped, rate.dtype), rate))


class SharedRate:
    """A learning rate that is set on one rank travels with the next gradient, and holds on all."""

    def __init__(self, ranks: Lockstep) -> None:
        self._rank, self._size = ranks.rank, ranks.size
        with tf.init_scope():
            self._last = tf.Variable(-1, dtype=tf.float64, trainable=False)

    def offer(self, optimizer: keras.optimizers.Optimizer, dtype: tf.DType) -> tf.Tensor:
        """A vector to sum over ranks. This rank's place has its new rate, or else -1."""
        rate = self._variable(optimizer)
        if rate is None:
            return tf.zeros([0], dtype)
        is_new = tf.cast(rate, tf.float64) != self._last
        return tf.one_hot(self._rank, self._size, dtype=dtype) * tf.where(
            is_new, tf.cast(rate, dtype), -1
        )

    def take(self, optimizer: keras.optimizers.Optimizer, offers: tf.Tensor) -> None:
        """Where several ranks have a new rate, the lowest of them has its way."""
        if (rate := self._variable(optimizer)) is not None:
            first = tf.gather(offers, tf.argmax(tf.cast(offers >= 0, tf.float32)))
            rate.assign(tf.where(first >= 0, tf.cast(first, rate.dtype), rate))

    def remember(self, optimizer: keras.optimizers.Optimizer) -> None:
        if (rate := self._variable(optimizer)) is not None:
            self._last.assign(tf.cast(rate, tf.float64))

    def _variable(self, optimizer: keras.optimizers.Optimizer) -> tf.Variable | None:
        rate = rate_variable(optimizer) if self._size > 1 else None
        return None if rate is None else tf_variable(rate)
