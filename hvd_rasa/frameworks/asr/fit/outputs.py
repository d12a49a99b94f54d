"""What training leaves on rank 0's disk, and what it may delete there.

Stock's callbacks delete by name, whoever wrote the file and even if it is the only model, and
drop a backup's optimizer in silence if it does not fit. Here they do neither.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import json
import os
import shutil
import time
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator, MutableMapping

import keras
import numpy as np
import tensorflow as tf
from tensorflow_asr.callbacks import ModelCheckpoint
from tensorflow_asr.utils.file_util import clean_dir

from hvd_rasa.callbacks.writers import atomic
from hvd_rasa.compat.optimizers import inner_optimizer
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.frameworks.asr.project import Callbacks, Project
from hvd_rasa.frameworks.asr.saving import write_model
from hvd_rasa.kernels.arrays import checksum
from hvd_rasa.util.patching import Patch, attach, install, installed, replaced

_LOCK = ".hvd-rasa-training"
_BACKUP_FILES = ("latest.weights.h5", "training_metadata.json")
Stock = Callable[..., None]


@contextlib.contextmanager
def using_folder(modeldir: str) -> Iterator[Callable[[], None]]:
    """Marks the folder as in use. Yields a function that raises if another job uses it too."""
    if "://" in modeldir:  # An object store has no locks.
        yield lambda: None
        return
    path = Path(modeldir, _LOCK).expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        mine = path.open("a+")
    except OSError as error:
        raise HvdRasaError(f"--modeldir {modeldir} cannot be used: {error.strerror}.") from None

    def require_alone() -> None:
        for other in path.parent.rglob(_LOCK):
            with other.open("a+") as theirs:
                if not _lock(mine if other == path else theirs, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    raise HvdRasaError(
                        f"--clean would delete the files of a job that is running in "
                        f"{other.parent}. Wait for it, or choose another --modeldir."
                    )
        _lock(mine, fcntl.LOCK_SH)

    with mine:
        _lock(mine, fcntl.LOCK_SH)
        try:
            yield require_alone
        finally:
            if _lock(mine, fcntl.LOCK_EX | fcntl.LOCK_NB):
                path.unlink(missing_ok=True)


def _lock(file: Any, kind: int) -> bool:
    """False if another job holds it. Some network file systems have no locks."""
    try:
        fcntl.flock(file, kind)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def clean(modeldir: str, inputs: Iterable[str]) -> None:
    """Empties the folder, unless it holds one of the files that the job reads."""
    folder = os.path.expanduser(modeldir)
    inside = os.path.join(os.path.realpath(folder), "")
    for name in map(os.path.expanduser, inputs):
        if any((x + os.sep).startswith(inside) for x in _with_and_without_link(name)):
            raise HvdRasaError(
                f"--clean would delete {name}, which training reads. Choose another --modeldir."
            )
    if "://" in folder:
        clean_dir(folder)
        return
    # Stock's function would follow a link, and empty the folder that it leads to.
    for path in set(Path(folder).iterdir()) - {Path(folder, _LOCK)}:
        (shutil.rmtree if path.is_dir() and not path.is_symlink() else os.unlink)(path)


def _with_and_without_link(path: str) -> tuple[str, str]:
    folder, name = os.path.split(os.path.abspath(path))
    return os.path.join(os.path.realpath(folder), name), os.path.realpath(path)


class OutputFiles:
    def __init__(self, project: Project, callbacks: Callbacks, job: str) -> None:
        """`job` is a digest of all that decides the model."""
        self._project, self._model, self._job = project, project.model, job
        # The checkpoints that this job wrote, oldest first. Each has the pattern of its name, a
        # checksum of its weights, and its file's stamp. A snapshot keeps them.
        self.written: dict[str, tuple[str, int, int]] = {}
        model = project.model
        attach(model, "save_weights", atomic(model.save_weights))
        attach(model, "save", lambda path, **_: write_model(path, model, project.model_config))
        self._optimizers = {model.optimizer, inner_optimizer(model.optimizer)}
        install(Patch(x, "save_own_variables", self._save_optimizer) for x in self._optimizers)
        for callback in callbacks:
            wrappers: dict[str, Stock] = {}
            if isinstance(callback, keras.callbacks.ModelCheckpoint):
                wrappers["_save_model"] = self._checkpoint
            if isinstance(callback, ModelCheckpoint):
                wrappers["_delete_obsolete_checkpoint"] = self._prune
            if isinstance(callback, keras.callbacks.BackupAndRestore):
                wrappers.update(_save_model=self._back_up, _load_model=self._restore)
                wrappers["on_train_end"] = _delete_only_backups
            for name, wrapper in wrappers.items():
                install([Patch(callback, name, functools.partial(wrapper, callback))])

    def trained_weights(self) -> str:
        """The file that holds the model as it is now. If no checkpoint does, it is written."""
        checksum = self._checksum()
        for path, (_, theirs, _) in reversed(self.written.items()):
            if theirs == checksum and self._is_own(path):
                return path
        folder, path = os.path.expanduser(self._project.flags.modeldir), ""
        while not path or tf.io.gfile.exists(path):
            path = os.path.join(folder, time.strftime("%Y%m%d-%H%M%S.weights.h5"))
        self._model.save_weights(path)
        return path

    def _checkpoint(self, callback: ModelCheckpoint, stock: Stock, *args: Any, **kw: Any) -> None:
        def note(save: Stock, path: str, **options: object) -> None:
            save(path, **options)
            self.written.pop(path, None)
            self.written[path] = callback.filepath, self._checksum(), _stamp(path)

        with installed(Patch(self._model, name, note) for name in ("save", "save_weights")):
            stock(*args, **kw)

    def _prune(self, callback: ModelCheckpoint, stock: Stock, *arguments: object) -> None:
        """The newest stays. It has an old epoch's name if it is the best, or the name is fixed."""
        older = [
            path for path, (pattern, *_) in self.written.items() if pattern == callback.filepath
        ]

        def remove_own(remove: Stock, path: str) -> None:
            if path in older[:-1] and self._is_own(path):
                remove(path)
                del self.written[path]

        with installed([Patch(tf.io.gfile, "remove", remove_own)]):
            stock(*arguments)

    def _is_own(self, path: str) -> bool:
        return tf.io.gfile.exists(path) and self.written[path][2] == _stamp(path)

    def _checksum(self) -> int:
        return hash(tuple(checksum(x.value.read_value()) for x in self._model.weights))

    def _back_up(self, callback: keras.callbacks.BackupAndRestore, stock: Stock) -> None:
        with installed([Patch(json, "dumps", lambda dumps, x: dumps({**x, "job": self._job}))]):
            stock()

    def _restore(self, callback: keras.callbacks.BackupAndRestore, stock: Stock) -> None:
        """A changed job may go on from a backup, but must not pass it off as its own result."""
        try:
            with installed(map(self._loading, self._optimizers)):
                stock()
        except ValueError:
            raise HvdRasaError(
                f"The backup in {callback.backup_dir} is of another model, optimizer, --mxp or set "
                "of trainable weights. Move it, and name it as `pretrained` to keep its weights."
            ) from None
        path = os.path.join(callback.backup_dir, _BACKUP_FILES[1])
        if tf.io.gfile.exists(path):
            with tf.io.gfile.GFile(path) as file:
                found = json.load(file)
            epochs = self._project.config.learning_config.num_epochs
            if found["epoch"] >= epochs and found.get("job", self._job) != self._job:
                raise HvdRasaError(
                    f"{callback.backup_dir} holds {found['epoch']} epochs on another config or "
                    "other data, so none would be trained. Raise num_epochs to go on from it, or "
                    "delete it to start afresh."
                )

    def _save_optimizer(self, stock: Stock, store: MutableMapping[str, np.ndarray]) -> None:
        """With `ga_steps`, stock's optimizer ends in the accumulated gradients, which are zeros."""
        stock(store)
        if self._project.ga_steps > 1:
            for place, weight in enumerate(self._model.trainable_weights, len(store.keys())):
                store[str(place)] = np.zeros(weight.shape, weight.dtype)

    def _loading(self, optimizer: keras.optimizers.Optimizer) -> Patch:
        def load(stock: Stock, store: MutableMapping[str, np.ndarray]) -> None:
            shapes = [store[str(place)].shape for place in range(len(store.keys()))]
            own = [tuple(variable.shape) for variable in optimizer.variables]
            if shapes not in (own, own + [tuple(x.shape) for x in self._model.trainable_weights]):
                raise ValueError("The optimizer's variables differ.")
            stock({str(place): store[str(place)] for place in range(len(own))})

        return Patch(optimizer, "load_own_variables", load)


def _stamp(path: str) -> int:
    """Changes if another job writes the file."""
    return tf.io.gfile.stat(path).mtime_nsec if "://" in path else os.stat(path).st_mtime_ns


def _delete_only_backups(
    callback: keras.callbacks.BackupAndRestore, stock: Stock, logs: object = None
) -> None:
    """Stock would delete the whole folder, which may hold the checkpoints too."""
    with replaced(callback, "delete_checkpoint", False):
        stock(logs)
    if callback.delete_checkpoint and tf.io.gfile.exists(callback.backup_dir):
        names = set(tf.io.gfile.listdir(callback.backup_dir))
        backups = {name for name in names if name.removesuffix(".bkp") in _BACKUP_FILES}
        for name in backups:
            tf.io.gfile.remove(os.path.join(callback.backup_dir, name))
        if names == backups:
            tf.io.gfile.rmtree(callback.backup_dir)
