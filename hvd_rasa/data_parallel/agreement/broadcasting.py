"""Gives all ranks the same weights and optimizer state."""

from __future__ import annotations

import numbers
from typing import Sequence

import numpy as np
import tensorflow as tf

from hvd_rasa.cluster.collectives.graph_calls import refuse_strategy
from hvd_rasa.cluster.ranks import world
from hvd_rasa.compat import keras
from hvd_rasa.compat.graphs import unconverted
from hvd_rasa.compat.layers import is_variable, reseed_layers, variable_key, weights_of
from hvd_rasa.compat.optimizers import (
    OPTIMIZER_TYPES,
    awaits_slots,
    build_optimizer,
    is_built,
    optimizer_state,
    rate_variable,
    trained_by,
)
from hvd_rasa.data_parallel.agreement.changes import assign_by_name, loose_variables, values_of
from hvd_rasa.data_parallel.agreement.comparison import copy_from
from hvd_rasa.data_parallel.batch_norm import synchronise_batch_norm
from hvd_rasa.data_parallel.collectives import broadcast_tensor, checked_root
from hvd_rasa.data_parallel.randomness import key_of
from hvd_rasa.data_parallel.update.synchroniser import synchroniser_of, synchronisers_of
from hvd_rasa.errors import HvdRasaError, invalid


@unconverted
def broadcast(
    model: keras.layers.Layer | tf.Module | Sequence[tf.Variable] | tf.Tensor | float,
    optimizer: keras.optimizers.Optimizer | int | None = None,
    root_rank: int = 0,
    name: str | None = None,
) -> tf.Tensor | None:
    """Copies the root's weights, trainable or not, and its optimizer's state to all ranks.

    `model` is a Keras model or layer, a `tf.Module`, or a list of variables. `optimizer` defaults
    to those that the model holds. Given numbers, it is Horovod's `broadcast(value, root_rank)`,
    and returns the root's.
    """
    if _is_value(model):
        return broadcast_tensor(model, root_rank if optimizer is None else optimizer, name)
    _broadcast_model(model, optimizer, checked_root(root_rank))
    return None


def _is_value(thing: object) -> bool:
    if isinstance(thing, (list, tuple)):
        return bool(thing) and not is_variable(thing[0]) and _is_value(thing[0])
    is_array = isinstance(thing, (numbers.Number, np.ndarray, np.generic))
    return is_array or tf.is_tensor(thing) or is_variable(thing)


def _broadcast_model(
    model: keras.layers.Layer | tf.Module | Sequence[tf.Variable],
    optimizer: keras.optimizers.Optimizer | None,
    root_rank: int,
) -> None:
    ranks = world()
    refuse_strategy()
    if not tf.executing_eagerly():
        raise HvdRasaError("Call hvd_rasa.broadcast outside tf.function, before the first step.")
    if optimizer is not None and not isinstance(optimizer, OPTIMIZER_TYPES):
        raise invalid("optimizer", optimizer, "a Keras optimizer")
    if isinstance(model, (list, tuple)):
        weights = list(model)
    elif isinstance(model, (keras.layers.Layer, tf.Module)):
        weights = weights_of(model)
    else:
        raise invalid("model", model, "a Keras model, a tf.Module or a list of variables")
    if not any(ranks.allgather("broadcasting", bool(weights))):
        raise HvdRasaError("The model has no weights to broadcast yet. Build or call it first.")
    if ranks.size == 1:
        return

    if isinstance(model, keras.layers.Layer):
        synchronise_batch_norm(model)
        if ranks.rank:  # Scripts often give all ranks one seed, and so the same dropout.
            reseed_layers(model, lambda seed: int(key_of(abs(seed), ranks.rank)[0]))
    copy_from(ranks, root_rank, weights)
    if isinstance(model, keras.Model):
        loose = loose_variables(model)
        assign_by_name(loose, ranks.broadcast("broadcasting", values_of(loose), root_rank))
    optimizers = _optimizers_of(model) if optimizer is None else [optimizer]
    trainable = []
    if isinstance(model, keras.layers.Layer) and model.built and len(optimizers) == 1:
        trainable = model.trainable_weights
    for each in optimizers:
        _broadcast_optimizer(each, weights, trainable, root_rank)


def _optimizers_of(model: keras.Model) -> list[keras.optimizers.Optimizer]:
    if isinstance(model, (list, tuple)):
        return []
    if synchronisers := synchronisers_of(model):
        return [synchroniser.optimizer for synchroniser in synchronisers]
    optimizer = getattr(model, "optimizer", None)
    return [optimizer] if isinstance(optimizer, OPTIMIZER_TYPES) else []


def _broadcast_optimizer(
    optimizer: keras.optimizers.Optimizer,
    weights: list[tf.Variable],
    trainable: list[tf.Variable],
    root: int,
) -> None:
    """After a restore on the root alone, only its optimizer has slots."""
    ranks, places = world(), None
    synchroniser = synchroniser_of(optimizer)
    if synchroniser:
        optimizer = synchroniser.optimizer
        synchroniser.expect_same_weights()
        if synchroniser.options.shard_update:
            _broadcast_without_moments(optimizer, root)
            return
    if trainable and awaits_slots(optimizer):
        build_optimizer(optimizer, trainable)
    if is_built(optimizer):
        place_of = {variable_key(v): place for place, v in enumerate(weights)}
        trained = trained_by(optimizer, weights)
        places = [place_of.get(variable_key(variable)) for variable in trained]
    for theirs in ranks.allgather("broadcasting an optimizer", places):
        if theirs and None not in theirs:
            build_optimizer(optimizer, [weights[place] for place in theirs])
    copy_from(ranks, root, optimizer_state(optimizer))


def _broadcast_without_moments(optimizer: keras.optimizers.Optimizer, root: int) -> None:
    """For a sharded optimizer, whose next update shares out the moments that rank 0 has."""
    if root and any(world().allgather("broadcasting", is_built(optimizer))):
        raise HvdRasaError("A sharded optimizer's state can be broadcast only from rank 0.")
    shared = [optimizer.iterations, rate_variable(optimizer)]
    copy_from(world(), root, [variable for variable in shared if variable is not None])
