"""What a job writes, as Lingvo's trainer would: checkpoints, and figures for TensorBoard."""

from __future__ import annotations

import contextlib
import errno
import functools
import itertools
import math
import os
import tempfile
import time
from pathlib import Path
from typing import Callable, Iterator, Mapping, Sequence

import filelock
import numpy as np
import tensorflow as tf
from lingvo.core import base_model, checkpointer

from hvd_rasa.cluster.collectives.group import Group
from hvd_rasa.cluster.ranks import world
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.frameworks.lingvo.reader import InputPosition
from hvd_rasa.pipeline.engine import variables
from hvd_rasa.pipeline.engine.stage import Tensors
from hvd_rasa.snapshots.store import Snapshot

# Lingvo restores only the names that it knows, so it passes over this one.
_POSITION = "hvd_rasa/input_position"
# Each stage has these of the learner's figures for its own variables. It shares the others.
_NORMS = ("grad_norm/", "var_norm/")
_SUMS = ("l1_loss/", "l2_loss/")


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


def summed_metrics(metrics: Mapping[str, tuple[tf.Tensor, tf.Tensor | int]]) -> tf.Tensor:
    """A row of weighted value and weight for each metric, which add up over micro-batches.

    Lingvo gives a count, such as that of tokens, the constant weight 1. Here it has none.
    """
    rows = []
    for value, weight in metrics.values():
        value, weighting = tf.cast(value, tf.float32), tf.cast(weight, tf.float32)
        rows.append([value * weighting, weighting] if tf.is_tensor(weight) else [value, 0.0])
    return tf.stop_gradient(tf.convert_to_tensor(rows))


class Summaries:
    def __init__(self, folder: Path, stages: int, batches: int, is_sum: bool) -> None:
        """A step has so many of the task's `batches`, and Lingvo gives a count for only one.

        `is_sum` says that a batch's loss is a sum over its tokens.
        """
        self._is_sum = is_sum
        self._folder, self._stages, self._batches = folder, stages, batches
        self._sums: tf.Tensor = 0.0
        self._time = time.perf_counter()

    def observe(self, targets: Tensors, outputs: Tensors) -> None:
        """The last stage calls this with each micro-batch's `summed_metrics`."""
        self._sums += outputs[0]

    def write(
        self,
        step: int,
        metrics: Sequence[str],
        learned: Mapping[str, float],
        known: Mapping[str, float],
    ) -> None:
        """A collective. `learned` is of this stage's update, and `known` of the whole batch."""
        sums = dict(zip(metrics, self._sums.numpy())) if tf.is_tensor(self._sums) else {}
        by_rank = world().allgather("adding up summaries", (sums, learned))
        if world().rank:
            return
        last_stages = [theirs for theirs, _ in by_rank if theirs]
        figures = {}
        for name in last_stages[0]:
            value, weight = np.sum([theirs[name] for theirs in last_stages], axis=0)
            figures[name] = value / (weight or self._batches)
        if self._is_sum:
            losses, tokens = np.transpose([theirs["loss"] for theirs in last_stages])
            figures["loss"] = losses.sum() if self._batches == 1 else losses @ tokens / tokens.sum()
        for name in learned:
            values = [theirs[name] for _, theirs in by_rank[: self._stages]]
            figures[name] = _over_stages(name, values)
        before, self._time = self._time, time.perf_counter()
        figures["global_step/sec"] = 1 / (self._time - before)
        figures["examples/sec"] = known["num_samples_in_batch"] / (self._time - before)
        with self._writer.as_default(step):
            for name, value in {**figures, **known}.items():
                tf.summary.scalar(name, float(value))
        self._writer.flush()  # A job that is told to stop exits without closing its files.

    def discard(self) -> None:
        self._sums = 0.0

    @functools.cached_property
    def _writer(self) -> tf.summary.SummaryWriter:
        return tf.summary.create_file_writer(str(self._folder))


def _over_stages(name: str, values: Sequence[float]) -> float:
    if name.startswith(_NORMS):
        return math.hypot(*values)
    return sum(values) if name.startswith(_SUMS) else max(values)
