"""A Keras Adam's update on shards, as in ZeRO stage 2.

Gradients are reduce-scattered, each rank applies Adam to its own rows of each variable, and the new
weights are allgathered. Keras keeps the weights, and the shards the moments.
"""

from __future__ import annotations

import functools
import math
from typing import Sequence

import numpy as np
import tensorflow as tf

from hvd_rasa.cluster.collectives.graph_calls import call_numpy
from hvd_rasa.cluster.collectives.group import Group
from hvd_rasa.cluster.collectives.lockstep import Lockstep
from hvd_rasa.cluster.collectives.shards import Sharded, ShardExchange
from hvd_rasa.cluster.job import current_job
from hvd_rasa.cluster.report import stopwatch
from hvd_rasa.compat.layers import tf_variable, variable_name
from hvd_rasa.compat.optimizers import adam_moments, current_rate, is_built, weight_decay_of
from hvd_rasa.compat.version import keras
from hvd_rasa.data_parallel.update.layout import Layout
from hvd_rasa.data_parallel.update.reduction import Reduction
from hvd_rasa.data_parallel.update.skips import SkippedUpdates, not_finite_on
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.kernels.arrays import empty, zeros


def refuse_with_shards(what: str) -> HvdRasaError:
    return HvdRasaError(f"shard_update=True does not work with {what}. Leave one of them out.")


def require_shardable(
    optimizer: keras.optimizers.Optimizer, variables: Sequence[tf.Variable] = ()
) -> None:
    kind = type(optimizer)
    if kind not in (keras.optimizers.Adam, getattr(keras.optimizers, "AdamW", None)):
        raise HvdRasaError(
            f"shard_update=True needs Keras's own Adam or AdamW, not {kind.__module__}."
            f"{kind.__name__}."
        )
    for setting in ("amsgrad", "use_ema", "loss_scale_factor"):
        if getattr(optimizer, setting, None):
            raise refuse_with_shards(setting)
    for variable in variables:
        is_scale = getattr(variable, "overwrite_with_gradient", False)
        if is_scale or tf_variable(variable).dtype != tf.float32:
            raise refuse_with_shards(f"{variable_name(variable)}, which is no float32 weight")


class _Shard:
    """This rank's rows of a variable, seen as a matrix."""

    def __init__(self, shape: tuple[int, int], ranks: Lockstep) -> None:
        self.shape = height, width = shape
        self.bounds = np.arange(ranks.size + 1) * height // ranks.size
        self.own = slice(*self.bounds[ranks.rank : ranks.rank + 2].tolist())
        self.moments = zeros(2, self.own.stop - self.own.start, width)

    def apply_adam(
        self, weights: np.ndarray, rows: np.ndarray, gradient: np.ndarray, *settings: float
    ) -> None:
        """`gradient` is of the given `rows` of `weights`. Momentum moves the other rows too."""
        from hvd_rasa.kernels.adam import adam  # Importing it compiles it.

        (rate, *decay), (height, width) = settings, weights.shape
        rates, no_l2 = np.array([rate], np.float32), zeros(height)
        done, moving = np.zeros(height, np.int32), np.ones(height, np.uint8)
        state = (*(x.reshape(-1) for x in (weights, *self.moments)), width, no_l2, done, moving)
        adam(*state, rows, gradient, rates, *decay)
        adam(*state, np.arange(height), gradient[:0], rates, *decay)


class ShardedKerasAdam:
    def __init__(
        self,
        optimizer: keras.optimizers.Adam,
        layout: Layout,
        ranks: Lockstep,
        in_bfloat16: bool,
        skips: SkippedUpdates,
    ) -> None:
        require_shardable(optimizer, layout.variables)
        self._optimizer, self._layout, self._ranks = optimizer, layout, ranks
        self._in_bfloat16, self._skips = in_bfloat16, skips
        self._shards = [_Shard(shape, ranks) for shape in layout.matrix_shapes]
        self._has_moments = False

    def apply(self, gradient: tf.Tensor, uses: tf.Tensor, reduction: Reduction) -> None:
        """A collective, eagerly or in a graph. `gradient` is this rank's part of the mean."""
        optimizer, layout = self._optimizer, self._layout
        variables = [tf_variable(variable) for variable in layout.variables]
        matrices = layout.matrices(gradient)
        active = reduction.rows_in_use(matrices)
        own = [tf.reshape(v, shard.shape)[shard.own] for v, shard in zip(variables, self._shards)]
        rate, done = current_rate(optimizer), optimizer.iterations
        given = (rate, optimizer.beta_1, optimizer.beta_2, optimizer.epsilon, done + 1)
        decays = [weight_decay_of(optimizer, variable) for variable in variables]
        numbers = [tf.stack([_as_double(x) for x in each]) for each in (given, decays)]
        inputs = [*numbers, uses, *active, *map(tf.gather, matrices, active), *own]
        weights, applied = call_numpy(self._update, inputs, [tf.float32, tf.bool])

        def assign() -> None:
            values = layout.split(tf.ensure_shape(weights, [layout.length]))
            for place, (variable, value) in enumerate(zip(layout.variables, values)):
                if variable.constraint is not None:
                    value = tf.where(uses[place] > 0, variable.constraint(value), value)
                variable.assign(value)
            done.assign_add(1)

        tf.cond(tf.reshape(applied, []), assign, lambda: None)

    def gather_state(self, as_a_copy: bool) -> None:
        """A collective. Gives the moments to rank 0's optimizer."""
        if not self._has_moments:
            return
        self._has_moments, optimizer = as_a_copy, self._optimizer
        if self._ranks.rank == 0:  # The instance's own `build` makes no moments.
            type(optimizer).build(optimizer, self._layout.variables)
        for variable, shard in zip(self._layout.variables, self._shards):
            if parts := Group(self._ranks.comm).gather(shard.moments):
                wholes = np.concatenate(parts, 1).reshape(2, *variable.shape)
                for moment, whole in zip(adam_moments(optimizer, variable), wholes):
                    moment.assign(whole)

    def _scatter_moments(self) -> None:
        """Rank 0's optimizer has some if it was loaded, or after `gather_state`."""
        self._has_moments = True
        if not self._ranks.broadcast("sharding moments", is_built(self._optimizer)):
            return
        for variable, shard in zip(self._layout.variables, self._shards):
            parts = []
            if self._ranks.rank == 0:
                moments = adam_moments(self._optimizer, variable)
                wholes = np.reshape([x.numpy() for x in moments], (2, *shard.shape))
                parts = np.split(wholes, shard.bounds[1:-1], 1)
            shard.moments[:] = Group(self._ranks.comm).scatter(parts)

    @functools.cached_property
    def _exchange(self) -> ShardExchange:
        """A collective, and so made in an update."""
        nodes = self._ranks.allgather("finding routes", current_job().device.node)
        return ShardExchange(self._ranks, nodes, self._in_bfloat16)

    def _update(
        self, settings: np.ndarray, decays: np.ndarray, uses: np.ndarray, *arrays: np.ndarray
    ) -> list[np.ndarray]:
        """`arrays` are each variable's rows in use, then their gradients, then its own weights."""
        rate, beta_1, beta_2, epsilon, number = settings.tolist()
        shards, rank, count = self._shards, self._ranks.rank, len(self._shards)
        if not self._has_moments:
            self._scatter_moments()
        vector = empty(self._layout.length)
        parts = np.split(vector, np.cumsum([math.prod(x.shape) for x in shards])[:-1])
        weights = [Sharded(x.reshape(s.shape), s.bounds) for x, s in zip(parts, shards)]
        gradients, own_rows = [], []
        for place, shard in enumerate(shards):
            rows, gradient, weights[place].rows[shard.own] = arrays[place::count]
            bounds = np.searchsorted(rows, shard.bounds)
            gradients.append(Sharded(gradient.copy(), bounds))
            own_rows.append(np.split(rows, bounds[1:-1])[rank].astype(np.int64) - shard.own.start)

        with np.errstate(all="ignore"):
            is_bad = not all(np.isfinite(np.vdot(x.rows, x.rows)) for x in gradients)
        if culprits := np.flatnonzero(self._ranks.allgather("checking gradients", is_bad)).tolist():
            self._skips.note(not_finite_on(culprits), int(number) - 1)
            return [vector, np.array(False)]
        with stopwatch.phase("communication"):
            self._exchange.reduce_scatter("summing gradients", gradients)
        sums = [gradient.shards()[rank] for gradient in gradients]
        self._clip(sums)
        corrected = rate * math.sqrt(1 - beta_2**number) / (1 - beta_1**number)
        for place in np.flatnonzero(uses):
            own = weights[place].shards()[rank]
            if decays[place]:
                own -= own * np.float32(decays[place] * rate)
            adam_settings = corrected, 1 - beta_1, 1 - beta_2, epsilon
            shards[place].apply_adam(own, own_rows[place], sums[place], *adam_settings)
        with stopwatch.phase("communication"):
            self._exchange.allgather("sharing weights", weights)
        return [vector, np.array(True)]

    def _clip(self, own: Sequence[np.ndarray]) -> None:
        """As Keras does, by norms over all ranks' shards."""
        optimizer = self._optimizer
        if limit := optimizer.clipnorm or optimizer.global_clipnorm:
            mine = np.array([np.einsum("ij,ij", x, x, dtype=np.float64) for x in own])
            squares = np.sum(self._ranks.allgather("adding up norms", mine), axis=0)
            if not optimizer.clipnorm:
                squares[:] = squares.sum()
            for gradient, norm in zip(own, np.sqrt(squares)):
                gradient *= np.float32(limit / max(norm, limit))
        elif limit := optimizer.clipvalue:
            for gradient in own:
                gradient.clip(-limit, limit, out=gradient)


def _as_double(number: float | tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.convert_to_tensor(number, dtype_hint=tf.float64), tf.float64)
