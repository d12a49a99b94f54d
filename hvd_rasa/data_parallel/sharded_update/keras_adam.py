"""Makes a Keras Adam's updates on shards. Keras keeps the weights, and the shards the moments."""

from __future__ import annotations

import functools
from typing import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from hvd_rasa import keras_compat
from hvd_rasa.cluster.backend import MpiBackend
from hvd_rasa.cluster.graph_calls import call_numpy
from hvd_rasa.cluster.group import Group
from hvd_rasa.cluster.lockstep import Lockstep
from hvd_rasa.data_parallel.layout import Layout
from hvd_rasa.data_parallel.reduction import Reduction
from hvd_rasa.data_parallel.sharded_update.block import STATE, Block
from hvd_rasa.data_parallel.sharded_update.block_adam import ShardedState
from hvd_rasa.data_parallel.sharded_update.shards import AdamStep, Shards
from hvd_rasa.data_parallel.skips import SkippedUpdates
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.keras_compat import keras, tf_variable, variable_name
from hvd_rasa.kernels.library import empty

_MOMENTS = STATE[1:]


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


class _BlockForEach:
    """A block for each variable, so that one with no gradient can be left alone."""

    def __init__(self, layout: Layout, ranks: Lockstep) -> None:
        self.variables, cuts = layout.variables, np.arange(ranks.size + 1)
        self.blocks = [
            Block(np.zeros(rows), width, cuts * rows // ranks.size, ranks.rank)
            for rows, width in layout.matrix_shapes
        ]

    def pack(self, block: int, array_for: Callable[[tf.Variable], np.ndarray]) -> np.ndarray:
        return array_for(self.variables[block]).reshape(self.blocks[block].shape)

    def unpack(self, block: int, whole: np.ndarray) -> Iterator[tuple[tf.Variable, np.ndarray]]:
        yield self.variables[block], whole.reshape(tuple(self.variables[block].shape))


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
        self._packing = _BlockForEach(layout, ranks)
        self._blocks = self._packing.blocks
        self._has_moments = False

    def apply(self, gradient: tf.Tensor, uses: tf.Tensor, reduction: Reduction) -> None:
        """A collective, eagerly or in a graph. `gradient` is this rank's part of the mean."""
        optimizer, layout = self._optimizer, self._layout
        variables = [tf_variable(variable) for variable in layout.variables]
        matrices = layout.matrices(gradient)
        active = reduction.rows_in_use(matrices)
        own = [tf.reshape(v, block.shape)[block.own] for v, block in zip(variables, self._blocks)]
        rate, done = keras_compat.current_rate(optimizer), optimizer.iterations
        given = (rate, optimizer.beta_1, optimizer.beta_2, optimizer.epsilon, done + 1)
        decays = [keras_compat.weight_decay_of(optimizer, variable) for variable in variables]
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
        if self._has_moments:
            self._state().gather(_MOMENTS)
            self._has_moments = as_a_copy

    def _state(self) -> ShardedState:
        return ShardedState(self._optimizer, self._packing, self._shards, 0)

    @functools.cached_property
    def _shards(self) -> Shards:
        """A collective, and so made in an update. The shards are on the host, so MPI sends them."""
        group = Group(self._ranks.comm)
        return Shards(self._blocks, group, self._in_bfloat16, self._skips, backend=MpiBackend)

    def _update(
        self, settings: np.ndarray, decays: np.ndarray, uses: np.ndarray, *arrays: np.ndarray
    ) -> list[np.ndarray]:
        """`arrays` are each block's active rows, then their gradients, then its own weights."""
        shards, step, count = self._shards, AdamStep(*settings.tolist()), len(self._blocks)
        if not self._has_moments:
            self._scatter_moments()
        for place, block in enumerate(self._blocks):
            active, gradient, block.weights[:] = arrays[place::count]
            block.activate(active)
            block.gradient = gradient.copy()
        shards.start_reduction()
        if applied := shards.finish_reduction(int(step.number) - 1):
            self._clip()
            for block, decay, used in zip(self._blocks, decays.tolist(), uses):
                if used and decay:
                    block.weights -= block.weights * np.float32(decay * step.rate)
            shards.apply_adam(step, [block for block, used in zip(self._blocks, uses) if used])
        for block in self._blocks:  # Between updates, a rank holds only its share.
            block.gradient = empty(0, block.shape[1])
        return [shards.all_weights(), np.array(applied)]

    def _scatter_moments(self) -> None:
        """Rank 0's optimizer has some if it was loaded, or after `gather_state`."""
        if self._ranks.broadcast("sharding moments", keras_compat.is_built(self._optimizer)):
            self._state().scatter(_MOMENTS)
        self._has_moments = True

    def _clip(self) -> None:
        """As Keras does, by norms over all ranks' shards."""
        optimizer, own = self._optimizer, [x.gradient[x.own_active] for x in self._blocks]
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
