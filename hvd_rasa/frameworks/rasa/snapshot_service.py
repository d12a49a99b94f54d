"""Rank 0 stores every rank's snapshots of `rasa train`, until the model's archive is on disk."""

from __future__ import annotations

import contextlib
import inspect
import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from hvd_rasa.cluster.job import current_job
from hvd_rasa.cluster.rank0_server import Rank0Server, rank0_server
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.frameworks.rasa import Stock
from hvd_rasa.snapshots.store import Identity, Snapshot, Store, digest, report_leftovers
from hvd_rasa.util.files import whole_file
from hvd_rasa.util.notices import is_restart, supervisor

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
    _state.server = None


def is_open() -> bool:
    return _state.server is not None


def starts_afresh() -> bool:
    """Whether `--force` was given."""
    return _state.starts_afresh


def latest(name: str, identity: Identity) -> Snapshot | None:
    assert _state.server
    return _state.server.call(_open, name, identity)


def save(name: str, snapshot: Snapshot) -> None:
    assert _state.server
    _state.server.call(_save, name, snapshot)


def keep_output(key: str, pickled: bytes) -> None:
    """See `graph/kept_outputs.py`."""
    assert _state.server
    _state.server.call(_write_output, key, pickled)


def kept_output(key: str) -> bytes | None:
    assert _state.server
    return _state.server.call(_read_output, key)


def note_config(stock: Stock, path: str) -> object:
    """Wraps `read_model_configuration`, which is first called before Rasa rewrites the file."""
    _state.sources.setdefault("config", os.stat(path))
    return stock(path)


def note_force(stock: Stock, *args: object, **kwargs: object) -> object:
    """Wraps `GraphTrainer.train`. `--force` asks for training afresh, so nothing is resumed."""
    given = inspect.signature(stock).bind(*args, **kwargs).arguments
    _state.starts_afresh = given.get("force_retraining", False)
    if _state.starts_afresh and is_open():
        current_job().stopper.advise("the command again without --force")
    return stock(*args, **kwargs)


def remove_all_after(stock: Stock, *args: object, **kwargs: object) -> object:
    """Wraps `LocalModelStorage.create_model_package`, after which no snapshot is needed."""
    metadata = stock(*args, **kwargs)
    for folder in _folder().glob("outputs-*") if is_open() else ():
        shutil.rmtree(folder, ignore_errors=True)
    while _state.stores:
        for store in _state.stores.popitem()[1]:
            store.close(succeeded=True)
    if is_open():
        report_leftovers(_folder())
        with contextlib.suppress(OSError):
            _folder().rmdir()
    return metadata


def split_alike(
    stock: Stock, data: object, number_of_test_examples: int, random_seed: int | None
) -> object:
    """Wraps `RasaModelData.split`, since a resumed run must hold out the same examples."""
    return stock(data, number_of_test_examples, 0 if random_seed is None else random_seed)


def _folder() -> Path:
    return Path(current_job().settings.snapshot_dir or _FOLDER)


def _output_file(key: str) -> Path:
    watcher = supervisor()
    assert watcher
    settings = current_job().settings.changing_the_model()  # The validation file is among them.
    return _folder() / f"outputs-{watcher.job}" / f"{key}-{digest(settings)}"


def _write_output(key: str, pickled: bytes) -> None:
    with contextlib.suppress(OSError, HvdRasaError):  # A restart would only take longer.
        _output_file(key).parent.mkdir(parents=True, exist_ok=True)
        with whole_file(_output_file(key)) as file:
            file.write(pickled)


def _read_output(key: str) -> bytes | None:
    return _output_file(key).read_bytes() if _output_file(key).exists() else None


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
