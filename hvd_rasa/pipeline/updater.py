"""Turns a stage's summed gradients into one update by a plain Keras optimizer."""

from __future__ import annotations

import math
from typing import Callable, Sequence

import tensorflow as tf

from hvd_rasa.cluster.collectives.lockstep import Lockstep
from hvd_rasa.cluster.ranks import world
from hvd_rasa.compat.layers import tf_variable
from hvd_rasa.compat.optimizers import (
    OVERFLOW_IS_A_STEP,
    build_naming_slots,
    inner_optimizer,
    update_method,
)
from hvd_rasa.compat.version import keras
from hvd_rasa.data_parallel.agreement.comparison import DriftGuard
from hvd_rasa.data_parallel.update.plain import RateRamp
from hvd_rasa.data_parallel.update.skips import SkippedUpdates
from hvd_rasa.pipeline.engine.stage import Stage
from hvd_rasa.pipeline.engine.variables import SharedVariables
from hvd_rasa.pipeline.layers import Span
from hvd_rasa.util.patching import Patch, installed

_KERAS_DEFAULTS = 2.0**15, 2000


class StageUpdater:
    batches_per_update = 1

    def __init__(
        self,
        optimizer: keras.optimizers.Optimizer,
        scale: LossScale,
        span: Span,
        stage: Stage,
        peers: Lockstep,
    ) -> None:
        """A collective. `peers` are the ranks that hold this stage, one in each replica."""
        self.optimizer, self.replicas, self.ramp = optimizer, peers.size, RateRamp()
        self._scale, self._span, self._stage = scale, span, stage
        self._variables = list(span.trained.values())
        self._shared = SharedVariables(list(span.trained))
        self._skips = SkippedUpdates(world().rank == 0)
        self._drift = DriftGuard(peers, "Change weights on all replicas alike, or in a callback.")
        self.slots = build_naming_slots(optimizer, span.trained)

    def begin(self) -> None:
        """Saves state such as batch norm's statistics, to restore it if the update is skipped."""
        self._restore_state = self._stage.saved_state()

    def update(self, weight: float, loss: float) -> None:
        """A collective. `weight` is what the sums are divided by."""
        if self.replicas > 1:
            self._drift.before_update(self._variables)
        self._shared.allreduce(self._stage.sums, self._stage.used)
        norm = self._shared.global_norm(self._squares().numpy()) / (weight or 1)
        if not math.isfinite(norm):
            self._restore_state()
            if math.isfinite(loss) and self._scale.lower():
                self.optimizer.iterations.assign_add(int(OVERFLOW_IS_A_STEP))
            else:
                self._skips.note("the gradient is not finite", int(self.optimizer.iterations))
        elif weight:
            limit = self.optimizer.global_clipnorm or math.inf
            # Clips by the norm of all stages. The optimizer's own clipping then changes nothing.
            scale = (limit / norm if norm > limit else 1) / weight * self._scale.left_in
            self._stage.scale(tf.constant(scale, tf.float64))
            self._apply(tuple(self._stage.used))
            self._scale.count_update()
        self._stage.clear()

    def end_training(self) -> None:
        """A collective."""
        if self.replicas > 1:
            self._drift.check(self._variables)
        self._skips.end_training(int(self.optimizer.iterations))
        if self._variables:  # With `use_ema`, this gives them their averages.
            self.optimizer.finalize_variable_values(self._variables)

    def add_penalty(self, weight: float) -> float:
        """Adds the regularisers' gradient to the sums. Returns this rank's share of their loss."""
        return (
            float(self._add_penalty(tf.constant(weight / self.replicas, tf.float32)))
            / self.replicas
        )

    @tf.function(autograph=False)
    def _add_penalty(self, weight: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            penalty = self._span.penalty()
        variables = self._stage.variables
        gradients = tape.gradient(penalty, variables, weight) if variables else []
        for index, gradient in enumerate(gradients):
            if gradient is not None:
                self._stage.sums[index].assign_add(gradient)
                self._stage.used[index] = True
        return penalty

    @tf.function(autograph=False)
    def _squares(self) -> tf.Tensor:
        squares = [tf.cast(2 * tf.nn.l2_loss(x), tf.float64) for x in self._stage.sums]
        return tf.convert_to_tensor(squares, tf.float64)

    @tf.function(autograph=False)
    def _apply(self, used: Sequence[bool]) -> None:
        self.ramp.set_rate(self.optimizer)
        pairs = [
            (total.value(), variable)
            for total, variable, has_gradient in zip(self._stage.sums, self._variables, used)
            if has_gradient
        ]
        if pairs:
            with installed([_one_at_a_time(self.optimizer)]):
                self.optimizer.apply_gradients(pairs)
        else:
            self.optimizer.iterations.assign_add(1)


def _one_at_a_time(optimizer: keras.optimizers.Optimizer) -> Patch:
    """Orders the variables' updates, since all at once would hold all their temporary tensors."""
    before: list[tf.Operation] = []

    def update(
        stock: Callable[..., object], gradient: tf.Tensor, variable: tf.Variable, *rest: object
    ) -> None:
        with tf.control_dependencies(before):
            stock(gradient, variable, *rest)
        # An operation on a variable waits for the last write to it.
        before[:] = [tf.raw_ops.VariableShape(input=tf_variable(variable).handle).op]

    return Patch(optimizer, update_method(optimizer), update)


def is_mixed_float16(model: keras.Model | Sequence[keras.layers.Layer]) -> bool:
    layers = [model] if isinstance(model, keras.Model) else model
    return any(layer.dtype_policy.name == "mixed_float16" for layer in layers)


class LossScale:
    """All stages see one norm, so they agree on an overflow and keep the same scale.

    Keras's LossScaleOptimizer would look at only one stage's gradients, so it just gives settings.
    """

    def __init__(self, optimizer: keras.optimizers.Optimizer, is_float16: bool) -> None:
        """As in Keras's `compile`, a float16 model gets a dynamic scale unless it has one."""
        # Keras 3's optimizers divide the gradients by this fixed scale themselves.
        self.left_in = float(getattr(optimizer, "loss_scale_factor", None) or 1)
        self._growth_steps = None
        # The scale, and the updates since it last changed. Without scaling, this is empty.
        self.state: list[float] = []
        if inner_optimizer(optimizer) is not optimizer:
            self.state = [float(optimizer.initial_scale), 0]
            self._growth_steps = optimizer.dynamic_growth_steps
        elif self.left_in != 1:
            self.state = [self.left_in, 0]
        elif is_float16:
            self.state, self._growth_steps = [_KERAS_DEFAULTS[0], 0], _KERAS_DEFAULTS[1]

    def factor(self, rows: int) -> float:
        """For a loss that is summed over the rows. The scale itself suits their mean."""
        return self.state[0] / rows if self.state else 1.0

    def lower(self) -> bool:
        """After an overflow. Returns False if a lower scale cannot be the remedy."""
        if not self._growth_steps or self.state[0] <= 1:
            return False
        self.state = [self.state[0] / 2, 0]
        return True

    def count_update(self) -> None:
        if self._growth_steps:
            scale, updates = self.state
            self.state = (
                [scale, updates + 1] if updates + 1 < self._growth_steps else [scale * 2, 0]
            )
