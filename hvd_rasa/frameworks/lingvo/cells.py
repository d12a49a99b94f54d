"""Consecutive cells of Lingvo's stack as a stage: its function, and its update.

The first and last stages run the task's own forward pass, with the cells in place of Lingvo's
pipelining, which needs every dimension to be static. The task's own learner applies the summed
gradients, and clips them by the norm of all cells.
"""

from __future__ import annotations

from typing import Callable, Sequence

import numpy as np
import tensorflow as tf
from lingvo.core import base_model, gpipe, py_utils
from lingvo.core.learner import Learner

from hvd_rasa.cluster.collectives.graph_calls import call_numpy
from hvd_rasa.compat.graphs import unconverted
from hvd_rasa.frameworks.lingvo.outputs import summed_metrics
from hvd_rasa.pipeline.engine.grid import Grid
from hvd_rasa.pipeline.engine.stage import Outputs, Stage, Tensors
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


def make_update(
    task: base_model.BaseTask, stage: Stage, grid: Grid
) -> Callable[[float], dict[str, float]]:
    """Returns a function that takes the gradients' divisor, and gives the learner's figures.

    The optimizer's state exists once this has returned.
    """
    sums = {variable.ref(): total for variable, total in zip(stage.variables, stage.sums)}

    def over_cells(square: np.ndarray, invalid: np.ndarray) -> list[object]:
        squares, flags = zip(*grid.chain.allgather((square, invalid)))
        return [np.sqrt(sum(squares)).astype(square.dtype), np.any(flags)]

    def global_scale(
        stock: Callable[..., tf.Tensor], own: object, norm: tf.Tensor, invalid: tf.Tensor
    ) -> tf.Tensor:
        norm, invalid = call_numpy(over_cells, [tf.square(norm), invalid], [norm.dtype, tf.bool])
        return stock(own, tf.ensure_shape(norm, []), tf.ensure_shape(invalid, []))

    def update(weight: tf.Tensor) -> tf.Tensor:
        def from_sums(stock: object, own: Learner, metrics: object, variables: object) -> object:
            pairs = own.GetTrainableVariables(variables).Transform(
                lambda variable: py_utils.VarGrad(variable, sums[variable.ref()] / weight)
            )
            return [], pairs, weight, {}

        patches = [
            Patch(Learner, "_ComputeLossesAndGradients", from_sums),
            Patch(Learner, "_GetGlobalGradScale", global_scale),
        ]
        with installed(patches):
            task._metrics = {}
            task.BProp()
        # They are stacked so that one download serves them all.
        return tf.stack([tf.cast(value, tf.float32) for value, _ in task.eval_metrics.values()])

    traced = tf.function(update, autograph=False).get_concrete_function(tf.TensorSpec([]))
    names = list(task.eval_metrics)
    return lambda weight: dict(zip(names, traced(tf.constant(weight, tf.float32)).numpy().tolist()))
