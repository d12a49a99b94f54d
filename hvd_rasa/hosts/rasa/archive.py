"""Writes the model's archive quickly, and under its name only when it is whole."""

from __future__ import annotations

import collections
import contextlib
import gzip
import os
import tarfile
import zlib
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO, Iterator

from rasa.engine.storage import local_model_storage

from hvd_rasa.files import whole_file
from hvd_rasa.patching import replaced

_CHUNK = 1 << 20
_SAMPLE = 1 << 13
_THREADS = min(8, len(os.sched_getaffinity(0)))


def create_package(stock: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps `LocalModelStorage.create_model_package`."""
    with replaced(local_model_storage, "TarSafe", SimpleNamespace(open=_open_archive)):
        return stock(*args, **kwargs)


@contextlib.contextmanager
def _open_archive(path: Path, mode: str) -> Iterator[tarfile.TarFile]:
    with whole_file(path) as file, ThreadPoolExecutor(_THREADS) as pool:
        members: Any = _GzipMembers(file, pool)
        options: Any = {"bufsize": _CHUNK, "copybufsize": _CHUNK}
        with tarfile.open(fileobj=members, mode="w|", **options) as tar:
            yield tar
        members.drain(leaving=0)


class _GzipMembers:
    """A gzip file may be many members in a row, so each chunk can be compressed by itself."""

    def __init__(self, file: BinaryIO, pool: ThreadPoolExecutor) -> None:
        self._file, self._pool = file, pool
        self._pending: collections.deque[Future[bytes]] = collections.deque()

    def write(self, chunk: bytes) -> None:
        self._pending.append(self._pool.submit(_compress, chunk))
        self.drain(leaving=2 * _THREADS)

    def drain(self, leaving: int) -> None:
        while len(self._pending) > leaving:
            self._file.write(self._pending.popleft().result())


def _compress(chunk: bytes) -> bytes:
    """Trained weights shrink by only 7%, and slowly, so they are stored as they are."""
    sample = b"".join(chunk[at : at + _SAMPLE // 8] for at in range(0, len(chunk), _CHUNK // 8))
    shrinks = len(zlib.compress(sample, 1)) < 0.8 * len(sample)
    return gzip.compress(chunk, compresslevel=int(shrinks), mtime=0)
