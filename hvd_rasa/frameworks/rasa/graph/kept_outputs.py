"""Keeps what graph nodes have prepared, so that a job that `hvd-rasa run` restarts need not again.

Rasa's cache holds neither featurised messages nor stories, and nothing of another rank's until the
end. These are pickles, so they lie only in the supervisor's private folder, and end with it. Where
rank 0 is on another node than the supervisor, nothing is kept.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import pickle
import stat
import time
from pathlib import Path
from typing import NamedTuple

from rasa.engine.runner.dask import DaskGraphRunner
from rasa.engine.storage.resource import Resource
from rasa.graph_components.providers.training_tracker_provider import TrainingTrackerProvider

from hvd_rasa.cluster.control.remote_calls import rank0_server
from hvd_rasa.cluster.job import current_job
from hvd_rasa.frameworks.rasa.cache.keys import Entry, changed_reads
from hvd_rasa.frameworks.rasa.fit import snapshot_service
from hvd_rasa.snapshots.checkpointer import SECONDS
from hvd_rasa.snapshots.store import digest
from hvd_rasa.util.notices import supervisor

_DIGEST_BYTES = hashlib.sha1().digest_size


class Kept(NamedTuple):
    entry: Entry
    output: object  # None if it was not worth keeping.
    files: dict[Path, bytes]


class KeptOutputs:
    def __init__(self, runner: DaskGraphRunner) -> None:
        # No key covers the model that is fine-tuned.
        is_wanted = snapshot_service.is_open() and not runner._execution_context.is_finetuning
        watcher = supervisor() if is_wanted else None
        self.has_some = bool(watcher and watcher.restarts)
        self._keeps = bool(watcher and watcher.may_restart)
        self._runner, self._last = runner, time.monotonic()

    def keep(self, entry: Entry, output: object, feeds_a_model: bool) -> None:
        """Messages are large, so within the pipeline they are kept only as often as snapshots."""
        if not self._keeps:
            return
        files: dict[Path, bytes] = {}
        interval = current_job().settings.snapshot_seconds or SECONDS
        if isinstance(output, Resource):
            files = read_files(storage_of(self._runner), output.name)
        elif feeds_a_model or time.monotonic() - self._last >= interval:
            self._last = time.monotonic()
        else:
            output = None
        try:
            pickled = pickle.dumps(Kept(entry, output, files), pickle.HIGHEST_PROTOCOL)
        except Exception:  # A component may put anything in a message, as spaCy does.
            pickled = pickle.dumps(Kept(entry._replace(output=None), None, {}))
        rank0_server().call(_write, entry.key, pickled)

    def find(self, name: str, key: str | None, outputs: dict[str, object]) -> Kept | None:
        """Ask in the graph's order, with the `outputs` so far."""
        if not (pickled := key and rank0_server().call(_read, key)):
            return None
        kept: Kept = pickle.loads(pickled)
        if changed_reads(kept.entry.fingerprint):
            return None
        node = self._runner._graph_schema.nodes[name]
        if node.uses is TrainingTrackerProvider:  # Rasa compares domains by identity.
            for tracker in kept.output if isinstance(kept.output, list) else ():
                tracker.domain = outputs[node.needs["domain"]]
        write_files(storage_of(self._runner), kept.files)
        return kept


def storage_of(runner: DaskGraphRunner) -> Path:
    """The folder in which a graph's components save their files."""
    return next(iter(runner._instantiated_nodes.values()))._model_storage._storage_path


def read_files(top: Path, part: str = "") -> dict[Path, bytes]:
    found = (top / part).rglob("*")
    return {path.relative_to(top): path.read_bytes() for path in found if path.is_file()}


def write_files(top: Path, files: dict[Path, bytes]) -> None:
    for path, content in files.items():
        (top / path).parent.mkdir(parents=True, exist_ok=True)
        (top / path).write_bytes(content)


def _file(key: str) -> Path:
    """Raises unless only this user can have written it: another node has the folder by chance."""
    watcher = supervisor()
    assert watcher
    status = os.lstat(watcher.folder)
    if (status.st_uid, status.st_mode) != (os.geteuid(), stat.S_IFDIR | stat.S_IRWXU):
        raise PermissionError(watcher.folder)
    settings = current_job().settings.changing_the_model()  # The validation file is among them.
    return Path(watcher.folder, f"{key}-{digest(settings)}")


def _write(key: str, pickled: bytes) -> None:
    with contextlib.suppress(OSError):  # A restart would only take longer.
        _file(key).touch(0o600)
        with open(_file(key), "wb") as file:
            file.writelines([hashlib.sha1(pickled).digest(), pickled])


def _read(key: str) -> bytes | None:
    with contextlib.suppress(OSError), open(_file(key), "rb") as file:
        expected, pickled = file.read(_DIGEST_BYTES), file.read()
        if hashlib.sha1(pickled).digest() == expected:  # A kill may have cut it short.
            return pickled
    return None
