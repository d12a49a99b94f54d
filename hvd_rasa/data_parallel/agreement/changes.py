"""Gives all ranks what a user's callback changed on one of them: variables, or a stop."""

from __future__ import annotations

from typing import Callable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from hvd_rasa.cluster.collectives.group import Lockstep
from hvd_rasa.compat import keras
from hvd_rasa.compat.fitting import loss_weights_of
from hvd_rasa.compat.layers import layers_of, tf_variable, variable_key, weights_of
from hvd_rasa.compat.optimizers import OPTIMIZER_TYPES, optimizer_state
from hvd_rasa.data_parallel.user_code import is_users, variables_behind
from hvd_rasa.kernels.arrays import checksum

Variables = Mapping[str, tf.Variable]
_BATCH_HOOKS = {
    "begin": ("on_train_batch_begin", "on_batch_begin"),
    "end": ("on_train_batch_end", "on_batch_end"),
}
# Keras's own callbacks that may change variables between two batches.
_MAY_CHANGE = ("LambdaCallback", "SwapEMAWeights")


def loose_variables(model: keras.Model) -> dict[str, tf.Variable]:
    """Those that a step may read, but that are no weights: one in a loss's closure, say."""
    optimizer = getattr(model, "optimizer", None)
    known = [*weights_of(model), *(v for metric in model.metrics for v in metric.variables)]
    if isinstance(optimizer, OPTIMIZER_TYPES):
        known += optimizer_state(optimizer)
    keys, found = set(map(variable_key, known)), {}
    # Each kind is numbered by itself, since a replica need not have the same optimizer.
    for kind, roots in (
        ("setting", [optimizer]),
        ("loose", [*layers_of(model), loss_weights_of(model)]),
    ):
        new = {key: v for v in variables_behind(*roots) if (key := variable_key(v)) not in keys}
        found.update({f"{kind}/{place}": variable for place, variable in enumerate(new.values())})
        keys.update(new)
    return found


def assign_by_name(variables: Variables, values: Mapping[str, np.ndarray]) -> None:
    """Those that have a value of their own shape."""
    for name, variable in variables.items():
        if name in values and tuple(variable.shape) == np.shape(values[name]):
            variable.assign(values[name])


def values_of(variables: Variables) -> dict[str, np.ndarray]:
    return {name: variable.numpy() for name, variable in variables.items()}


def state_of(
    model: keras.Model, optimizers: Sequence[keras.optimizers.Optimizer]
) -> dict[str, tf.Variable]:
    """All that decides a model's next update, by names that are the same on all ranks."""
    state = {f"weights/{place}": weight for place, weight in enumerate(weights_of(model))}
    for number, optimizer in enumerate(optimizers):
        for place, variable in enumerate(optimizer_state(optimizer)):
            state[f"optimizer {number}/{place}"] = variable
    return {**state, **loose_variables(model)}


def has_batch_hook(
    callbacks: Sequence[keras.callbacks.Callback], moments: Sequence[str] = ("begin", "end")
) -> bool:
    return any(
        name in vars(callback)
        or getattr(type(callback), name) is not getattr(keras.callbacks.Callback, name)
        for callback in callbacks
        for when in moments
        for name in _BATCH_HOOKS[when]
    )


def acts_on_batches(callbacks: Sequence[keras.callbacks.Callback], when: str) -> bool:
    """Whether one of them may change variables at the "begin" or the "end" of a batch."""
    able = [x for x in callbacks if is_users(type(x)) or type(x).__name__ in _MAY_CHANGE]
    return has_batch_hook(able, [when])


class ChangeWatch:
    """Call `remember` before the user's code, `compare` after it, and then `share` on all ranks."""

    def __init__(self, ranks: Lockstep, find: Callable[[], Variables], watches: bool) -> None:
        """`watches` is False on a rank that runs none of the user's code."""
        self._ranks, self._find, self._watches = ranks, find, watches and ranks.size > 1
        self._watched: _Watched | None = None
        self._before: list[tf.Tensor] | None = None
        self._changed: set[str] = set()

    def refresh(self) -> None:
        """Looks for the variables again, since a step or a callback may have made more."""
        found = {
            f"{name} {list(variable.shape)}": tf_variable(variable)
            for name, variable in self._find().items()
        }
        if self._watched is None or not self._watched.holds(found):
            self._watched = _Watched(found)

    def remember(self, each_batch: bool = False) -> None:
        """With `each_batch`, the variables are read and compared by traced functions."""
        if self._watches:
            if not (each_batch and self._watched):
                self.refresh()
            assert self._watched
            self._each_batch = each_batch
            self._before = (self._watched.traced_read if each_batch else self._watched.read)()

    def compare(self) -> None:
        before, self._before, watched = self._before, None, self._watched
        if before and watched:
            same = (watched.traced_same if self._each_batch else watched.same)(before).numpy()
            self._changed.update(name for name, kept in zip(watched.variables, same) if not kept)

    def share(self, stop: bool) -> bool:
        """A collective. Says whether any rank wants to stop.

        Where several ranks changed one variable, the lowest of them has its way.
        """
        ranks, changed, self._changed = self._ranks, self._changed, set()
        variables = self._watched.variables if self._watched else {}
        values = {name: np.asarray(variables[name]) for name in sorted(changed & set(variables))}
        mine = {name: checksum(value) for name, value in values.items()}
        stops, everyones = zip(*ranks.allgather("sharing what callbacks changed", (stop, mine)))
        if any(everyones):
            self._copy(values, everyones)
        return any(stops)

    def _copy(self, values: dict[str, np.ndarray], checksums: Sequence[dict[str, int]]) -> None:
        ranks = self._ranks
        sources = {name: rank for rank in reversed(range(ranks.size)) for name in checksums[rank]}
        if self._watched is None or not set(sources) <= set(self._watched.variables):
            self.refresh()
        assert self._watched
        variables, mine = self._watched.variables, checksums[ranks.rank]
        # A callback that runs on all ranks mostly makes the same change, and then nothing travels.
        stale = [
            name
            for name, source in sources.items()
            if name in variables and mine.get(name) != checksums[source][name]
        ]
        wanted = {
            name for theirs in ranks.allgather("asking for changes", stale) for name in theirs
        }
        for source in sorted({sources[name] for name in wanted}):
            offer = {
                x: value for x, value in values.items() if x in wanted and sources[x] == source
            }
            for name, value in ranks.broadcast("copying changes", offer, source).items():
                if name in stale:
                    variables[name].assign(value)


class _Watched:
    """Reading copies nothing: TensorFlow copies a buffer that is held when it is next written."""

    def __init__(self, variables: Variables) -> None:
        self.variables = variables
        self.traced_read = tf.function(self.read, autograph=False)
        self.traced_same = tf.function(self.same, autograph=False)

    def holds(self, variables: Variables) -> bool:
        return list(map(id, variables.values())) == list(map(id, self.variables.values()))

    def read(self) -> list[tf.Tensor]:
        return [variable.read_value() for variable in self.variables.values()]

    def same(self, before: Sequence[tf.Tensor]) -> tf.Tensor:
        return tf.stack([tf.reduce_all(tf.equal(*pair)) for pair in zip(self.read(), before)])
