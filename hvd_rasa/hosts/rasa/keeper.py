"""Rank 0 keeps the snapshots of `rasa train`, until the model's archive is on disk."""

from __future__ import annotations

import os
from typing import Any, Mapping

from hvd_rasa.cluster.job import current_job
from hvd_rasa.cluster.leader import Leader
from hvd_rasa.snapshots.store import Snapshot, Store

_FOLDER = os.path.join(".rasa", "snapshots")
_leader: list[Leader] = []
_stores: dict[str, Store] = {}


def start() -> None:
    """A collective."""
    _leader.append(Leader())


def is_open() -> bool:
    return bool(_leader)


def latest(name: str, identity: Mapping[str, str]) -> Snapshot | None:
    return _leader[0].call(_open, name, identity)


def save(name: str, snapshot: Snapshot) -> None:
    _leader[0].call(_save, name, snapshot)


def remove_all_after(stock: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps `LocalModelStorage.create_model_package`."""
    metadata = stock(*args, **kwargs)
    while _stores:
        _stores.popitem()[1].close(succeeded=True)
    return metadata


def split_alike(stock: Any, data: Any, number_of_test_examples: int, random_seed: Any) -> Any:
    """Wraps `RasaModelData.split`, since a resumed run must hold out the same examples."""
    return stock(data, number_of_test_examples, 0 if random_seed is None else random_seed)


def _open(name: str, identity: Mapping[str, str]) -> Snapshot | None:
    if name in _stores:  # A subclass may fit more than once.
        _stores[name].close(succeeded=True)
    _stores[name] = Store(current_job().settings.snapshot_dir or _FOLDER, name, identity)
    return _stores[name].latest()


def _save(name: str, snapshot: Snapshot) -> None:
    _stores[name].save(snapshot)
