"""Keras's variables and layers, and the graph of a functional model."""

from __future__ import annotations

import contextlib
import sys
from types import ModuleType
from typing import Callable, Iterator, NamedTuple, Sequence

import tensorflow as tf
from tensorflow.python.eager import context

from hvd_rasa.compat import KERAS_3, keras
from hvd_rasa.compat.graphs import unconverted
from hvd_rasa.util.patching import Patch, attach, replaced

# The method by which Keras 3 lists a model's regularisers.
WEIGHT_PENALTIES = "_get_regularization_losses"
# Where Keras keeps a part of what a loss, a layer or an optimizer was given.
PRIVATE_SETTINGS = ("_arguments", "_fn_kwargs", "_function", "_hyper", "_learning_rate")


def building_by_real_calls() -> Patch:
    """Keras 3 traces a layer that has no `build` before its first call, once for each layer that
    holds it, and keeps the graphs. If the trace fails, it lets the call build the layer."""

    def refuse(*_: object, **__: object) -> None:
        raise NotImplementedError

    return Patch(sys.modules["keras.src.backend"], "compute_output_spec", refuse)


def tf_variable(variable: tf.Variable) -> tf.Variable:
    return variable if isinstance(variable, tf.Variable) else variable.value


def stop_copying_on_read(variable: tf.Variable) -> tf.Variable:
    """Once some rows have been gathered or scattered, TensorFlow copies all at each whole read."""
    tf.raw_ops.DisableCopyOnRead(resource=tf_variable(variable).handle)
    return tf_variable(variable)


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


class LayerCall(NamedTuple):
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


def calls_of(model: keras.Model) -> list[LayerCall]:
    """Of a functional model, in the order in which Keras makes them."""

    def in_keras_2(node: keras.layers.Layer) -> LayerCall:
        def arguments(values: Sequence[object]) -> tuple[Sequence[object], dict[str, object]]:
            stacks = {key: [x] * len(values) for key, x in zip(node.flat_input_ids, values)}
            return node.map_arguments(stacks)

        return LayerCall(node.layer, node.keras_inputs, tf.nest.flatten(node.outputs), arguments)

    def in_keras_3(node: keras.layers.Layer) -> LayerCall:
        def arguments(values: Sequence[object]) -> tuple[Sequence[object], dict[str, object]]:
            return node.arguments.fill_in(dict(zip(map(id, node.input_tensors), values)))

        return LayerCall(node.operation, node.input_tensors, node.outputs, arguments)

    levels = [nodes for _, nodes in sorted(model._nodes_by_depth.items(), reverse=True)]
    convert = in_keras_3 if KERAS_3 else in_keras_2
    return [convert(node) for nodes in levels for node in nodes if not node.is_input]


def own_training(call: LayerCall) -> object:
    """The `training` that a call keeps whatever its model's is, or None. Keras 3 overrides it."""
    if KERAS_3:
        return None
    spec, arguments = call.operation._call_spec, call.arguments(call.inputs)
    was_passed = spec.arg_was_passed("training", *arguments, inputs_in_args=True)
    return spec.get_arg_value("training", *arguments, inputs_in_args=True) if was_passed else None


def make_call(call: LayerCall, values: Sequence[object], training: object) -> list[tf.Tensor]:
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


def own_weights(layer: keras.layers.Layer) -> list[tf.Variable]:
    """Without those of the layers within it."""
    if KERAS_3:
        return [*layer._trainable_variables, *layer._non_trainable_variables]
    return [*layer._trainable_weights, *layer._non_trainable_weights]


def declared_inputs(model: keras.Model) -> list[tf.TensorSpec]:
    """Of a functional or a built sequential model. A subclass has none."""
    with contextlib.suppress(AttributeError, ValueError):
        return list(model.inputs or [])
    return []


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
