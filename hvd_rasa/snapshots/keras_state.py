"""What a snapshot holds of a Keras model that every rank has, and of its callbacks."""

from __future__ import annotations

import numbers
from typing import Any, Mapping, Sequence

import numpy as np

from hvd_rasa.cluster.ranks import world
from hvd_rasa.snapshots.store import Snapshot

# What early stopping, checkpoints and rate reductions remember.
_MEMORY = ("best", "best_epoch", "wait", "cooldown_counter")


def capture(alike: Sequence[Any], own: Sequence[Any]) -> dict[str, np.ndarray]:
    """A collective, whose result is on rank 0. `own` variables may differ between ranks."""
    ranks = world()
    everyones = ranks.allgather("taking a snapshot", [variable.numpy() for variable in own])
    if ranks.rank:
        return {}
    arrays = {f"all/{place}": variable.numpy() for place, variable in enumerate(alike)}
    for rank, values in enumerate(everyones):
        arrays.update({f"rank {rank}/{place}": value for place, value in enumerate(values)})
    return arrays


def restore(arrays: Mapping[str, np.ndarray], alike: Sequence[Any], own: Sequence[Any]) -> None:
    for place, variable in enumerate(alike):
        variable.assign(arrays[f"all/{place}"])
    for place, variable in enumerate(own):
        variable.assign(arrays.get(f"rank {world().rank}/{place}", arrays[f"rank 0/{place}"]))


def capture_callbacks(callbacks: Sequence[Any]) -> dict[str, np.ndarray]:
    arrays = {}
    for prefix, callback in _named(callbacks):
        for name in _MEMORY:
            if isinstance(value := getattr(callback, name, None), numbers.Real):
                arrays[f"{prefix}/{name}"] = np.array(value)
        for place, weight in enumerate(getattr(callback, "best_weights", None) or []):
            arrays[f"{prefix}/best_weights/{place}"] = weight
    return arrays


def restore_callbacks(snapshot: Snapshot, callbacks: Sequence[Any]) -> None:
    arrays = snapshot.arrays
    for prefix, callback in _named(callbacks):
        for name in _MEMORY:
            if f"{prefix}/{name}" in arrays:
                setattr(callback, name, arrays[f"{prefix}/{name}"].item())
        if best := [arrays[name] for name in arrays if name.startswith(f"{prefix}/best_weights/")]:
            callback.best_weights = best


def _named(callbacks: Sequence[Any]) -> list[tuple[str, Any]]:
    """By class, since some ranks may have callbacks that others lack."""
    kinds = [type(callback).__name__ for callback in callbacks]
    return [
        (f"{kind} {kinds[:place].count(kind)}", callback)
        for place, (kind, callback) in enumerate(zip(kinds, callbacks))
    ]
