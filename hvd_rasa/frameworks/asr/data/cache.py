"""Decoded clips on a node's disk: each rank appends to its own file, and reads from all."""

from __future__ import annotations

import os
import shutil
import tempfile
from typing import NamedTuple

import numpy as np

from hvd_rasa.cluster.collectives.group import Group
from hvd_rasa.errors import HvdRasaError

_USUAL_LIMIT = 32 << 30


class Slot(NamedTuple):
    file: int
    offset: int


class AudioCache:
    def __init__(self, node: Group, limit: int | None) -> None:
        """`limit` is in bytes, for the whole node."""
        if limit is None:
            free = shutil.disk_usage(tempfile.gettempdir()).free
            limit = node.broadcast(min(_USUAL_LIMIT, free // 2))
        self.limit: int = limit
        self._node, self._used = node, 0
        # The files are unlinked as soon as all are open, so even a killed job leaves none behind.
        with tempfile.NamedTemporaryFile(prefix="hvd-rasa-audio-") as mine:
            self._files = [os.open(name, os.O_RDWR) for name in node.allgather(mine.name)]
            node.barrier()

    def add(self, samples: np.ndarray) -> Slot | None:
        """Returns where the samples were stored, or None if the cache is full."""
        if self._used + samples.nbytes > self.limit // self._node.size:
            return None
        slot = Slot(self._node.rank, self._used)
        try:
            with open(self._files[slot.file], "wb", closefd=False) as file:
                file.write(samples.tobytes())
        except OSError as error:
            raise HvdRasaError(
                f"The audio cache in {tempfile.gettempdir()} cannot be written ({error.strerror}). "
                "Lower HVD_RASA_AUDIO_CACHE, or set TMPDIR."
            ) from None
        self._used += samples.nbytes
        return slot

    def read(self, slot: Slot, samples: int) -> np.ndarray:
        return np.frombuffer(os.pread(self._files[slot.file], 2 * samples, slot.offset), np.int16)
