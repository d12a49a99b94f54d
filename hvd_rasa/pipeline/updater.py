"""The update chain of a stage, which has accumulated its gradients by itself."""

from __future__ import annotations

import itertools
import math
from typing import Mapping, Sequence

import tensorflow as tf

from hvd_rasa.cluster.collectives.group import Lockstep
from hvd_rasa.cluster.ranks import world
from hvd_rasa.compat import keras
from hvd_rasa.compat.layers import variable_key
from hvd_rasa.compat.optimizers import (
    OVERFLOW_IS_A_STEP,
    build_naming_slots,
    scales_loss,
)
from hvd_rasa.data_parallel.agreement.comparison import DriftGuard
from hvd_rasa.data_parallel.update.chain import Gradient, IfFinite, RateRamp, Reduced, apply_update
from hvd_rasa.pipeline.engine.stage import Stage
from hvd_rasa.pipeline.engine.variables import SharedVariables
from hvd_rasa.pipeline.partition import Span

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
        self._guard = IfFinite(self._clip_and_apply, lambda: optimizer.iterations, not world().rank)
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
        not_finite = not math.isfinite(norm)
        if not_finite:
            self._restore_state()
        if not_finite and math.isfinite(loss) and self._scale.lower():
            self.optimizer.iterations.assign_add(int(OVERFLOW_IS_A_STEP))
        else:
            self._guard(Reduced((norm, weight), not_finite, weight))
        self._stage.clear()

    def _clip_and_apply(self, sizes: tuple[float, float]) -> None:
        """Clips by the norm of all stages. The optimizer's own clipping then changes nothing."""
        (norm, weight), limit = sizes, self.optimizer.global_clipnorm or math.inf
        scale = (limit / norm if norm > limit else 1) / weight * self._scale.left_in
        self._stage.scale(tf.constant(scale, tf.float64))
        self._apply(tuple(self._stage.used))
        self._scale.count_update()

    def end_training(self) -> None:
        """A collective."""
        if self.replicas > 1:
            self._drift.check(self._variables)
        self._guard.end_training()
        if self._variables:  # With `use_ema`, this gives them their averages.
            self.optimizer.finalize_variable_values(self._variables)

    def add_gradients(self, by_key: Mapping[str, tf.Tensor]) -> None:
        """Adds to the sums those that every replica has found for the whole batch."""
        for index, total in enumerate(self._stage.sums):
            if (gradient := by_key.get(variable_key(self._variables[index]))) is not None:
                total.assign_add(tf.cast(gradient / self.replicas, total.dtype))
                self._stage.used[index] = True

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
        if any(used):
            values = [total.value() for total in itertools.compress(self._stage.sums, used)]
            gradient = Gradient(values, list(itertools.compress(self._variables, used)))
            apply_update(self.optimizer, gradient, one_at_a_time=True)
        else:
            self.optimizer.iterations.assign_add(1)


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
        if scales_loss(optimizer):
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
