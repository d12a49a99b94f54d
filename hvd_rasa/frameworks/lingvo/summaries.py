"""Writes a step's figures for TensorBoard, with the tags and the folder of Lingvo's trainer."""

from __future__ import annotations

import functools
import math
import time
from pathlib import Path
from typing import Mapping, Sequence

import numpy as np
import tensorflow as tf

from hvd_rasa.cluster.ranks import world
from hvd_rasa.pipeline.engine.stage import Tensors

# Each stage has these of the learner's figures for its own variables. It shares the others.
_NORMS = ("grad_norm/", "var_norm/")
_SUMS = ("l1_loss/", "l2_loss/")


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
