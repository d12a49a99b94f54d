"""Checks, for a user's own model, that micro-batches add up to stock's gradient.

They do if every added loss is a mean over examples. A sum, a mean over tokens, batch
normalisation or a use of padding would train wrongly, and nothing else would report it.
"""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Callable, Iterator

import numpy as np
import tensorflow as tf
from rasa.utils.tensorflow.models import RasaModel

from hvd_rasa.compat import keras
from hvd_rasa.compat.graphs import trace_once
from hvd_rasa.compat.layers import layers_of, penalty_count, weights_of
from hvd_rasa.data_parallel.agreement.changes import assign_by_name, loose_variables, values_of
from hvd_rasa.data_parallel.update.layout import Layout
from hvd_rasa.frameworks.rasa.engines.device_ops import TraceSettings
from hvd_rasa.frameworks.rasa.engines.own_model import (
    OwnModel,
    Placing,
    Swaps,
    loss_with,
    signature_of,
)
from hvd_rasa.frameworks.rasa.fit.task import Task
from hvd_rasa.frameworks.rasa.models.inputs import Step

_EXAMPLES = 12
_TOLERANCE = 2e-3


def untrained_variables(model: RasaModel) -> dict[str, tf.Variable]:
    """Masks, frozen weights and a subclass's own variables."""
    others = {x.ref() for x in model.trainable_variables}
    others |= {x.ref() for metric in model.metrics for x in metric.variables}
    found = {
        f"weights/{place}": x for place, x in enumerate(weights_of(model)) if x.ref() not in others
    }
    return {**found, **loose_variables(model)}


def obstacle(task: Task, model: RasaModel) -> str | None:
    """Why the model cannot be trained in micro-batches, or None. Builds its variables."""
    data = task.training
    usual = np.flatnonzero(data.lengths <= max(task.batcher.alone_above, data.lengths.min()))
    by_length = usual[np.argsort(data.lengths[usual], kind="stable")]
    step = Step(by_length[np.linspace(0, len(by_length) - 1, _EXAMPLES).astype(int)], 0, True)
    stock = _stock_gradients(model, OwnModel.arguments(data, step, np.arange(_EXAMPLES)))
    if stock is None:
        return "it adds losses with add_loss"
    for metric in (x for x in model.metrics if x.name in model.metrics_to_log):
        if not type(metric).update_state.__module__.startswith(
            ("keras.", "rasa.")
        ) and not isinstance(metric, keras.metrics.Mean):
            return f"its metric {metric.name} may not add up over ranks"
    try:
        with _all_losses_on(model) as changed:
            expected = stock()
            if name := changed():
                return f"its loss changes the variable {name}"
            found = _accumulated_gradients(task, model, step)
    except Exception as error:
        return str(error).strip().splitlines()[-1]
    finally:
        model.reset_metrics()
    largest = max(np.abs(gradient).max() for gradient in expected)
    for variable, wanted, got in zip(model.trainable_variables, expected, found):
        if not np.abs(wanted - got).max() <= _TOLERANCE * (np.abs(wanted).max() + largest / 100):
            return f"its loss is not a mean over examples (the gradient of {variable.name} differs)"
    return None


@contextlib.contextmanager
def _all_losses_on(model: RasaModel) -> Iterator[Callable[[], str | None]]:
    """Scalar variables that are 0 become 1, since a callback may later turn on a loss that way.
    Yields a function that names a variable which has changed inside the block."""
    variables = untrained_variables(model)
    before = values_of(variables)
    for name, value in before.items():
        if value.size == 1 and not value:
            variables[name].assign(np.ones_like(value))
    start = values_of(variables)
    try:
        yield lambda: next(
            (x.name for name, x in variables.items() if not np.array_equal(x, start[name])), None
        )
    finally:
        assign_by_name(variables, before)


def _stock_gradients(
    model: RasaModel, arrays: list[np.ndarray]
) -> Callable[[], list[np.ndarray]] | None:
    """Traces stock's step, which builds the model, and returns a function that runs it."""
    adds_losses = False

    def gradients(*arguments: tf.Tensor) -> list[tf.Tensor]:
        nonlocal adds_losses
        swaps = Swaps(
            model, Placing(*arguments[:4]), TraceSettings(True, False, False, False), is_noisy=False
        )
        loss = loss_with(swaps.of_draws(), model, arguments[4:], training=True)
        adds_losses = len(model.losses) > sum(map(penalty_count, layers_of(model)))
        found = tf.gradients(loss, model.trainable_variables, unconnected_gradients="zero")
        return [tf.convert_to_tensor(gradient) for gradient in found]

    model._set_random_seed()
    traced = trace_once(gradients, signature_of(arrays), autograph=False)
    masks = {
        x.kernel.ref(): x.kernel_mask
        for x in layers_of(model)
        if getattr(x, "kernel_mask", None) is not None
    }

    def run() -> list[np.ndarray]:
        found = traced(*map(tf.constant, arrays))
        return [
            (g * masks.get(x.ref(), 1)).numpy() for g, x in zip(found, model.trainable_variables)
        ]

    return None if adds_losses else run


def _accumulated_gradients(task: Task, model: RasaModel, step: Step) -> list[np.ndarray]:
    """Sums the gradients of two micro-batches, on a replica like those that other ranks make."""
    task, replica = replace(task, options=task.options._replace(bfloat16=False)), task.recipe.make()
    plan = np.split(np.arange(_EXAMPLES), [_EXAMPLES // 3])
    calls = OwnModel(task, replica, 2, speaks=False, is_noisy=False).calls(
        task.training, step, plan
    )
    program = calls[0].program
    if program.unkeyed_draws:
        raise ValueError(f"it draws random numbers of its own, with {program.unkeyed_draws[0]}")
    replica.set_weights(model.get_weights())
    replica.reset_metrics()
    assign_by_name(untrained_variables(replica), values_of(untrained_variables(model)))
    owns, kept = zip(*(program.forward(call.arguments) for call in calls))
    summed = tf.add_n([program.backward(each, tf.add_n(owns)).gradient for each in kept])
    return [part.numpy() for part in Layout(replica.trainable_variables).split(summed)]
