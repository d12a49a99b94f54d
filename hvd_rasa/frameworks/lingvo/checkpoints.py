"""Checkpoints of all cells in Lingvo's format, which rank 0 reads and writes."""

from __future__ import annotations

import contextlib
import errno
import itertools
import math
import os
import tempfile
from pathlib import Path
from typing import Callable, Iterator

import filelock
import numpy as np
import tensorflow as tf
from lingvo.core import base_model, checkpointer

from hvd_rasa.cluster.collectives.group import Group
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.frameworks.lingvo.reader import InputPosition
from hvd_rasa.pipeline.engine import variables
from hvd_rasa.snapshots.store import Snapshot

# Lingvo restores only the names that it knows, so it passes over this one.
_POSITION = "hvd_rasa/input_position"


@contextlib.contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Makes and locks the folder. Two jobs would overwrite and delete each other's checkpoints."""
    lock = filelock.FileLock(folder / ".hvd-rasa-training", blocking=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise HvdRasaError(f"Another job is training in --logdir {folder.parent}.") from None
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):  # Some network file systems.
            raise HvdRasaError(
                f"--logdir {folder.parent} cannot be used: {error.strerror}."
            ) from None
    yield
    lock.release()


def find_latest(folder: Path) -> tuple[str | None, InputPosition]:
    """Returns the folder's last checkpoint, and where the input was then."""
    path = tf.train.latest_checkpoint(str(folder))
    if path and (file := tf.train.load_checkpoint(path)).has_tensor(_POSITION):
        return path, InputPosition(*file.get_tensor(_POSITION).tolist())
    return path, InputPosition()


class Checkpoints:
    """All methods are collectives."""

    def __init__(
        self,
        model: base_model.BaseModel,
        folder: Path,
        everyone: Group,
        position: Callable[[], InputPosition],
    ) -> None:
        self._model, self._position = model, position
        self._variables = checkpointer._GetSaveableVariablesDict([model])
        self._folder, self._everyone = folder, everyone

    def load(self, path: str) -> None:
        read = None
        if self._everyone.rank == 0:
            file = tf.train.load_checkpoint(path)
            read = variables.reader(path, file.get_variable_to_shape_map(), file.get_tensor)
        variables.distribute(self._everyone, self._variables, read)

    def capture(self, epoch: int, step: int) -> Snapshot:
        """Writes Lingvo's own checkpoint, so the snapshot that it returns is empty."""
        self._save(int(self._model.global_step))
        return Snapshot(epoch, step, {}, {})

    def restore(self, snapshot: Snapshot) -> None:
        """Does nothing, since `load` has restored the variables."""

    def _save(self, step: int) -> None:
        arrays = variables.collect(self._everyone, self._variables)
        if self._everyone.rank:
            list(arrays)
            return
        arrays = itertools.chain(arrays, [(_POSITION, np.array(self._position(), np.int64))])
        name = f"ckpt-{step:08d}"
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=self._folder) as staging:
            shards: list[str] = []
            for key, array in arrays:  # A file for each, so that only one is in memory.
                shards.append(os.path.join(staging, "parts", str(len(shards))))
                options = {"tensor_names": [key], "shape_and_slices": [""], "tensors": [array]}
                tf.raw_ops.SaveV2(prefix=shards[-1], **options)
            whole = os.path.join(staging, name)
            tf.raw_ops.MergeV2Checkpoints(checkpoint_prefixes=shards, destination_prefix=whole)
            for file in sorted(Path(staging).glob(f"{name}.*")):  # The index goes last.
                file.replace(self._folder / file.name)
        self._update_checkpoint_state(name)

    def _update_checkpoint_state(self, name: str) -> None:
        """As in Lingvo, the last few stay, and one for every so many hours."""
        train, state = self._model.params.train, tf.train.get_checkpoint_state(str(self._folder))
        earlier = [os.path.basename(x) for x in state.all_model_checkpoint_paths] if state else []
        indices = {each: self._folder / f"{each}.index" for each in [*earlier, name]}
        times = {each: path.stat().st_mtime for each, path in indices.items() if path.exists()}
        recent, hours = (
            list(times)[-(train.save_max_to_keep or 0) :],
            train.save_keep_checkpoint_every_n_hours,
        )
        kept, last = [], -math.inf
        for each, seconds in times.items():
            if hours and seconds - last > 3600 * hours:
                last = seconds
            elif each not in recent:
                continue
            kept.append(each)
        paths = [str(self._folder / each) for each in kept]
        tf.compat.v1.train.update_checkpoint_state(
            str(self._folder),
            paths[-1],
            paths,
            all_model_checkpoint_timestamps=[times[x] for x in kept],
        )
        for old in times.keys() - kept:
            for part in ("index", "meta", "data-?????-of-?????"):
                for file in self._folder.glob(f"{old}.{part}"):
                    file.unlink()
