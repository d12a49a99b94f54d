"""Writes the model's archive quickly and atomically."""

from __future__ import annotations

import collections
import contextlib
import os
import struct
import tarfile
import zlib
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO, Iterator

from rasa.engine.storage import local_model_storage

from hvd_rasa.cluster.report import stopwatch
from hvd_rasa.frameworks.rasa import Stock
from hvd_rasa.util.files import whole_file
from hvd_rasa.util.patching import replaced

_CHUNK = 1 << 20
_SAMPLE = 1 << 13
_GZIP_HEADER = b"\x1f\x8b\x08\0\0\0\0\0\0\xff"  # Deflate, with no name and no time.
_THREADS = min(8, len(os.sched_getaffinity(0)))


def create_package(stock: Stock, storage: object, path: str | Path, *args: object) -> object:
    """Wraps `LocalModelStorage.create_model_package`."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)  # Another job may be making it too.
    # Stock first copies all the weights, only to have them beside the metadata.
    linking = SimpleNamespace(copytree=lambda source, to: os.symlink(Path(source).absolute(), to))
    writing = replaced(local_model_storage, "TarSafe", SimpleNamespace(open=_open_archive))
    with writing, replaced(local_model_storage, "shutil", linking):
        return stock(storage, path, *args)


@contextlib.contextmanager
def _open_archive(path: Path, mode: str) -> Iterator[tarfile.TarFile]:
    stopwatch.begin("writing the model")
    stopwatch.model = str(path)
    with whole_file(path) as file, ThreadPoolExecutor(_THREADS) as pool:
        stream: Any = _GzipStream(file, pool)
        options: Any = {"bufsize": _CHUNK, "copybufsize": _CHUNK, "dereference": True}
        with tarfile.open(fileobj=stream, mode="w|", **options) as tar:
            yield tar
        stream.finish()


class _GzipStream:
    """Compresses in parallel, as pigz does, into one gzip member: `tarfile` streams only one. Each
    chunk is deflated by itself and ends on a whole byte, so the pieces can be joined."""

    def __init__(self, file: BinaryIO, pool: ThreadPoolExecutor) -> None:
        self._file, self._pool = file, pool
        self._pending: collections.deque[Future[bytes]] = collections.deque()
        self._checksum = self._size = 0
        file.write(_GZIP_HEADER)

    def write(self, chunk: bytes) -> None:
        self._pending.append(self._pool.submit(_deflate, chunk, zlib.Z_SYNC_FLUSH))
        self._checksum, self._size = zlib.crc32(chunk, self._checksum), self._size + len(chunk)
        self._drain(leaving=2 * _THREADS)

    def finish(self) -> None:
        self._drain(leaving=0)
        self._file.write(_deflate(b"", zlib.Z_FINISH))
        self._file.write(struct.pack("<II", self._checksum, self._size % (1 << 32)))

    def _drain(self, leaving: int) -> None:
        while len(self._pending) > leaving:
            self._file.write(self._pending.popleft().result())


def _deflate(chunk: bytes, ending: int) -> bytes:
    """Stores a chunk as it is unless a sample shrinks. Weights shrink by only 7%, and slowly."""
    sample = b"".join(chunk[at : at + _SAMPLE // 8] for at in range(0, len(chunk), _CHUNK // 8))
    shrinks = len(zlib.compress(sample, 1)) < 0.8 * len(sample)
    compressor = zlib.compressobj(1 if shrinks else 0, wbits=-zlib.MAX_WBITS)
    return compressor.compress(chunk) + compressor.flush(ending)
