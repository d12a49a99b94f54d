"""Applies the summed gradients with the task's own optimizer, clipped by the norm of all cells."""

from __future__ import annotations

from typing import Callable

import numpy as np
import tensorflow as tf
from lingvo.core import base_model, py_utils
from lingvo.core.learner import Learner

from hvd_rasa.cluster.collectives.graph_calls import call_numpy
from hvd_rasa.pipeline.engine.grid import Grid
from hvd_rasa.pipeline.engine.stage import Stage
from hvd_rasa.util.patching import Patch, installed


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
