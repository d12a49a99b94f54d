"""Every difference between Keras 2.12 and Keras 3, and the private names of theirs that we use."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
from types import ModuleType
from typing import (
    TYPE_CHECKING,
    Any,
    Callable,
    ContextManager,
    Iterator,
    NamedTuple,
    Sequence,
    TypeVar,
)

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

from hvd_rasa.util.patching import Patch, attach, detach, replaced

if TYPE_CHECKING:
    import keras
else:
    keras = tf.keras
KERAS_3 = hasattr(keras, "ops")

OPTIMIZER_TYPES = (
    (keras.optimizers.Optimizer,)
    if KERAS_3
    else (keras.optimizers.Optimizer, keras.optimizers.legacy.Optimizer)
)
# The method of a model that `fit` and `evaluate` call once, after their last batch, for the logs.
FINAL_LOGS = "_get_metrics_result_or_logs" if KERAS_3 else "_validate_and_get_metrics_result"
# The keyword that `fit` passes to `evaluate`.
VALIDATING = "_use_cached_eval_dataset"
# The method by which Keras 3 decides what `jit_compile="auto"` means.
AUTO_JIT = "_resolve_auto_jit_compile"
# The methods by which Keras 3 lists a model's regularisers, and updates all of its variables.
WEIGHT_PENALTIES, UPDATE_ALL = "_get_regularization_losses", "_backend_update_step"
# Where Keras keeps a part of what a loss, a layer or an optimizer was given.
PRIVATE_SETTINGS = ("_arguments", "_fn_kwargs", "_function", "_hyper", "_learning_rate")
# Whether an update that loss scaling skips advances the optimizer's `iterations`.
OVERFLOW_IS_A_STEP = not KERAS_3
# Every random function of TensorFlow's ends in one of these modules.
random_ops, stateless_random_ops = gen_random_ops, gen_stateless_random_ops_v2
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


def building_by_real_calls() -> Patch:
    """Keras 3 traces a layer that has no `build` before its first call, once for each layer that
    holds it, and keeps the graphs. If the trace fails, it lets the call build the layer."""

    def refuse(*_: object, **__: object) -> None:
        raise NotImplementedError

    return Patch(sys.modules["keras.src.backend"], "compute_output_spec", refuse)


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


def tf_variable(variable: tf.Variable) -> tf.Variable:
    return variable if isinstance(variable, tf.Variable) else variable.value


def is_variable(thing: object) -> bool:
    return isinstance(thing, (tf.Variable, keras.Variable) if KERAS_3 else tf.Variable)


def is_random_state(variable: tf.Variable) -> bool:
    """Keras 3 lists the state of each layer that draws among a model's `variables`."""
    return own_name(variable) == "seed_generator_state"


def variable_key(variable: tf.Variable) -> str:
    return tf_variable(variable)._unique_id


def variable_name(variable: tf.Variable) -> str:
    return getattr(variable, "path", None) or variable.name


def own_name(variable: tf.Variable) -> str:
    """The name that its layer gave it, such as "kernel"."""
    return variable_name(variable).rpartition("/")[2].partition(":")[0]


def layers_of(model: keras.Model) -> list[keras.layers.Layer]:
    """The model itself and every layer within it, at any depth."""
    return list(model._flatten_layers())


def weights_of(model: keras.Model) -> list[tf.Variable]:
    """Trainable or not, without metrics and random state. An unbuilt model has fewer, or none."""
    if not isinstance(model, keras.layers.Layer):
        return list(model.variables)
    if not KERAS_3:
        # Unlike `Model.weights`, these do not refuse an unbuilt model, nor reorder frozen layers.
        layers = [x for x in layers_of(model) if not isinstance(x, keras.metrics.Metric)]
        tallies = {id(v) for x in layers_of(model) for m in x._metrics for v in m.variables}
        owned = [v for x in layers for v in (*x._trainable_weights, *x._non_trainable_weights)]
        if model.built:
            owned += model.weights  # Adds those of plain `tf.Module` members.
        return list({id(v): v for v in owned if id(v) not in tallies}.values())
    return list(model.weights)


def losses_of_last_call(layer: keras.layers.Layer) -> list[tf.Tensor]:
    """Those of `add_loss` and of activity regularisers."""
    if KERAS_3:
        return [loss for part in layers_of(layer) for loss in part._get_own_losses()]
    return [loss for part in layers_of(layer) for loss in part._eager_losses if tf.is_tensor(loss)]


def own_penalties(layer: keras.layers.Layer) -> list[tf.Tensor]:
    """The regularisers of a layer's weights, without those of the layers within it."""
    if KERAS_3:
        weights = layer._trainable_variables
        return [v.regularizer(v) for v in weights if v.trainable and v.regularizer is not None]
    return [loss for penalty in layer._callable_losses if (loss := penalty()) is not None]


@contextlib.contextmanager
def keeping_losses(layer: keras.layers.Layer) -> Iterator[None]:
    """Calls in this block start with no added losses, and leave those that there were before."""
    with contextlib.ExitStack() as undo:
        for part in layers_of(layer):
            if KERAS_3:
                undo.enter_context(replaced(part, "_losses", []))
                undo.enter_context(replaced(part, "_loss_ids", set()))
            else:
                undo.callback(setattr, part._thread_local, "_eager_losses", part._eager_losses)
                part._thread_local._eager_losses = []
        yield


def looks_at_batch(layer: keras.layers.Layer) -> bool:
    """Whether one of Keras's own layers has a setting that may make a row depend on the others."""
    pads = getattr(layer, "_output_mode", None) == "int" and not layer._output_sequence_length
    settings = ("activity_regularizer", "stateful", "virtual_batch_size")
    # Keras 3 holds the operations between a functional model's layers apart from them.
    operations = getattr(functional_of(layer), "_operations", ()) if KERAS_3 else ()
    has_operations = not all(isinstance(x, keras.layers.Layer) for x in operations)
    return pads or has_operations or any(getattr(layer, name, None) for name in settings)


def random_states(layer: keras.layers.Layer) -> list[tf.Variable]:
    return [x.state for part in layers_of(layer) for x in getattr(part, "_seed_generators", ())]


def function_behind(thing: keras.losses.Loss | keras.metrics.Metric) -> object:
    """What a loss or a metric only wraps, or None."""
    return getattr(thing, "fn", None) or getattr(thing, "_fn", None)


def loss_trackers(model: keras.Model) -> list[keras.metrics.Mean]:
    """The mean behind the log of the loss, and once that has been called, of each output's."""
    container = loss_container_of(model)
    total = vars(model).get("_loss_tracker") or getattr(container, "_total_loss_mean", None)
    by_output = [x for x in getattr(container, "metrics", []) if x is not total]
    return [total, *by_output] if total else []


def given_metrics(model: keras.Model) -> list[object]:
    """What `compile` got as `metrics=` and `weighted_metrics=`."""
    names = ("_user_metrics", "_user_weighted_metrics")
    given = tf.nest.flatten([getattr(_metric_container_of(model), x, None) for x in names])
    return [x for x in given if x is not None]


def _metric_container_of(model: keras.Model) -> object | None:
    return vars(model).get("_compile_metrics" if KERAS_3 else "compiled_metrics")


def compiled_metrics(model: keras.Model) -> list[keras.metrics.Metric]:
    """What Keras has made of the `given_metrics`, once they have been called."""
    return list(getattr(_metric_container_of(model), "metrics", []))


def loss_container_of(model: keras.Model) -> object | None:
    """What `compile` made of `loss=`. Calling it calls each output's loss in turn."""
    return vars(model).get("_compile_loss" if KERAS_3 else "compiled_loss")


def loss_of(model: keras.Model, *batch: object, training: bool) -> tf.Tensor:
    """As the stock step computes it, from `x`, `y`, the outputs and the sample weights."""
    return model._compute_loss(*batch, training=training) if KERAS_3 else model.compute_loss(*batch)


def loss_weights_of(model: keras.Model) -> object:
    return getattr(loss_container_of(model), "_user_loss_weights", None)


class LossValues(NamedTuple):
    """What one of Keras's losses is about to take the mean of."""

    values: tf.Tensor
    mask: tf.Tensor | None
    weights: tf.Tensor | None  # Only if the mean divides by their sum.

    @property
    def has_own_denominator(self) -> bool:
        """Whether that is not the same for each example."""
        is_ragged = isinstance(self.values, tf.RaggedTensor)
        return is_ragged or self.mask is not None or self.weights is not None

    def denominator(self) -> tf.Tensor:
        counted = next((x for x in (self.weights, self.mask) if x is not None), None)
        if counted is None:
            return tf.cast(tf.size(self.values, out_type=tf.int64), tf.float32)
        return tf.reduce_sum(tf.cast(counted, tf.float32))


def watching_reductions(note: Callable[[LossValues], None]) -> Patch:
    """Calls `note` each time a loss takes its mean."""

    def in_keras_2(
        stock: Callable[..., tf.Tensor],
        values: tf.Tensor,
        weights: tf.Tensor | None,
        mask: tf.Tensor | None,
        reduction: str,
    ) -> tf.Tensor:
        weights = stock(values, weights, mask, reduction)
        if mask is not None:
            # Keras divides by the count of unmasked values, which may be 0 in a part of a batch.
            weights = tf.where(
                tf.reduce_any(tf.cast(mask, tf.bool)), weights, tf.zeros_like(weights)
            )
        note(LossValues(values, mask, None))
        return weights

    def in_keras_3(
        stock: Callable[..., tf.Tensor],
        values: tf.Tensor,
        sample_weight: tf.Tensor | None,
        mask: tf.Tensor | None,
        **options: object,
    ) -> tf.Tensor:
        values = keras.ops.convert_to_tensor(values)
        weights = None
        if options["reduction"] == "mean_with_sample_weight":
            weights = module.apply_mask(sample_weight, mask, "float32", options["reduction"])
        note(LossValues(values, mask, weights))
        return stock(values, sample_weight, mask, **options)

    module = sys.modules[keras.losses.Loss.__module__]
    if KERAS_3:
        return Patch(module, "reduce_weighted_values", in_keras_3)
    return Patch(module.losses_utils, "apply_valid_mask", in_keras_2)


def own_gradients(optimizer: keras.optimizers.Optimizer) -> Callable[..., list[tuple[object, ...]]]:
    """Keras 2's `compute_gradients(loss, variables, tape=...)`, whatever is attached to it."""
    name = (
        "compute_gradients"
        if hasattr(type(optimizer), "compute_gradients")
        else "_compute_gradients"
    )
    return functools.partial(getattr(type(optimizer), name), optimizer)


def gradient_scale(optimizer: keras.optimizers.Optimizer) -> tf.Tensor | None:
    """The loss scale that is still in the gradients which `apply_gradients` gets, if any is."""
    if KERAS_3 and (optimizer is not inner_optimizer(optimizer) or optimizer.loss_scale_factor):
        return optimizer.scale_loss(tf.ones([]))
    return None


def global_seed() -> int | None:
    """What was given to `keras.utils.set_random_seed`, which makes all initial weights repeat."""
    if KERAS_3:
        state = sys.modules["keras.src.backend.common.global_state"]
        return state.get_global_attribute("global_random_seed")
    was_called = getattr(sys.modules["keras.backend"]._SEED_GENERATOR, "generator", None)
    return context.global_seed() if was_called else None


def reseed_layers(model: keras.layers.Layer, new_seed: Callable[[int], int]) -> None:
    """Changes the seed of each layer that draws, such as Dropout, unless it has none."""
    for place, layer in enumerate(layers_of(model)):
        for generator in getattr(layer, "_seed_generators", ()):
            seed, count = generator.state.numpy().tolist()
            generator.state.assign([new_seed(seed), count])
        generator = vars(layer).get("_random_generator")
        if generator and (generator._seed is not None or context.global_seed() is not None):
            generator._seed = new_seed(place if generator._seed is None else generator._seed)


def settings_of(layer: keras.layers.Layer) -> tuple[str, dict[str, float]]:
    """A layer's class and plain attributes. Not every layer has a config."""
    plain = {
        name: value
        for name, value in vars(layer).items()
        if isinstance(value, (int, float)) and not isinstance(value, bool) and name[0] != "_"
    }
    return type(layer).__name__, plain


def sequential_for(layers: Sequence[keras.layers.Layer], sample: tf.Tensor) -> keras.Model:
    """A built model that takes inputs like `sample`, of any length if its layers can."""
    value = sample
    for layer in layers:
        value = layer(value, training=False)
    if tf.is_tensor(sample):
        width = list(sample.shape[1:][-1:]) * sample.dtype.is_floating
        for shape in ([None] * (sample.shape.rank - 1 - len(width)) + width, sample.shape[1:]):
            with contextlib.suppress(Exception):
                return keras.Sequential([keras.Input(shape, dtype=sample.dtype.name), *layers])
    model = keras.Sequential(list(layers))
    model.built = True
    return model


class Call(NamedTuple):
    """One use of a layer in a functional model. Its inputs and outputs are symbolic tensors."""

    operation: keras.layers.Layer  # In Keras 3, it may also be one of `keras.ops`.
    inputs: list[tf.Tensor]
    outputs: list[tf.Tensor]
    # The positional and the keyword arguments, given a value for each of `inputs`.
    arguments: Callable[[Sequence[object]], tuple[Sequence[object], dict[str, object]]]


def functional_of(layer: keras.layers.Layer) -> keras.Model | None:
    """The functional model whose graph is all that `layer` runs, if there is one."""
    call = getattr(type(layer), "call", None)
    if call is keras.Sequential.call:
        return layer._functional if KERAS_3 else layer if layer._graph_initialized else None
    functional = _functional_module().Functional if KERAS_3 else keras.Sequential.__base__
    return layer if call is functional.call else None


def calls_of(model: keras.Model) -> list[Call]:
    """Of a functional model, in the order in which Keras makes them."""

    def in_keras_2(node: keras.layers.Layer) -> Call:
        def arguments(values: Sequence[object]) -> tuple[Sequence[object], dict[str, object]]:
            stacks = {key: [x] * len(values) for key, x in zip(node.flat_input_ids, values)}
            return node.map_arguments(stacks)

        return Call(node.layer, node.keras_inputs, tf.nest.flatten(node.outputs), arguments)

    def in_keras_3(node: keras.layers.Layer) -> Call:
        def arguments(values: Sequence[object]) -> tuple[Sequence[object], dict[str, object]]:
            return node.arguments.fill_in(dict(zip(map(id, node.input_tensors), values)))

        return Call(node.operation, node.input_tensors, node.outputs, arguments)

    levels = [nodes for _, nodes in sorted(model._nodes_by_depth.items(), reverse=True)]
    convert = in_keras_3 if KERAS_3 else in_keras_2
    return [convert(node) for nodes in levels for node in nodes if not node.is_input]


def own_training(call: Call) -> object:
    """The `training` that a call keeps whatever its model's is, or None. Keras 3 overrides it."""
    if KERAS_3:
        return None
    spec, arguments = call.operation._call_spec, call.arguments(call.inputs)
    was_passed = spec.arg_was_passed("training", *arguments, inputs_in_args=True)
    return spec.get_arg_value("training", *arguments, inputs_in_args=True) if was_passed else None


def make_call(call: Call, values: Sequence[object], training: object) -> list[tf.Tensor]:
    """As its model would, on a value for each input. Returns one for each output."""
    arguments, options = call.arguments(values)
    if KERAS_3:
        operation = _functional_module().operation_fn(call.operation, training=training)
        return keras.tree.flatten(operation(*arguments, **options))
    if own_training(call) is None:
        spec = call.operation._call_spec
        arguments, options = spec.set_arg_value("training", training, arguments, options, True)
    return tf.nest.flatten(call.operation(*arguments, **options))


def _functional_module() -> ModuleType:
    return sys.modules["keras.src.models.functional"]


def penalty_count(layer: keras.layers.Layer) -> int:
    """How many regularisers of weights a Keras 2 layer has itself."""
    return len(layer._callable_losses)


def adam_moments(
    optimizer: keras.optimizers.Adam, variable: tf.Variable
) -> tuple[tf.Variable, tf.Variable]:
    """The first and the second moment."""
    places = optimizer._trainable_variables_indices if KERAS_3 else optimizer._index_dict
    place = places[optimizer._var_key(variable)]
    return optimizer._momentums[place], optimizer._velocities[place]


def count_step(model: keras.Model) -> None:
    """Advances the step by which Keras 2's TensorBoard files a batch's figures."""
    model._train_counter.assign_add(1)


def generator_adapter_class() -> type:
    """What makes a dataset of a generator in Keras 2's `fit`."""
    return sys.modules["keras.engine.data_adapter"].GeneratorDataAdapter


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


def with_attachments(value: object) -> list[tf.Tensor]:
    """The tensors of `value`, then the mask of each, and then the logits of each.

    Keras attaches to a softmax or a sigmoid what it was given, for a precise cross-entropy.
    """
    tensors = tf.nest.flatten(value)
    return [*tensors, *map(mask_of, tensors), *(getattr(x, "_keras_logits", None) for x in tensors)]


def reattached(like: object, flat: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Undoes `with_attachments`."""
    count = len(flat) // 3
    tensors: list[tf.Tensor] = [
        None if tensor is None else tf.identity(tensor) for tensor in flat[:count]
    ]
    for tensor, mask, logits in zip(tensors, flat[count:], flat[2 * count :]):
        if mask is not None:
            set_mask(tensor, mask)
        if logits is not None:
            tensor._keras_logits = logits
    return tf.nest.pack_sequence_as(like, tensors)


def mask_of(tensor: tf.Tensor | None) -> tf.Tensor | None:
    return getattr(tensor, "_keras_mask", None)


def set_mask(tensor: tf.Tensor, mask: tf.Tensor) -> None:
    tensor._keras_mask = mask


def flat_structure(dataset: tf.data.Dataset) -> dict[str, object]:
    """The arguments that a raw dataset operation needs to describe its elements."""
    return dataset._flat_structure


def own_weights(layer: keras.layers.Layer) -> list[tf.Variable]:
    """Without those of the layers within it."""
    if KERAS_3:
        return [*layer._trainable_variables, *layer._non_trainable_variables]
    return [*layer._trainable_weights, *layer._non_trainable_weights]


def inputs_of(dataset: tf.data.Dataset) -> list[tf.data.Dataset]:
    selector = getattr(dataset, "_selector_input", None)
    return list(dict.fromkeys([*dataset._inputs(), *([] if selector is None else [selector])]))


def arrays_of(stage: tf.data.Dataset) -> list[np.ndarray]:
    """What was given to `from_tensor_slices` or `from_tensors`, if that made this stage."""
    tensors = getattr(stage, "_tensors", ())
    return [np.asarray(x) for x in tensors if x.dtype not in (tf.variant, tf.resource)]


def held_by(stage: tf.data.Dataset) -> list[object]:
    """Its inputs, arrays, file names and counts, and the code and constants of its functions."""
    found = [*inputs_of(stage), *(vars(stage).get(x) for x in ("_tensors", "_filenames", "_path"))]
    counts = (vars(stage).get(x) for x in ("_start", "_stop", "_step", "_count", "_batch_size"))
    found.append([int(count) for count in counts if count is not None])
    for wrapper in stage._functions():
        graph = wrapper.function.graph.as_graph_def()
        nodes = [*graph.node, *(node for each in graph.library.function for node in each.node_def)]
        values = [tf.make_ndarray(x.attr["value"].tensor) for x in nodes if x.op == "Const"]
        found += [x if x.dtype == object else np.atleast_1d(x) for x in values]
        found += [sorted(x.op for x in nodes), *wrapper.function.captured_inputs, wrapper._func]
    return found


def holds_generator(thing: object) -> bool:
    """Whether this is where `from_generator` keeps what it was given."""
    return type(thing).__name__ == "_GeneratorState"


def seeds_of(dataset: tf.data.Dataset) -> tuple[int, int]:
    return int(dataset._seed), int(dataset._seed2)


def is_unordered(stage: tf.data.Dataset) -> bool:
    """Whether this stage of a dataset, or one within its functions, has `deterministic=False`."""
    if getattr(stage, "_deterministic", None) == "false":
        return True
    graphs = [each.function.graph.as_graph_def() for each in stage._functions()]
    if "ParallelInterleave" in type(stage).__name__:  # Only its operation knows.
        with contextlib.suppress(tf.errors.OpError):
            ignore = tf.data.experimental.ExternalStatePolicy.IGNORE
            text = stage._as_serialized_graph(external_state_policy=ignore).numpy()
            graphs.append(tf.compat.v1.GraphDef.FromString(text))
    return any(
        "deterministic" in node.attr and node.attr["deterministic"].s == b"false"
        for graph in graphs
        for node in graph.node
    )


def declared_inputs(model: keras.Model) -> list[tf.TensorSpec]:
    """Of a functional or a built sequential model. A subclass has none."""
    with contextlib.suppress(AttributeError, ValueError):
        return list(model.inputs or [])
    return []


def logs_in_order(model: keras.Model, logs: dict[str, object]) -> object:
    """As `train_on_batch` returns them without `return_dict`."""
    if KERAS_3:
        return model._flatten_metrics_in_order(logs)
    return sys.modules[keras.Model.__module__].flatten_metrics_in_order(logs, model.metrics_names)


def restored_epoch(model: keras.Model) -> int:
    """Where `BackupAndRestore` says that training goes on, or 0."""
    return (KERAS_3 and getattr(model, "_initial_epoch", None)) or 0


def share_restored_position(model: keras.Model, share: Callable[[object], object]) -> None:
    """In `on_train_begin`. `share` replaces where `BackupAndRestore` says that training goes on."""
    if KERAS_3:
        model._initial_epoch = share(model._initial_epoch)
        return
    name = "_maybe_load_initial_counters_from_ckpt"

    def shared(*arguments: object) -> object:
        detach(model, name)
        return share(getattr(model, name)(*arguments))

    attach(model, name, shared)


def steps_per_execution(model: keras.Model) -> int:
    return int(model.steps_per_execution if KERAS_3 else model._steps_per_execution)


def inner_optimizer(optimizer: keras.optimizers.Optimizer) -> keras.optimizers.Optimizer:
    """The optimizer within a LossScaleOptimizer, or else `optimizer` itself."""
    scales_loss = isinstance(optimizer, keras.mixed_precision.LossScaleOptimizer)
    return optimizer.inner_optimizer if scales_loss else optimizer


def loss_scale_optimizer_types() -> list[type]:
    public = keras.mixed_precision.LossScaleOptimizer
    return [public] if KERAS_3 else public.__subclasses__()


def _is_legacy(optimizer: keras.optimizers.Optimizer) -> bool:
    return not KERAS_3 and isinstance(optimizer, keras.optimizers.legacy.Optimizer)


def is_built(optimizer: keras.optimizers.Optimizer) -> bool:
    inner = inner_optimizer(optimizer)
    if KERAS_3:
        return optimizer.built
    return inner._hypers_created if _is_legacy(inner) else getattr(inner, "_built", False)


def awaits_slots(optimizer: keras.optimizers.Optimizer) -> bool:
    """A TensorFlow checkpoint gives Keras 2 the count at once, and the slots once they are made."""
    inner = inner_optimizer(optimizer)
    has_slots = inner._slots if _is_legacy(inner) else is_built(optimizer)
    return not (KERAS_3 or has_slots) and int(inner.iterations) > 0


def build_method(optimizer: keras.optimizers.Optimizer) -> str:
    """The name of the method that creates an optimizer's state, given its variables."""
    return "_create_all_weights" if _is_legacy(optimizer) else "build"


def build_optimizer(
    optimizer: keras.optimizers.Optimizer, variables: Sequence[tf.Variable]
) -> None:
    """Creates the optimizer's state now, outside any graph or control flow."""
    inner = inner_optimizer(optimizer)
    with tf.init_scope():
        if _is_legacy(inner):
            inner._create_all_weights(list(variables))
        elif not is_built(optimizer):
            optimizer.build(list(variables))


def build_naming_slots(
    optimizer: keras.optimizers.Optimizer, variables: dict[str, tf.Variable]
) -> dict[str, tf.Variable]:
    """Builds an optimizer, and names its state by the variables that each part belongs to."""
    names = {variable_key(variable): name for name, variable in variables.items()}
    slots: dict[str, tf.Variable] = {}
    make = optimizer.add_variable_from_reference

    def make_and_note(*arguments: object, **options: object) -> tf.Variable:
        reference = arguments[0] if arguments else options.get("reference_variable")
        owner = names[variable_key(options.get("model_variable", reference))]
        slot = make(*arguments, **options)
        slots[f"{owner}/{sum(name.startswith(f'{owner}/') for name in slots)}"] = slot
        return slot

    if variables:
        with replaced(optimizer, "add_variable_from_reference", make_and_note):
            build_optimizer(optimizer, list(variables.values()))
    noted = set(map(id, slots.values()))
    for place, other in enumerate(x for x in optimizer_state(optimizer) if id(x) not in noted):
        # Counters are alike on all stages. Anything else can only be told by its stage.
        stage = f"{min(variables)} to {max(variables)}/" if len(other.shape) else ""
        slots[f"{stage}other/{place}"] = other
    return slots


def trained_by(
    optimizer: keras.optimizers.Optimizer, candidates: Sequence[tf.Variable] = ()
) -> list[tf.Variable]:
    """The variables that an optimizer is built for, in order. Keras 2 keeps only their keys."""
    inner = inner_optimizer(optimizer)
    if KERAS_3:
        return list(inner._trainable_variables)
    by_key = {variable_key(variable): variable for variable in candidates}
    keys = inner._slots if _is_legacy(inner) else getattr(inner, "_index_dict", {})
    return [by_key[key] for key in keys if key in by_key]


def optimizer_state(optimizer: keras.optimizers.Optimizer) -> list[tf.Variable]:
    """The step count, the slots, the learning rate and the loss scale."""
    if KERAS_3:
        return list(optimizer.variables)
    inner = inner_optimizer(optimizer)
    state = [inner.iterations, rate_variable(inner), *inner.variables()]
    if inner is not optimizer and optimizer.dynamic:
        state += [optimizer._loss_scale.current_loss_scale, optimizer._loss_scale.counter]
    return list({id(v): v for v in state if v is not None}.values())


def rate_variable(optimizer: keras.optimizers.Optimizer) -> tf.Variable | None:
    """The variable that holds the learning rate, or None if the rate is a schedule."""
    inner = inner_optimizer(optimizer)
    rate = inner._get_hyper("learning_rate") if _is_legacy(inner) else inner._learning_rate
    return rate if hasattr(rate, "assign") else None


def velocities(optimizer: keras.optimizers.Optimizer) -> list[tf.Variable]:
    """The slots that `momentum` multiplies in SGD, RMSprop and LARS."""
    inner = inner_optimizer(optimizer)
    if not hasattr(inner, "momentum"):
        return []
    if _is_legacy(inner):
        slots = [by_name.get("momentum") for by_name in inner._slots.values()]
    elif isinstance(inner, PortableOptimizer):
        slots = getattr(inner, "_velocities", [])
    elif isinstance(inner, (keras.optimizers.SGD, keras.optimizers.RMSprop)):
        slots = getattr(inner, "momentums", None) or getattr(inner, "_momentums", [])
    else:
        slots = []
    return [tf_variable(slot) for slot in slots if slot is not None]


def current_rate(optimizer: keras.optimizers.Optimizer) -> tf.Tensor:
    """The learning rate of the next update. Not for Keras 2's legacy optimizers."""
    if not KERAS_3:
        optimizer._compute_current_learning_rate()
    return tf.convert_to_tensor(optimizer.learning_rate)


def weight_decay_of(optimizer: keras.optimizers.Optimizer, variable: tf.Variable) -> float:
    decays = optimizer.weight_decay is not None and optimizer._use_weight_decay(variable)
    return optimizer.weight_decay if decays else 0.0


def update_method(optimizer: keras.optimizers.Optimizer) -> str:
    """The name of the method that updates one variable, given (gradient, variable, ...)."""
    if KERAS_3:
        return "update_step"
    if _is_legacy(optimizer):
        return "_resource_apply_dense"
    return "_update_step_xla" if optimizer.jit_compile else "_update_step"


def plain_apply(
    optimizer: keras.optimizers.Optimizer,
) -> Callable[[Sequence[tf.Tensor], Sequence[tf.Variable]], object]:
    """The optimizer's own way to apply (gradients, variables), whatever is attached to it."""
    kind = type(optimizer)
    if KERAS_3:
        return lambda gradients, variables: kind.apply(optimizer, list(gradients), list(variables))
    return lambda gradients, variables: kind.apply_gradients(
        optimizer, list(zip(gradients, variables))
    )


def keep_loss_scale_live(optimizer: keras.optimizers.Optimizer) -> None:
    """Keras 3 scales by a constant until it is built, and counts on a second trace to mend that.

    We build outside the graph, so there is no second trace. The scale's variable is made early.
    """
    if not KERAS_3 or optimizer is inner_optimizer(optimizer) or optimizer.built:
        return
    with tf.init_scope():
        scale = tf.Variable(float(optimizer.initial_scale), trainable=False)
    build = optimizer.build

    def build_on_scale(variables: Sequence[tf.Variable]) -> None:
        build(variables)
        attach(optimizer.dynamic_scale, "_value", scale)

    attach(optimizer, "build", build_on_scale)
    attach(optimizer, "scale_loss", lambda loss: keras.ops.multiply(loss, scale))


# Takes the inputs, the axes and a mask. Returns the mean, the variance and the count of each
# channel, with the reduced axes kept.
Moments = Callable[[tf.Tensor, Sequence[int], "tf.Tensor | None"], Sequence[tf.Tensor]]


def replace_moments(layer: keras.layers.Layer, moments: Moments) -> None:
    """Has a batch norm layer take its statistics from `moments`."""

    def in_keras_2(
        inputs: tf.Tensor, axes: Sequence[int], keep_dims: bool, mask: tf.Tensor | None = None
    ) -> tf.Tensor:
        results = moments(inputs, axes, mask)[:2]
        return results if keep_dims else [tf.squeeze(result, axes) for result in results]

    def in_keras_3(inputs: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
        return in_keras_2(inputs, list(layer._reduction_axes), False, mask)

    def fused(inputs: tf.Tensor, mask: tf.Tensor | None, training: bool) -> tf.Tensor:
        """Keras 2's kernel for images, whose moving variance has Bessel's correction."""
        if not training:
            return type(layer)._fused_batch_norm(layer, inputs, mask, training)
        values = tf.cast(inputs, layer._param_dtype)
        axes = [axis for axis in range(values.shape.rank) if axis not in layer.axis]
        mean, variance, count = moments(values, axes, None)
        unbiased = variance * count / tf.maximum(count - 1, 1)
        for moving, value in ((layer.moving_mean, mean), (layer.moving_variance, unbiased)):
            layer._assign_moving_average(moving, tf.reshape(value, [-1]), layer.momentum, None)
        given = (layer.beta, layer.gamma)
        beta, gamma = (None if x is None else tf.reshape(x, mean.shape) for x in given)
        epsilon = max(layer.epsilon, 1.001e-5)
        outputs = tf.nn.batch_normalization(values, mean, variance, beta, gamma, epsilon)
        return tf.cast(outputs, inputs.dtype)

    attach(layer, "_moments", in_keras_3 if KERAS_3 else in_keras_2)
    attach(layer, "_fused_batch_norm", unconverted(fused))


@contextlib.contextmanager
def restoring_moments(layer: keras.layers.BatchNormalization) -> Iterator[None]:
    """At the end of the block, undoes any `replace_moments` within it."""
    with replaced(layer, "_moments", None), replaced(layer, "_fused_batch_norm", None):
        yield


def without_xla(model: keras.Model) -> ContextManager[None]:
    """Unlike setting `jit_compile`, this keeps the model's functions."""
    return replaced(model, "_jit_compile", False)


class PortableOptimizer(keras.optimizers.Optimizer):
    """A base for optimizers that run on both. They define `make_slots` and `update_variable`."""

    def __init__(
        self,
        learning_rate: float | keras.optimizers.schedules.LearningRateSchedule | tf.Tensor,
        **options: object,
    ) -> None:
        if not callable(learning_rate):
            learning_rate = float(learning_rate)
        if KERAS_3:
            super().__init__(learning_rate=learning_rate, **options)
        else:
            super().__init__(**options)
            self._learning_rate = self._build_learning_rate(learning_rate)

    def build(self, variables: Sequence[tf.Variable]) -> None:
        if not is_built(self):
            super().build(variables)
            self.make_slots(variables)
            self._built = True

    def update_step(
        self,
        gradient: tf.Tensor,
        variable: tf.Variable,
        learning_rate: float
        | keras.optimizers.schedules.LearningRateSchedule
        | tf.Tensor
        | None = None,
    ) -> None:
        variable = tf_variable(variable)
        rate = self.learning_rate if learning_rate is None else learning_rate
        self.update_variable(gradient, variable, tf.cast(rate, variable.dtype))

    def get_config(self) -> dict[str, object]:
        config = super().get_config()
        if not KERAS_3:
            config["learning_rate"] = self._serialize_hyperparameter(self._learning_rate)
        return config
