"""Consecutive cells of Lingvo's stack as a stage's function.

The first and last stages run the task's own forward pass, with the cells in place of Lingvo's
pipelining, which needs every dimension to be static.
"""

from __future__ import annotations

from typing import Sequence

import tensorflow as tf
from lingvo.core import base_model, gpipe, py_utils

from hvd_rasa.compat.graphs import unconverted
from hvd_rasa.frameworks.lingvo.summaries import summed_metrics
from hvd_rasa.pipeline.engine.grid import Grid
from hvd_rasa.pipeline.engine.stage import Outputs, Tensors
from hvd_rasa.util.patching import Patch, installed


class _CellDone(Exception):
    """Raised to leave the task's forward pass early, on every stage but the last."""


class Cells:
    def __init__(
        self, task: base_model.BaseTask, cells: range, grid: Grid, keys: Sequence[str]
    ) -> None:
        """`keys` names the members of a batch."""
        self._task, self._grid, self._keys = task, grid, keys
        self._layers = [task.lm.stack.children[f"cell_{cell}"] for cell in cells]
        self.metrics: list[str] = []  # The names of the last stage's, once it has been traced.

    @unconverted
    def __call__(self, inputs: Tensors, targets: Tensors, training: bool) -> Outputs:
        grid = self._grid

        def run_cell(stock: object, stack: object, theta: object, *arguments: object) -> Tensors:
            results = arguments if grid.is_first else inputs
            for layer in self._layers:
                results = layer.FProp(layer.theta, *results)
            if not grid.is_last:
                raise _CellDone(results)
            return results

        patches = [
            Patch(gpipe.PipeliningLayer, "FProp", run_cell),
            Patch(py_utils, "GenerateStepSeedPair", _keyed_seed),
        ]
        with installed(patches):
            try:
                if not (grid.is_first or grid.is_last):
                    run_cell(None, None, None)
                batch = py_utils.NestedMap(zip(self._keys, targets or inputs))
                metrics, _ = self._task.FPropTower(self._task.theta, batch)
            except _CellDone as done:
                return Outputs(list(done.args[0]))
        loss, tokens = metrics["loss"]
        is_sum = self._task.params.train.sum_loss_across_tokens_in_batch
        self.metrics, total = list(metrics), loss if is_sum else loss * tokens
        mean = tf.math.divide_no_nan(total, tokens)
        return Outputs([summed_metrics({**metrics, "loss": (mean, tokens)})], total, tokens)


def _keyed_seed(stock: object, *arguments: object, **options: object) -> tf.Tensor:
    """Replaces Lingvo's step seed with a draw that `Stage` keys by step and micro-batch."""
    return tf.random.uniform([2], maxval=2**31 - 1, dtype=tf.int64)
