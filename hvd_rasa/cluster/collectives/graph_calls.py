"""Lets a TensorFlow graph call collectives, in the order in which they were traced."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, ContextManager, Sequence

import numpy as np
import tensorflow as tf

from hvd_rasa.cluster.control.failure import describe
from hvd_rasa.cluster.job import current_job
from hvd_rasa.compat.graphs import inside_xla, unconverted
from hvd_rasa.errors import HvdRasaError

HOST = "/CPU:0"


def refuse_strategy() -> None:
    if tf.distribute.has_strategy():
        raise HvdRasaError(
            f"A tf.distribute strategy ({type(tf.distribute.get_strategy()).__name__}) is active. "
            "Remove its scope: hvd-rasa runs one process for each device."
        )


def refuse_xla() -> None:
    if inside_xla():
        raise HvdRasaError(
            "A collective cannot run inside an XLA-compiled step. Set jit_compile=False, or "
            "compile only the forward and backward passes (without synchronised batch norm) and "
            "call apply_gradients outside them."
        )


def call_numpy(
    function: Callable[..., Sequence[Any]], inputs: Sequence[tf.Tensor], dtypes: Sequence[tf.DType]
) -> Sequence[tf.Tensor]:
    """Calls `function` on NumPy arrays, now or when the graph runs."""
    if tf.executing_eagerly():
        return [tf.convert_to_tensor(x) for x in function(*(np.asarray(x) for x in inputs))]

    def guarded(*arrays: np.ndarray) -> object:
        try:
            results = function(*arrays)
        except Exception as error:
            # TensorFlow would log it on every rank, and bury it under the graph's own traceback.
            current_job().failures.fail(describe(error))
        return results[0] if len(results) == 1 else results

    return in_order(lambda: tf.numpy_function(guarded, list(inputs), list(dtypes)))


def in_order(make: Callable[[], Sequence[tf.Tensor]]) -> Sequence[tf.Tensor]:
    """Makes the collective that `make` builds run after all those that were traced before it.

    TensorFlow keeps the order of a variable's uses, so a counter orders them across `tf.cond` and
    nested functions. Backward graphs lose that order, so each also depends on the previous one.
    """
    if tf.executing_eagerly():
        return make()
    refuse_xla()
    graph = tf.compat.v1.get_default_graph()
    with tf.control_dependencies(getattr(graph, "_hvd_rasa_last", [])):
        before = _advance_counter()
    with tf.control_dependencies([before]):
        results = make()
    with tf.control_dependencies(results):
        graph._hvd_rasa_last = [_advance_counter()]
    return results


@unconverted
def await_batch(batch: object) -> None:
    """Makes all that `in_order` builds from now on wait for `batch`.

    Data of unknown length ends with a step whose read fails. TensorFlow may by then have run the
    step's operations that need no data, and so one rank would be ahead of the others.
    """
    tensors = [x for x in tf.nest.flatten(batch, expand_composites=True) if tf.is_tensor(x)]
    in_order(lambda: tensors[:1])


def _advance_counter() -> tf.Operation:
    with tf.device(HOST):
        return ordering_counter().assign_add(1, read_value=False)


@functools.lru_cache(maxsize=None)
def ordering_counter() -> tf.Variable:
    return host_integer()


def host_integer() -> tf.Variable:
    """Returns a variable in host memory, which can be used without waiting for a GPU."""
    with tf.init_scope(), tf.device(HOST):
        return tf.Variable(0, dtype=tf.int64, trainable=False)


def on_host(ranks: int) -> ContextManager[object]:
    """For the counters that decide a branch, so that deciding needs no download.

    The step of a single rank may be compiled by XLA, which cannot reach a host's variable.
    """
    return tf.device("/CPU:0") if ranks > 1 else contextlib.nullcontext()
