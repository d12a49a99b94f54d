"""One training's snapshots in a folder that other jobs may use too. Only rank 0 has a store."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any, Mapping, NamedTuple

import numpy as np

from hvd_rasa.console import say
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.snapshots.archive import Archive, Unreadable, write_archive

_KEPT = 2


class Snapshot(NamedTuple):
    epoch: int  # Whole epochs that are done.
    step: int  # Steps of the next that are done.
    facts: dict[str, Any]
    arrays: dict[str, np.ndarray]

    @property
    def position(self) -> str:
        return f"epoch {self.epoch + 1}, step {self.step}"


def digest(value: Any) -> str:
    """Of anything that JSON can hold. Another object counts by its class, which does not vary."""

    def plain(other: Any) -> Any:
        return (
            other.tolist() if isinstance(other, (np.ndarray, np.generic)) else type(other).__name__
        )

    return hashlib.sha256(json.dumps(value, default=plain, skipkeys=True).encode()).hexdigest()[:16]


class Store:
    def __init__(self, folder: str | Path, name: str, identity: Mapping[str, str]) -> None:
        """`identity` has a digest for each thing, such as "data", that must stay the same."""
        self._folder, self._name, self._identity = Path(folder), name, dict(identity)
        self._family = re.sub(r"[^\w.]", "_", name)[:100]
        self._stem = f"{self._family}-{digest(self._identity)}"
        try:
            self._lock = self._take_lock()
        except OSError as error:
            raise HvdRasaError(f"Snapshots cannot be kept in {folder}: {error.strerror}.") from None
        if self._lock is None:
            say(f"warning: another job is training the same {name}, so this one has no snapshots")

    def latest(self) -> Snapshot | None:
        if self._lock is None:
            return None
        for path in reversed(self._files(self._stem)):
            try:
                archive = Archive(path)
                facts, arrays = archive.facts, {name: archive[name] for name in archive.names}
                return Snapshot(facts["epoch"], facts["step"], facts["more"], arrays)
            except Unreadable as problem:
                say(f"warning: a snapshot is not used: {problem}")
        self._explain_others()
        return None

    def save(self, snapshot: Snapshot) -> None:
        if self._lock is None:
            return
        earlier = self._files(self._stem)
        path = self._folder / f"{self._stem}-{_number(earlier[-1]) + 1 if earlier else 1}.snapshot"
        position = {"epoch": snapshot.epoch, "step": snapshot.step}
        facts = {**position, "identity": self._identity, "more": snapshot.facts}
        write_archive(path, facts, snapshot.arrays.items())
        for old in [*earlier, path][:-_KEPT]:
            old.unlink(missing_ok=True)

    def close(self, succeeded: bool) -> None:
        if self._lock is None:
            return
        if succeeded:
            for path in [*self._files(self._stem), self._folder / f"{self._stem}.lock"]:
                path.unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                self._folder.rmdir()
        os.close(self._lock)
        self._lock = None

    def _take_lock(self) -> int | None:
        path = self._folder / f"{self._stem}.lock"
        for _ in range(3):  # A job that ends removes its lock, and the folder if that is empty.
            self._folder.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileNotFoundError):
                lock = os.open(path, os.O_CREAT | os.O_RDWR, 0o666)
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    os.close(lock)
                    return None
                except OSError:  # Some network file systems have no locks.
                    return lock
                if os.path.samestat(os.fstat(lock), os.stat(path)):
                    return lock
        return None

    def _files(self, stem: str) -> list[Path]:
        found = self._folder.glob(f"{stem}-*.snapshot")
        return sorted((path for path in found if _number(path)), key=_number)

    def _explain_others(self) -> None:
        others = [x for x in self._files(f"{self._family}-*") if not x.name.startswith(self._stem)]
        with contextlib.suppress(ValueError, OSError, Unreadable):
            path = max(others, key=os.path.getmtime)
            theirs = Archive(path).facts["identity"]
            changed = [key for key, mine in self._identity.items() if theirs.get(key) != mine]
            say(f"{self._name} starts afresh: its {' and '.join(changed)} changed since {path}")


def _number(path: Path) -> int:
    number = path.stem.rpartition("-")[2]
    return int(number) if number.isdecimal() else 0
