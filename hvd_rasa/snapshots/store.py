"""One training's snapshots in a folder that other jobs may use too. Only rank 0 has a store.

A snapshot, like a pipeline's checkpoint, is a zip file of JSON and `.npy` arrays. Nothing in it is
pickled, so loading runs no code. The zip's checksums reveal damage.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import json
import os
import re
import zipfile
from pathlib import Path
from typing import Any, Iterable, Iterator, Mapping, NamedTuple

import filelock
import numpy as np

from hvd_rasa.errors import HvdRasaError
from hvd_rasa.util.console import counted, logger, readable_size
from hvd_rasa.util.files import whole_file

_KEPT = 2
_COPY_SECONDS = 2  # Files that are copied together get their times in any order.
_NO_LOCKS = (errno.ENOLCK, errno.EOPNOTSUPP)  # Some network file systems have none.
_READ_ONLY = (errno.EACCES, errno.EPERM, errno.EROFS)
VERSION = 1
_METADATA = "facts.json"


class Snapshot(NamedTuple):
    epoch: int  # Whole epochs that are done.
    step: int  # Steps of the next that are done.
    metadata: dict[str, Any]
    arrays: dict[str, np.ndarray]

    @property
    def position(self) -> str:
        return f"epoch {self.epoch + 1}, step {self.step}"


class Identity(NamedTuple):
    """A digest for each thing, such as "data", that must be the same for a job to resume."""

    names: Mapping[str, str]  # These name the files, and so can never change or grow.
    # Only those that a snapshot also has are compared: an older one lacks some, and a callback
    # may be added or left out.
    details: Mapping[str, str] = {}


def digest(value: object, tracked: bool = False) -> str:
    """Of anything that JSON can hold. Another object counts by its class, which does not vary.

    Keras 2 wraps a dict that it tracks, and that is such an object unless `tracked` is given.
    """

    def plain(other: object) -> object:
        if isinstance(other, (np.ndarray, np.generic)):
            return other.tolist()
        return dict(other) if tracked and isinstance(other, dict) else type(other).__name__

    return hashlib.sha256(json.dumps(value, default=plain, skipkeys=True).encode()).hexdigest()[:16]


class Store:
    def __init__(
        self,
        folder: str | Path,
        name: str,
        identity: Identity,
        optional: bool = False,
        sources: Mapping[str, os.stat_result] | None = None,
    ) -> None:
        """With `optional`, the folder is our default and not the user's choice. If it is
        read-only, that gives a warning and no snapshots.

        `sources` has the status of the file that a detail is read from. If an older snapshot lacks
        that detail, it counts as changed when the file was written after the snapshot.
        """
        self._folder, self._name, self._sources = Path(folder), name, sources or {}
        self._identity, self._details = dict(identity.names), dict(identity.details)
        self._owns_folder = optional or not self._folder.exists()
        self._family = re.sub(r"[^\w.]", "_", name)[:100]
        self._stem = f"{self._family}-{digest(self._identity)}"
        self._lock: filelock.BaseFileLock | None = None
        self._own: list[Path] = []  # Oldest first. No other file is ever read whole, or removed.
        try:
            self._lock = self._take_lock()
        except OSError as error:
            problem = f"{folder}: {error.strerror}"
            if not (optional and error.errno in _READ_ONLY):
                raise HvdRasaError(f"Snapshots cannot be kept in {problem}.") from None
            logger.warning(f"{name} keeps no snapshots ({problem}). Set HVD_RASA_SNAPSHOT_DIR.")
            return
        if self._lock is None:
            logger.warning(f"another job is training the same {name}, so this one has no snapshots")
        else:
            self._own = list(filter(self._is_own, self._files(self._stem)))

    def latest(self) -> Snapshot | None:
        if self._lock is None:
            return None
        for path in reversed(self._own):
            try:
                archive = Archive(path)
                metadata, arrays = archive.metadata, {name: archive[name] for name in archive.names}
                return Snapshot(metadata["epoch"], metadata["step"], metadata["more"], arrays)
            except Unreadable as problem:
                logger.warning(f"a snapshot is not used: {problem}")
        self._explain_others()
        return None

    def save(self, snapshot: Snapshot) -> None:
        if self._lock is None:
            return
        number = max(map(_number, self._files(self._stem)), default=0) + 1
        path = self._folder / f"{self._stem}-{number}.snapshot"
        metadata = {
            "epoch": snapshot.epoch,
            "step": snapshot.step,
            "identity": self._identity,
            "details": self._details,
            "more": snapshot.metadata,
        }
        write_archive(path, metadata, snapshot.arrays.items())
        self._own.append(path)
        self.keep_last(_KEPT)

    def keep_last(self, count: int) -> None:
        while len(self._own) > count:
            self._own.pop(0).unlink(missing_ok=True)

    def close(self, succeeded: bool) -> None:
        """Lets other jobs in. A later call with `succeeded` still removes the snapshots."""
        if self._lock is not None:
            Path(self._lock.lock_file).unlink(missing_ok=True)
            self._lock.release()
            self._lock = None
        if succeeded:
            self.keep_last(0)
        if self._owns_folder:
            with contextlib.suppress(OSError):  # Something else is in it.
                self._folder.rmdir()

    def _is_own(self, path: Path) -> bool:
        try:
            return not self._changes(path)
        except LaterFormat as problem:
            logger.warning(f"a snapshot is left alone: {problem}")
            return False
        except Unreadable:
            return True

    def _changes(self, path: Path) -> list[str]:
        metadata = Archive(path).metadata
        identity, details = metadata.get("identity", {}), metadata.get("details", {})
        return [
            *(key for key, x in self._sources.items() if key not in details and _is_later(x, path)),
            *(key for key, mine in self._identity.items() if identity.get(key) != mine),
            *(key for key, mine in self._details.items() if details.get(key, mine) != mine),
        ]

    def _take_lock(self) -> filelock.BaseFileLock | None:
        """None if another job has it. Any thread may release it."""
        self._folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self._folder / f"{self._stem}.lock", thread_local=False)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            return None
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
        return lock

    def _files(self, stem: str) -> list[Path]:
        found = self._folder.glob(f"{stem}-*.snapshot")
        return sorted((path for path in found if _number(path)), key=_number)

    def _explain_others(self) -> None:
        others = [path for path in self._files(f"{self._family}-*") if path not in self._own]
        with contextlib.suppress(ValueError, OSError, Unreadable):
            path = max(others, key=os.path.getmtime)
            changed = " and ".join(dict.fromkeys(self._changes(path)))
            logger.info(f"{self._name} starts afresh: its {changed} changed since {path}")


def report_leftovers(folder: str | Path) -> None:
    """After a success. Only the user knows whether the jobs that left them will be run again."""
    with contextlib.suppress(OSError):
        if sizes := [path.stat().st_size for path in Path(folder).glob("*.snapshot")]:
            logger.info(
                f"{Path(folder).absolute()} still holds {counted(len(sizes), 'snapshot')} of other "
                f"runs ({readable_size(sum(sizes))}). Delete them unless you will resume those."
            )


def _is_later(source: os.stat_result, snapshot: Path) -> bool:
    """A file that is moved into place keeps its time of writing, but gets a new time of change."""
    saved = snapshot.stat()
    return source.st_ctime > saved.st_ctime or source.st_mtime > saved.st_mtime + _COPY_SECONDS


def _number(path: Path) -> int:
    number = path.stem.rpartition("-")[2]
    return int(number) if number.isdecimal() else 0


class Unreadable(HvdRasaError):
    pass


class LaterFormat(Unreadable):
    """Whole, but written by a later hvd-rasa."""


def write_archive(
    path: str | Path, metadata: Mapping[str, Any], arrays: Iterable[tuple[str, np.ndarray]]
) -> None:
    with whole_file(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(_METADATA, json.dumps({**metadata, "version": VERSION}))
        for name, array in arrays:
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(array), allow_pickle=False)


class Archive:
    """Reads one array at a time."""

    def __init__(self, path: str | Path) -> None:
        self._path = path
        with self._reading():
            self._zip = zipfile.ZipFile(path)
            self.metadata: dict[str, Any] = json.loads(self._zip.read(_METADATA))
            version = self.metadata.pop("version")
        if version != VERSION:
            raise LaterFormat(f"{path} has format {version}, and this hvd-rasa reads {VERSION}.")
        self.names = [name[: -len(".npy")] for name in self._zip.namelist() if name != _METADATA]

    def __getitem__(self, name: str) -> np.ndarray:
        with self._reading(), self._zip.open(f"{name}.npy") as member:
            array = np.lib.format.read_array(member, allow_pickle=False)
            member.read()  # The checksum is compared at the end.
            return array

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise Unreadable(f"{self._path} does not exist.") from None
        except Exception as error:  # Damage can make a parser raise almost anything.
            raise Unreadable(f"{self._path} is damaged ({error}).") from None
