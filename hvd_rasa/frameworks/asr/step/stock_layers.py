"""Tells which layers are TensorFlowASR's own, and traces one graph for those that are alike.

A deep model's graph has tens of thousands of operations, and each costs a millisecond to prepare.
"""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Hashable, Iterator

import keras
import tensorflow as tf
from tensorflow_asr.models.encoders import conformer, contextnet, transformer

from hvd_rasa.cluster.job import current_job
from hvd_rasa.compat.layers import layers_of
from hvd_rasa.util.patching import Patch, replaced

# Their outputs depend on nothing but their arguments and their weights.
KINDS = (
    contextnet.ConvModule,
    contextnet.SEModule,
    conformer.ConformerBlock,
    transformer.TransformerBlock,
)
# Inlining takes time for each call, but frees tensors of which only the shape is needed later.
_MOST_INLINED = 40
_MASK = "_keras_mask"


def is_stock(layer: keras.Layer) -> bool:
    """Whether it holds nothing of the user's, no penalty on outputs, and only float32 weights."""
    return all(
        type(part).__module__.startswith(("tensorflow_asr.", "keras."))
        and part.activity_regularizer is None
        and not getattr(part, "lora_enabled", False)
        for part in layers_of(layer)
    ) and all(weight.dtype == "float32" for weight in layer.weights)


def keeps_methods(model: keras.Model, base: type, *names: str) -> bool:
    return all(getattr(type(model), name) is getattr(base, name) for name in names)


def kept_apart(function: Callable[..., Any]) -> Callable[..., Any]:
    """A traced function that is optimised once, and not again in each place that calls it."""
    apart = {"_noinline": current_job().device.gpu is None}  # A GPU's are placed as one graph.
    return tf.function(function, autograph=False, experimental_attributes=apart)


@contextlib.contextmanager
def optimising_graphs(is_on: bool) -> Iterator[None]:
    """A function that is called within a graph keeps the setting under which that was traced."""
    before = tf.config.optimizer.get_experimental_options()["disable_meta_optimizer"]
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": not is_on})
    try:
        yield
    finally:
        tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": before})


def likeness(layer: keras.Layer) -> Hashable:
    """Equal for layers that compute the same function of their weights."""

    def is_setting(name: str, value: object) -> bool:
        is_plain = isinstance(value, (int, float, str, tuple)) or name == "activation"
        return is_plain and not name.endswith(("name", "path"))

    settings = [(type(x), [y for y in vars(x).items() if is_setting(*y)]) for x in layers_of(layer)]
    return repr([settings, [(weight.shape, weight.trainable) for weight in layer.weights]])


def tracing_once(layers: list[keras.Layer]) -> list[Patch]:
    """For one trace of a model that holds these layers."""
    likenesses = {id(layer): likeness(layer) for layer in layers}
    functions: dict[Hashable, Callable[..., Any]] = {}

    def call(stock: Callable[..., Any], layer: keras.Layer, *arguments: Any, **options: Any) -> Any:
        if id(layer) not in likenesses:
            return stock(layer, *arguments, **options)

        def run(variables: list[tf.Variable], given: Any, masks: Any) -> Any:
            with contextlib.ExitStack() as undo:
                for weight, variable in zip(layer.weights, variables):
                    undo.enter_context(replaced(weight, "_value", variable))
                arguments, options = _with_masks(given, masks)
                outputs = stock(layer, *arguments, **options)
            return outputs, _masks_of(outputs)

        key = likenesses[id(layer)]
        if key not in functions:
            traced = kept_apart if len(layers) > _MOST_INLINED else tf.function(autograph=False)
            functions[key] = traced(run)
        given, variables = (arguments, options), [weight._value for weight in layer.weights]
        plain = tf.nest.map_structure(lambda x: getattr(x, "_value", x), given)
        return _with_masks(*functions[key](variables, plain, _masks_of(given)))

    return [Patch(kind, "__call__", call) for kind in set(map(type, layers))]


def _masks_of(values: Any) -> list[tf.Tensor | None]:
    return [getattr(value, _MASK, None) for value in tf.nest.flatten(values)]


def _with_masks(values: Any, masks: list[tf.Tensor | None]) -> Any:
    for value, mask in zip(tf.nest.flatten(values), masks):
        if mask is not None:
            setattr(value, _MASK, mask)
    return values
