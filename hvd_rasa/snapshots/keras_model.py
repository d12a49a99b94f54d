"""What a snapshot holds of a Keras model, and how it tells that model and its data from others."""

from __future__ import annotations

import contextlib
import warnings
from typing import Mapping, Sequence

import numpy as np
import tensorflow as tf

from hvd_rasa.cluster.ranks import world
from hvd_rasa.compat import keras
from hvd_rasa.compat.layers import global_seed, layers_of, own_name, own_weights
from hvd_rasa.data_parallel.agreement.changes import assign_by_name, loose_variables, values_of
from hvd_rasa.kernels.arrays import checksum


class ReplicaState:
    def __init__(
        self, model: keras.Model, alike: Sequence[tf.Variable], own: Sequence[tf.Variable]
    ) -> None:
        """The `own` variables, such as batch norm's statistics, may differ between ranks."""
        self._alike = {f"all/{place}": variable for place, variable in enumerate(alike)}
        self._loose, self._own = loose_variables(model), own

    def capture(self) -> dict[str, np.ndarray]:
        """A collective, whose result is on rank 0."""
        ranks = world()
        everyones = ranks.allgather("taking a snapshot", [each.numpy() for each in self._own])
        if ranks.rank:
            return {}
        arrays = values_of({**self._alike, **self._loose})
        for rank, values in enumerate(everyones):
            arrays.update({f"rank {rank}/{place}": value for place, value in enumerate(values)})
        return arrays

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        for name, variable in self._alike.items():
            variable.assign(arrays[name])
        assign_by_name(self._loose, arrays)
        for place, variable in enumerate(self._own):
            variable.assign(arrays.get(f"rank {world().rank}/{place}", arrays[f"rank 0/{place}"]))


def describe_data(arguments: Mapping[str, object], *names: str) -> list[object]:
    """Arrays are known by their contents, and a dataset only by the types of its batches."""
    return [
        checksum(x)
        if isinstance(x, np.ndarray) and x.dtype != object
        else str(getattr(x, "element_spec", x if isinstance(x, int) else None))
        for x in tf.nest.flatten([arguments.get(name) for name in names])
    ]


def connections(model: keras.Model) -> object:
    """Of a functional model, with each layer's number in place of its generated name."""
    with contextlib.suppress(Exception):  # A layer need not have a config.
        layers = model.get_config()["layers"]
        numbers = {layer["config"]["name"]: number for number, layer in enumerate(layers)}
        return [
            [numbers.get(x, x) if isinstance(x, str) else x for x in tf.nest.flatten(nodes)]
            for nodes in ((layer["class_name"], layer.get("inbound_nodes")) for layer in layers)
        ]
    return None


def starting_weights(model: keras.Model) -> list[int]:
    """Without a seed, fresh random weights differ in every run, and so must not count."""
    is_seeded = global_seed() is not None
    return [
        checksum(weight)
        for layer in layers_of(model)
        if not isinstance(layer, keras.metrics.Metric)
        for weight in own_weights(layer)
        if _repeats(layer, weight, is_seeded)
    ]


def _repeats(layer: keras.layers.Layer, weight: tf.Variable, is_seeded: bool) -> bool:
    """Whether this weight is known to start from the same values in every run of the script.

    A random initializer of Keras's gives the same values each time it is called, even with no
    seed. So a weight that differs from those was loaded or set.
    """
    name = own_name(weight)
    names = (f"{name}_initializer", f"{name.partition('_')[0]}_initializer")
    initializer = next((getattr(layer, each) for each in names if hasattr(layer, each)), None)
    if is_seeded or initializer is None or not type(initializer).__module__.startswith("keras."):
        return is_seeded
    if initializer.get_config().get("seed", 0) is not None:  # It is constant, or has its own seed.
        return True
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Keras 2 warns that the values will be the same.
        return not np.array_equal(initializer(tuple(weight.shape), weight.dtype), weight)
