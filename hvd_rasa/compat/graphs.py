"""TensorFlow's graphs, traced functions and devices."""

from __future__ import annotations

import contextlib
import functools
import re
from types import ModuleType
from typing import Any, Callable, ContextManager, Sequence, TypeVar

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import auto_control_deps_utils, ops
from tensorflow.python.ops import (
    cond_v2,
    gen_random_ops,
    gen_stateless_random_ops,
    gen_stateless_random_ops_v2,
)
from tensorflow.python.saved_model import save_context
from tensorflow.python.util import _pywrap_util_port

from hvd_rasa.util.patching import Patch

# Every random function of TensorFlow's that has a state ends in this module.
random_ops = gen_random_ops
# Keeps AutoGraph out of a function: ours say `tf.cond` where they mean it.
unconverted = tf.autograph.experimental.do_not_convert
_Function = TypeVar("_Function")


def passing_on(function: _Function) -> _Function:
    """Like `unconverted`, but AutoGraph stays on for the user's code that the function runs."""
    vars(function)["autograph_info__"] = None
    return function


def as_keras_calls(step: _Function) -> _Function:
    """Within a function that is `passing_on`: Keras 2 runs a user's step through AutoGraph."""
    autograph = tf.__internal__.autograph
    return autograph.tf_convert(step, autograph.control_status_ctx(), convert_by_default=False)


def tracing_afresh() -> ContextManager[object]:
    """A `tf.function` that is called in this block shares no trace with a call outside it.

    TensorFlow keeps traces apart by the functions that choose their devices.
    """
    if tf.executing_eagerly():
        return contextlib.nullcontext()
    return tf.compat.v1.get_default_graph().device(lambda op: op.device)


def graphs_called_by(op: tf.Operation) -> list[tf.Graph]:
    """The body of a call or a loop, or the branches of a conditional."""
    if not any(kind in op.type for kind in ("Call", "If", "While", "Case")):
        return []
    functions = [f for _, x in sorted(op.node_def.attr.items()) for f in (x.func, *x.list.func)]
    graphs = [getattr(op.graph._get_function(f.name), "graph", None) for f in functions if f.name]
    return [] if None in graphs else graphs


def in_control_flow(outermost: tf.Graph) -> bool:
    """Whether the body of a loop or of a branch is being traced, anywhere within `outermost`."""
    graph = tf.compat.v1.get_default_graph()
    while graph is not outermost and getattr(graph, "building_function", False):
        if graph.is_control_flow_graph:
            return True
        graph = graph.outer_graph
    return False


def draw_functions() -> list[tuple[ModuleType, str]]:
    """Each function that draws random numbers, with or without a state."""
    pattern = r"[a-z_]*(uniform|normal|gamma|poisson|multinomial|shuffle|binomial)\w*(?<!back|grad)"
    modules = (gen_random_ops, gen_stateless_random_ops, gen_stateless_random_ops_v2)
    return [(x, name) for x in modules for name in vars(x) if re.fullmatch(pattern, name)]


def inside_xla() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None


def move_shapes_to_host(graph: tf.Graph) -> None:
    """Gradients work out shapes with these. A GPU would have to stop and send each result back."""
    for op in graph.get_operations():
        if op.type in ("DynamicStitch", "GatherV2", "Prod") and op.outputs[0].dtype == tf.int32:
            op._clear_attr("_class")
            op._set_device("/device:CPU:0")


def uses_onednn() -> bool:
    return _pywrap_util_port.IsMklEnabled()


def gpus_in_use() -> list[int] | None:
    """Returns the indices of TensorFlow's GPUs, or None if nothing has chosen them yet."""
    if context.context()._physical_devices is None:  # Listing them would start CUDA.
        return None
    chosen = tf.config.get_visible_devices("GPU")
    if chosen == tf.config.list_physical_devices("GPU") and not context.context()._initialized:
        return None
    return [int(gpu.name.rpartition(":")[2]) for gpu in chosen]


def horovod_sum(hvd: ModuleType) -> Callable[..., tf.Tensor]:
    """Horovod's allreduce operation itself. Its public wrapper adds casts and a name scope."""
    return functools.partial(hvd.mpi_ops._allreduce, op=hvd.Sum)


def replacing_cond(
    cond: Callable[[tf.Tensor, Callable[[], object], Callable[[], object]], object],
) -> Patch:
    """Every traced conditional, Keras's too, ends in the function that this replaces."""
    return Patch(cond_v2, "cond_v2", lambda stock, *arguments, **_: cond(*arguments[:3]))


def written_by(
    function: tf.types.experimental.ConcreteFunction,
) -> list[tuple[tf.Tensor, tf.DType]]:
    """The handle and type of each variable that a function without arguments may change."""
    read_only = auto_control_deps_utils.get_read_only_resource_input_indices_graph(function.graph)
    return [
        (handle, tf.as_dtype(handle._handle_data.shape_and_type[0].dtype))
        for place, handle in enumerate(function.captured_inputs)
        if handle.dtype == tf.resource and place not in read_only
    ]


def is_tracing_for_export() -> bool:
    return save_context.in_save_context()


def trace_once(
    function: Callable[..., object], specs: Sequence[tf.TensorSpec], autograph: bool
) -> tf.types.experimental.ConcreteFunction:
    """`tf.function` would trace a second time after making the variables."""
    defined = tf.__internal__.function.defun_with_attributes(function, autograph=autograph)
    return defined.get_concrete_function(*specs)


def call_unchecked(
    function: tf.types.experimental.ConcreteFunction, arrays: Sequence[np.ndarray | np.generic]
) -> list[tf.Tensor]:
    """For a function of tensors that returns a list. Checking its arguments takes a millisecond."""
    device = context.context().device_name
    return call_on_tensors(function, [ops.EagerTensor(array, device) for array in arrays])


def call_on_tensors(
    function: tf.types.experimental.ConcreteFunction, tensors: list[tf.Tensor]
) -> Any:
    """Like `call_unchecked`, for eager tensors."""
    return function._call_flat(tensors, function.captured_inputs)
