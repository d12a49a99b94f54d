"""`evaluate` and `predict` on sharded input: every rank does its share, and gets the whole."""

from __future__ import annotations

import contextlib
import inspect
from typing import Callable, Sequence

import numpy as np
import tensorflow as tf

from hvd_rasa.callbacks.metrics import ExactMetrics, combine_next_result
from hvd_rasa.callbacks.writers import without_writers
from hvd_rasa.cluster.collectives.graph_calls import HOST
from hvd_rasa.cluster.ranks import rank, size, world
from hvd_rasa.compat import keras
from hvd_rasa.compat.datasets import is_unordered
from hvd_rasa.compat.fitting import FINAL_LOGS, VALIDATING
from hvd_rasa.data_parallel.agreement.comparison import first_difference
from hvd_rasa.data_parallel.collectives import allgather_object
from hvd_rasa.data_parallel.input.shard import (
    Sharding,
    in_order,
    sharding_of,
    stages_after_shard,
)
from hvd_rasa.data_parallel.input.shares import division_of
from hvd_rasa.data_parallel.input.source import compare_orders
from hvd_rasa.data_parallel.separability import Analysis, Kind, is_stock_layer
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.keras_fit.fit import callbacks_in, regroup
from hvd_rasa.keras_fit.train_step import step_wrapper

_KEEPING_ORDER = ("Map", "ParallelMap", "Prefetch", "Options")
_CHECKED = "_hvd_rasa_checked"


def evaluate(
    stock: Callable[..., object], model: keras.Model, *args: object, **kwargs: object
) -> object:
    call = inspect.signature(stock).bind(model, *args, **kwargs)
    sharding = sharding_of(call.arguments.get("x"))
    if not sharding:
        return stock(model, *args, **kwargs)
    given = callbacks_in(call)
    regroup(call, "x", "steps")
    with contextlib.ExitStack() as stack:
        if division := division_of(call.arguments["x"]):
            stack.enter_context(step_wrapper(model, "test").given(division))
        if VALIDATING not in kwargs:
            _quieten(call)
            call.arguments["callbacks"] = [
                x for x in without_writers(given) if not isinstance(x, ExactMetrics)
            ]
            stack.enter_context(in_order(call.arguments["x"]))
        elif any(isinstance(callback, ExactMetrics) for callback in given):
            return stock(*call.args, **call.kwargs)  # It adds up the metrics when the epoch ends.
        combine_next_result(model)
        stack.callback(vars(model).pop, FINAL_LOGS, None)  # An error would leave it in place.
        result = stock(*call.args, **call.kwargs)
    if VALIDATING not in kwargs:
        _check_agreement(model)
    return result


def predict(
    stock: Callable[..., object], model: keras.Model, *args: object, **kwargs: object
) -> object:
    call = inspect.signature(stock).bind(model, *args, **kwargs)
    if not (sharding := sharding_of(call.arguments["x"])):
        return stock(model, *args, **kwargs)
    _require_known_order(call.arguments["x"], sharding, call.arguments.get("steps"))
    _quieten(call)
    call.arguments["callbacks"] = without_writers(callbacks_in(call))
    with in_order(call.arguments["x"]):
        mine = stock(*call.args, **call.kwargs)
    _check_agreement(model)
    _require_separate_rows(model, call.arguments["x"], sharding)
    order = _order_of(tf.nest.flatten(mine), sharding)
    return tf.nest.map_structure(lambda x: _joined(allgather_object(x), order), mine)


def _quieten(call: inspect.BoundArguments) -> None:
    if rank() > 0:
        call.arguments["verbose"] = 0


def _check_agreement(model: keras.Model) -> None:
    """It comes last, since the first batch may build the model."""
    compare_orders()
    weights = model.trainable_variables if size() > 1 else []
    if difference := first_difference(world(), weights):
        raise HvdRasaError(
            f"Ranks would each answer with another model: {difference}. Call "
            "hvd_rasa.broadcast(model) after you build it or load its weights."
        )


def _require_separate_rows(model: keras.Model, data: tf.data.Dataset, sharding: Sharding) -> None:
    def forward(tensors: list[object]) -> list[object]:
        batch = tf.nest.pack_sequence_as(data.element_spec, tensors)
        return tf.nest.flatten(type(model).predict_step(model, batch))

    if size() == sharding.micro_batches == 1 or sharding.local_statistics or is_stock_layer(model):
        return
    # The analysis traces the model, so its verdict is kept until Keras traces the model again.
    function, specs = model.predict_function, tf.nest.flatten(data.element_spec)
    is_eager = not hasattr(function, "get_concrete_function") or tf.config.functions_run_eagerly()
    traces = None if is_eager else (function.experimental_get_tracing_count(), specs)
    if traces and getattr(function, _CHECKED, None) == traces:
        return
    if Kind.MIXED in Analysis(forward, specs, model).results:
        raise HvdRasaError(
            f"An output of {model.name} depends on the other examples of its batch, so predict "
            "cannot divide a batch. Give it the whole data, without shard()."
        )
    if traces:
        setattr(function, _CHECKED, traces)


def _require_known_order(data: tf.data.Dataset, sharding: Sharding, steps: int | None) -> None:
    # A cache may hold an epoch that was shuffled.
    allowed = _KEEPING_ORDER if sharding.source.seed is not None else (*_KEEPING_ORDER, "Cache")
    for stage in stages_after_shard(data):
        kind = type(stage).__name__.strip("_").replace("Dataset", "")
        has_no_order = is_unordered(stage) or data.options().deterministic is False
        if kind not in allowed or has_no_order:
            raise HvdRasaError(
                f"predict cannot put its results in order after the dataset's {kind} stage. After "
                "shard(), use only prefetch, a deterministic map, and with shuffle=False, cache."
            )
    if steps and steps % sharding.micro_batches:
        raise HvdRasaError(
            f"steps={steps} would end predict within a global batch. Use a multiple of "
            f"backward_passes_per_step={sharding.micro_batches}."
        )


def _order_of(outputs: Sequence[np.ndarray | tf.RaggedTensor], sharding: Sharding) -> np.ndarray:
    """A collective. The rows to take from all ranks' outputs, when those are laid end to end."""
    rows = {output.shape[0] for output in outputs}
    parts = sharding.source.places(sum(world().allgather("counting predictions", max(rows))))
    places = None
    if len(rows) == 1 and max(rows) in np.cumsum([0, *map(len, parts)]):
        places = np.concatenate([np.zeros(0, np.int64), *parts])[: max(rows)]
    by_rank = [theirs for theirs in allgather_object(places) if theirs is not None]
    if len(by_rank) < size():
        raise HvdRasaError(
            "predict on sharded input needs one row of every output for each example."
        )
    return np.argsort(np.concatenate(by_rank))


def _joined(
    parts: Sequence[np.ndarray | tf.RaggedTensor], order: np.ndarray
) -> np.ndarray | tf.RaggedTensor:
    """As in Keras, outputs of different lengths make a ragged tensor."""
    shapes = [tuple(part.shape) for part in parts]
    ragged = [axis for axis, sizes in enumerate(zip(*shapes)) if axis and len(set(sizes)) > 1]
    if not ragged and all(isinstance(part, np.ndarray) for part in parts):
        return np.concatenate(parts)[order]
    with tf.device(HOST):
        rows = [
            tf.RaggedTensor.from_tensor(part, ragged_rank=max(ragged, default=1))
            if isinstance(part, np.ndarray)
            else part
            for part in parts
        ]
        return tf.gather(tf.concat(rows, 0), order)
