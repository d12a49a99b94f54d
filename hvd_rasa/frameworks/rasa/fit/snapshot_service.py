"""Rank 0 stores every rank's snapshots of `rasa train`, until the model's archive is on disk."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path

from hvd_rasa.cluster.control.remote_calls import Rank0Server, rank0_server
from hvd_rasa.cluster.job import current_job
from hvd_rasa.frameworks.rasa import Stock
from hvd_rasa.snapshots.store import Identity, Snapshot, Store, report_leftovers
from hvd_rasa.util.notices import is_restart

_FOLDER = os.path.join(".rasa", "snapshots")


@dataclass
class _State:
    server: Rank0Server | None = None
    starts_afresh: bool = False
    sources: dict[str, os.stat_result] = field(default_factory=dict)  # See `Store`.
    # Each component's stores, in order, since a subclass may call `fit` more than once.
    stores: dict[str, list[Store]] = field(default_factory=dict)


_state = _State()  # A global, because other ranks reach it on rank 0 through `_open` and `_save`.


def start() -> None:
    """A collective."""
    _state.server, _state.sources = rank0_server(), {}


def close() -> None:
    """A failed training's snapshots stay, and a later one in this process can use them."""
    _state.server = None
    _close_stores(succeeded=False)


def is_open() -> bool:
    return _state.server is not None


def latest(name: str, identity: Identity) -> Snapshot | None:
    assert _state.server
    return _state.server.call(_open, name, identity)


def save(name: str, snapshot: Snapshot) -> None:
    assert _state.server
    _state.server.call(_save, name, snapshot)


def note_config(stock: Stock, path: str) -> object:
    """Wraps `read_model_configuration`, which is first called before Rasa rewrites the file."""
    _state.sources.setdefault("config", os.stat(path))
    return stock(path)


def note_force(is_given: bool) -> None:
    """`--force` asks for training afresh, so nothing is resumed."""
    _state.starts_afresh = is_given
    if is_given and is_open():
        current_job().stopper.advise("the command again without --force")


def remove_all() -> None:
    """Removes this training's snapshots, once its model is on disk."""
    _close_stores(succeeded=True)
    if is_open():
        report_leftovers(_folder())


def split_alike(
    stock: Stock, data: object, number_of_test_examples: int, random_seed: int | None
) -> object:
    """Wraps `RasaModelData.split`, since a resumed run must hold out the same examples."""
    return stock(data, number_of_test_examples, 0 if random_seed is None else random_seed)


def _close_stores(succeeded: bool) -> None:
    while _state.stores:
        for store in _state.stores.popitem()[1]:
            store.close(succeeded)


def _folder() -> Path:
    return Path(current_job().settings.snapshot_dir or _FOLDER)


def _open(name: str, identity: Identity) -> Snapshot | None:
    chosen, earlier = current_job().settings.snapshot_dir, _state.stores.setdefault(name, [])
    for store in earlier:
        store.close(succeeded=False)
    details = {**identity.details, "place among the component's fits": str(len(earlier))}
    store = Store(_folder(), name, Identity(identity.names, details), not chosen, _state.sources)
    earlier.append(store)
    return None if _state.starts_afresh and not is_restart() else store.latest()


def _save(name: str, snapshot: Snapshot) -> None:
    _state.stores[name][-1].save(snapshot)
