"""What a snapshot holds of a Keras model of which every rank has a replica."""

from __future__ import annotations

from typing import Mapping, Sequence

import numpy as np
import tensorflow as tf

from hvd_rasa.cluster.ranks import world
from hvd_rasa.compat.version import keras
from hvd_rasa.data_parallel.agreement.changes import assign_by_name, loose_variables, values_of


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
