"""The last link for `shard_update`, as in ZeRO stage 1.

A rank keeps Adam's moments for only its part of the weights. It updates that part, and the ranks
allgather the new weights.
"""

from __future__ import annotations

from typing import Sequence

import numpy as np
import tensorflow as tf

from hvd_rasa.cluster.collectives.backend import Backend
from hvd_rasa.cluster.collectives.graph_calls import call_numpy
from hvd_rasa.cluster.collectives.group import Group
from hvd_rasa.compat import keras
from hvd_rasa.compat.layers import tf_variable, variable_name
from hvd_rasa.compat.optimizers import (
    ADAMS,
    adam_moments,
    clipped,
    current_rate,
    is_built,
    weight_decay_of,
)
from hvd_rasa.data_parallel.update.chain import Gradient, fused_adam
from hvd_rasa.data_parallel.update.layout import Layout
from hvd_rasa.errors import HvdRasaError


def refuse_with_shards(what: str) -> HvdRasaError:
    return HvdRasaError(f"shard_update=True does not work with {what}. Leave one of them out.")


def require_shardable(
    optimizer: keras.optimizers.Optimizer, variables: Sequence[tf.Variable] = ()
) -> None:
    kind = type(optimizer)
    if kind not in ADAMS:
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


class ShardedAdam:
    def __init__(self, adam: keras.optimizers.Adam, layout: Layout, backend: Backend) -> None:
        require_shardable(adam, layout.variables)
        self._adam, self._layout, self._backend, ranks = adam, layout, backend, backend.ranks
        self._group = Group(ranks.comm)
        self._bounds = [layout.length * rank // ranks.size for rank in range(ranks.size + 1)]
        self._own = own = slice(*self._bounds[ranks.rank : ranks.rank + 2])
        with tf.init_scope():
            self._weights, *self._moments = (
                tf.Variable(tf.zeros([own.stop - own.start]), trainable=False) for _ in range(3)
            )
            self._has_moments = tf.Variable(False, trainable=False)

    def __call__(self, gradient: Gradient) -> None:
        """A collective."""
        (values, variables, used), adam, layout = gradient, self._adam, self._layout
        tf.cond(self._has_moments, lambda: None, self._scatter_moments)
        rate, weights = current_rate(adam), map(tf_variable, variables)
        decayed = [x - x * d * rate if (d := weight_decay_of(adam, x)) else x for x in weights]
        self._weights.assign(layout.join(decayed)[self._own])
        before = [moment.read_value() for moment in self._moments] if used else []
        own = layout.join(clipped(adam, values))[self._own]
        fused_adam(adam)(own, self._weights, *self._moments)
        flags = [used.get(place, True) for place in range(len(variables))]
        for moment, old in zip(self._moments, before):
            moment.assign(tf.where(tf.repeat(flags, layout.lengths)[self._own], moment, old))
        whole = self._weights.read_value()
        if self._group.size > 1:
            (whole,) = self._backend.concatenate("sharing weights", whole)
        for variable, value, is_used in zip(variables, layout.split(whole), flags):
            value = value if variable.constraint is None else variable.constraint(value)
            variable.assign(value if is_used is True else tf.where(is_used, value, variable))
        adam.iterations.assign_add(1)

    def gather_state(self, as_a_copy: bool) -> None:
        """A collective. Gives the moments to rank 0's optimizer."""
        if not self._has_moments:
            return
        self._has_moments.assign(as_a_copy)
        if parts := self._group.gather(np.stack(self._moments)):
            # The instance's own `build` makes no moments.
            type(self._adam).build(self._adam, self._layout.variables)
            for slots, whole in zip(self._slots(), np.concatenate(parts, 1)):
                for slot, value in zip(slots, self._layout.split(whole)):
                    slot.assign(value)

    def _scatter_moments(self) -> None:
        """Rank 0's optimizer has some if it was loaded, or after `gather_state`."""

        def scatter() -> list[np.ndarray]:
            if not self._backend.ranks.broadcast("sharding moments", is_built(self._adam)):
                return [np.zeros([2, *self._weights.shape], np.float32)]
            slots = [] if self._group.rank else self._slots()
            wholes = np.array([np.concatenate([x.numpy().ravel() for x in row]) for row in slots])
            return [self._group.scatter(np.split(wholes, self._bounds[1:-1], -1))]

        (mine,) = call_numpy(scatter, [], [tf.float32])
        for moment, value in zip(self._moments, tf.unstack(mine, 2)):
            moment.assign(value)
        self._has_moments.assign(True)

    def _slots(self) -> list[Sequence[tf.Variable]]:
        """The optimizer's first moments, and its second."""
        return list(zip(*(adam_moments(self._adam, x) for x in self._layout.variables)))
