"""The links that follow the reduction: skip if not finite, hook, and apply."""

from __future__ import annotations

from typing import Any, Callable, List, Mapping, NamedTuple, Sequence

import numpy as np
import tensorflow as tf

from hvd_rasa.cluster.collectives.graph_calls import call_numpy
from hvd_rasa.compat import keras
from hvd_rasa.compat.graphs import inside_xla
from hvd_rasa.compat.layers import tf_variable, variable_key
from hvd_rasa.compat.optimizers import (
    adam_moments,
    current_rate,
    gradient_scale,
    inner_optimizer,
    is_plain_sgd,
    is_stock_adam,
    plain_apply,
    rate_variable,
    scales_loss,
    update_method,
)
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.util.console import counted, logger
from hvd_rasa.util.patching import replaced

Hook = Callable[[List[tf.Tensor], List[tf.Variable]], Sequence[tf.Tensor]]
_MOST_IN_A_ROW = 5
_REMEDY = "Lower the learning rate, or check the data."


class Reduced(NamedTuple):
    """What every reduction ends in. It is the same on all ranks."""

    gradient: Any  # In the form that the link after `IfFinite` takes.
    not_finite: bool | np.ndarray | tf.Tensor  # One flag, or one for each rank.
    weight: float | tf.Tensor = 1  # With none, as when no rank has a batch, nothing is due.


class Gradient(NamedTuple):
    """The mean over the whole batch, for a Keras optimizer."""

    values: Sequence[tf.Tensor | tf.IndexedSlices | None]
    variables: Sequence[tf.Variable]
    # By position, whether any rank had a gradient, where only running will tell. Others have one.
    used: Mapping[int, tf.Tensor] = {}


def is_not_finite(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    """The squares count, since one that overflows would stop Adam from moving a weight for good."""
    wide = [x if x.dtype == tf.float64 else tf.cast(x, tf.float32) for x in tensors]
    squares = [tf.cast(tf.nn.l2_loss(x), tf.float32) for x in wide]
    return ~tf.math.is_finite(tf.add_n(squares or [0.0]))


class IfFinite:
    """Skips, on all ranks, an update that is not finite. Several in a row end the job."""

    def __init__(
        self,
        then: Callable[[Any], object],
        updates: Callable[[], int | tf.Variable],
        shown: bool,
        subject: str = "the gradient",
    ) -> None:
        """`updates` says how many have been made. Only one rank has its warnings `shown`."""
        self._then, self._updates, self.shown, self._subject = then, updates, shown, subject
        self.name: str | None = None  # Of what is trained, for messages.
        # Takes the cause and the updates so far. A caller that knows more may `note` a skip itself.
        self.on_skip: Callable[[str, int], None] = self.note
        self._in_a_row, self._last_skip, self._cause = 0, -1, ""
        with tf.init_scope():  # The skips, those since the last update, and the most in a row.
            self._counts = tf.Variable([0, 0, 0], dtype=tf.int64, trainable=False)

    def __call__(self, reduced: Reduced) -> None:
        """On the host's own numbers, eagerly, or in a graph."""
        gradient, not_finite, weight = reduced

        def apply() -> None:
            self._then(gradient)

        def skip() -> None:
            call_numpy(self._skip, [not_finite, tf.convert_to_tensor(self._updates())], [tf.bool])

        if not tf.is_tensor(not_finite):
            if np.any(not_finite):
                self._skip(np.asarray(not_finite), self._updates())
            elif weight:
                apply()
        elif inside_xla():
            self.counting(reduced)
        else:  # An ordinary update asks the device only once.
            is_sound = (weight > 0) & ~tf.reduce_any(not_finite)
            tf.cond(is_sound, apply, lambda: tf.cond(weight > 0, skip, lambda: None))

    def counting(self, reduced: Reduced) -> None:
        """For a graph that cannot call the host. It only counts its skips, until `report`."""
        is_due, is_bad = tf.greater(reduced.weight, 0), tf.reduce_any(reduced.not_finite)

        def apply() -> None:
            self._then(reduced.gradient)

        tf.cond(is_due & ~is_bad, apply, lambda: None)
        total, in_a_row, most = tf.unstack(self._counts)
        more = tf.cast(is_due & is_bad, tf.int64)
        in_a_row = (in_a_row + more) * tf.cast(is_bad | ~is_due, tf.int64)
        self._counts.assign(tf.stack([total + more, in_a_row, tf.maximum(most, in_a_row)]))

    def report(self) -> None:
        """Warns of what `counting` has skipped, or raises. A run of skips goes on across calls."""

        def note(counts: np.ndarray, updates: np.ndarray) -> list[np.bool_]:
            if counts[0]:
                self._record(f"{self._subject} is not finite", int(updates), *counts.tolist())
            return [np.True_]

        counts = self._counts.read_value()
        self._counts.assign(counts * [0, 1, 0])
        call_numpy(note, [counts, tf.convert_to_tensor(self._updates())], [tf.bool])

    def note(self, cause: str, updates: int) -> None:
        """Of one skip. The `updates` so far tell whether any came since the last."""
        in_a_row = self._in_a_row + 1 if updates == self._last_skip else 1
        self._record(cause, updates, 1, in_a_row, in_a_row)

    def end_training(self) -> None:
        """Raises if the weights have diverged. One bad last batch of many does not show that."""
        self.report()
        updates = int(self._updates())
        if updates == self._last_skip and (self._in_a_row > 1 or updates <= 1):
            raise HvdRasaError(
                f"Training ended with {counted(self._in_a_row, 'skipped update')} in a row: "
                f"{self._cause}. {_REMEDY}"
            )

    def _skip(self, not_finite: np.ndarray, updates: int | np.ndarray) -> list[np.bool_]:
        ranks = ", ".join(map(str, np.flatnonzero(not_finite)))
        where = f" on rank {ranks}" if not_finite.ndim else ""
        self.on_skip(f"{self._subject} is not finite{where}", int(updates))
        return [np.True_]

    def _record(self, cause: str, updates: int, skipped: int, in_a_row: int, most: int) -> None:
        cause = f"in {self.name}, {cause}" if self.name else cause
        self._in_a_row, self._last_skip, self._cause = in_a_row, updates if in_a_row else -1, cause
        if most >= _MOST_IN_A_ROW:
            raise HvdRasaError(
                f"{_MOST_IN_A_ROW} updates in a row were skipped: {cause}. {_REMEDY}"
            )
        if self.shown:
            which = "an update" if skipped == 1 else f"{skipped} updates"
            logger.warning(f"skipped {which} on all ranks: {cause}")


def hooked(hook: Hook, optimizer: keras.optimizers.Optimizer, gradient: Gradient) -> Gradient:
    """The hook sees no loss scale and no None, so that it need not know how it is run."""
    (values, variables, _), scale = gradient, gradient_scale(optimizer)
    given = [tf.zeros_like(v) if g is None else g for g, v in zip(values, variables)]
    if scale is not None:
        given = [value / tf.cast(scale, value.dtype) for value in given]
    results = hook(list(given), list(variables))
    if not isinstance(results, (list, tuple)) or len(results) != len(given):
        raise HvdRasaError(
            f"after_reduction must return a list of {len(given)} gradients, one for each variable."
        )
    if scale is not None:
        results = [result * tf.cast(scale, result.dtype) for result in results]
    if scales_loss(optimizer):  # A hook that clips must not hide an overflow from the scaler.
        results = [tf.where(tf.math.is_finite(g), new, g) for g, new in zip(given, results)]
    return gradient._replace(values=[None if g is None else x for g, x in zip(values, results)])


def apply_update(
    optimizer: keras.optimizers.Optimizer, gradient: Gradient, one_at_a_time: bool = False
) -> None:
    """By the plain optimizer, which clips, decays and scales as it always does.

    Keras leaves a variable with no gradient alone, whereas zeros would move it by momentum and
    decay. With `one_at_a_time`, only one variable's temporary tensors are in memory.
    """
    (values, variables, used), inner = gradient, inner_optimizer(optimizer)
    stock = getattr(inner, update_method(inner))
    adam = fused_adam(inner) if is_stock_adam(inner) and not inside_xla() else None
    takes_rows = is_plain_sgd(inner)
    used_by_key = {variable_key(variables[place]): flag for place, flag in used.items()}
    earlier: list[tf.Operation] = []

    def update_one(value: tf.Tensor, variable: tf.Variable, *rest: Any, **options: Any) -> object:
        def update() -> None:
            if adam and tf_variable(variable).dtype == tf.float32:
                adam(value, variable, *adam_moments(inner, variable))
            elif takes_rows and isinstance(value, tf.IndexedSlices):
                # Keras 2.12 would pass over the whole table, to add a momentum of zero.
                step = value.values * tf.cast(current_rate(inner), value.dtype)
                tf_variable(variable).scatter_sub(tf.IndexedSlices(step, value.indices))
            else:
                stock(value, variable, *rest, **options)

        with tf.control_dependencies(earlier):
            flag = used_by_key.get(variable_key(variable))
            update() if flag is None else tf.cond(flag, update, lambda: None)
        if one_at_a_time:  # An operation on a variable waits for the last write to it.
            earlier[:] = [tf.raw_ops.VariableShape(input=tf_variable(variable).handle).op]
        return tf.no_op()  # Keras 2's legacy optimizers wait for what this returns.

    before = {place: tf_variable(variables[place]).read_value() for place in used}
    with replaced(inner, update_method(inner), update_one):
        plain_apply(optimizer)(values, variables)
    for place, value in before.items():  # Undoes weight decay and constraints.
        variable = tf_variable(variables[place])
        variable.assign(tf.where(used[place], variable, value))


def fused_adam(adam: keras.optimizers.Adam) -> Callable[..., None]:
    """Its next step by TensorFlow's kernel: one operation for a variable, in place of thirty.

    The result takes a gradient, the variable and its two moments.
    """
    rate, step = current_rate(adam), tf.cast(adam.iterations + 1, tf.float32)
    given = {"lr": rate, "beta1": adam.beta_1, "beta2": adam.beta_2, "epsilon": adam.epsilon}
    shared = {name: tf.cast(value, tf.float32) for name, value in given.items()}
    shared.update(beta1_power=shared["beta1"] ** step, beta2_power=shared["beta2"] ** step)

    def update(gradient: tf.Tensor, *state: tf.Variable) -> None:
        weight, first, second = (tf_variable(x).handle for x in state)
        tf.raw_ops.ResourceApplyAdam(var=weight, m=first, v=second, grad=gradient, **shared)

    return update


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
