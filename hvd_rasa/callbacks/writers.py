"""The callbacks that write files or show progress, for rank 0 alone."""

from __future__ import annotations

import os
import tempfile
import time
from pathlib import Path
from typing import Callable, Sequence, SupportsInt

from hvd_rasa.cluster.ranks import rank, world
from hvd_rasa.compat import keras
from hvd_rasa.compat.fitting import Callback, Logs, pipeline_of
from hvd_rasa.errors import HvdRasaError, non_negative
from hvd_rasa.loop.progress import ProgressPrinter, Reading
from hvd_rasa.util.patching import replaced

_WRITERS = ("CSVLogger", "ModelCheckpoint", "OrbaxCheckpoint", "TensorBoard")


class ModelCheckpoint(keras.callbacks.ModelCheckpoint):
    """Keras's ModelCheckpoint. Rank 0 writes, and a crash leaves no half-written file in place."""

    def _save_model(self, *arguments: object, **options: object) -> None:
        if pipeline_of(self.model):  # All its stages take part.
            super()._save_model(*arguments, **options)
        elif rank() == 0:
            method = "save_weights" if self.save_weights_only else "save"
            with replaced(self.model, method, atomic(getattr(self.model, method))):
                super()._save_model(*arguments, **options)


class BestModelCheckpoint(ModelCheckpoint):
    """Horovod's: keeps only the best model, in the `filepath` that the script gives it later."""

    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: str | int = "epoch",
    ) -> None:
        accepted = "best.weights.h5" if save_weights_only else "best.keras"
        super().__init__(accepted, monitor, verbose, True, save_weights_only, mode, save_freq)
        self.filepath = None

    def on_train_begin(self, logs: Logs = None) -> None:
        if self.filepath is None:
            raise HvdRasaError("Set the `filepath` of BestModelCheckpoint before training.")
        super().on_train_begin(logs)


class TensorBoard(keras.callbacks.TensorBoard):
    """Keras's TensorBoard on rank 0, and a callback that does nothing on the others."""

    def __new__(cls, *arguments: object, **options: object) -> keras.callbacks.Callback:
        return super().__new__(cls) if rank() == 0 else Callback()


def without_writers(
    callbacks: Sequence[keras.callbacks.Callback], backups_too: bool = False
) -> list[keras.callbacks.Callback]:
    """Takes Keras's own callbacks that write files, and their subclasses, from all but rank 0.

    `backups_too` is for a caller that tells the other ranks what rank 0 has restored.
    """
    names = (*_WRITERS, "BackupAndRestore") if backups_too else _WRITERS
    kinds = tuple(getattr(keras.callbacks, x) for x in names if hasattr(keras.callbacks, x))
    return [callback for callback in callbacks if rank() == 0 or not isinstance(callback, kinds)]


def atomic(save: Callable[..., object]) -> Callable[..., None]:
    def save_and_move(filepath: str, *arguments: object, **options: object) -> None:
        # An object store has no rename, and shows only whole files. Without `overwrite`, Keras
        # must see what is there.
        if "://" in str(filepath) or not options.get("overwrite", next(iter(arguments), True)):
            save(filepath, *arguments, **options)
            return
        target = Path(filepath)
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=target.parent) as staging:
            save(os.path.join(staging, target.name), *arguments, **options)
            # TensorFlow's format has several files. The one that names the others goes last.
            for new in sorted(Path(staging).iterdir(), key=lambda p: (p.name == "checkpoint", p)):
                final = target.parent / new.name
                if new.is_dir() and final.exists():
                    _replace_folder(new, final)
                else:
                    new.replace(final)

    return save_and_move


def _replace_folder(new: Path, final: Path) -> None:
    """Moves the entries one by one, since the folder may hold the user's own files too."""
    for entry in list(new.iterdir()):
        if entry.is_dir() and (final / entry.name).exists():
            _replace_folder(entry, final / entry.name)
        else:
            entry.replace(final / entry.name)


class Progress(Callback):
    """Rank 0 reports each epoch, and every `every_seconds` within one, with the throughput."""

    def __init__(self, every_seconds: float = 10) -> None:
        super().__init__()
        self.every_seconds = non_negative("every_seconds", every_seconds)
        # A variable that counts this rank's examples. A distributed `fit` provides it.
        self.examples: SupportsInt | None = None

    def on_train_begin(self, logs: Logs = None) -> None:
        self._printer = ProgressPrinter(within_epochs=self.every_seconds)

    def on_train_end(self, logs: Logs = None) -> None:
        if world().rank == 0:
            self._printer.end()

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._epoch, self._batches = epoch, 0
        self._examples_before = 0 if self.examples is None else int(self.examples)
        self._start = self._last_batch = time.perf_counter()

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        self._last_batch = time.perf_counter()
        self._batches = min(batch + 1, self.params.get("steps") or batch + 1)
        if world().rank == 0 and self._printer.is_due():
            # No collective here: ranks may have different numbers of batches.
            mine = self._reading(None)
            self._printer.show(mine._replace(examples=mine.examples * world().size))

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        mine = self._reading(logs or {})
        counts, times = zip(*world().allgather("reporting progress", (mine.examples, mine.seconds)))
        if world().rank == 0:
            self._printer.show(mine._replace(examples=sum(counts), seconds=max(times)))

    def _reading(self, logs: Logs) -> Reading:
        done, unit = self._batches, "batches"
        if self.examples is not None:
            done, unit = int(self.examples) - self._examples_before, "examples"
        position = self._epoch, self.params["epochs"], self._batches, self.params.get("steps")
        return Reading(*position, done, self._last_batch - self._start, logs, unit)
