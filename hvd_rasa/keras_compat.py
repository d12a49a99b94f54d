"""Every difference between Keras 2.12 and Keras 3, and the private names of theirs that we use."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Iterator, Sequence

import tensorflow as tf
from tensorflow.python.saved_model import save_context

keras = tf.keras
KERAS_3 = hasattr(keras, "ops")

OPTIMIZER_TYPES = (
    (keras.optimizers.Optimizer,)
    if KERAS_3
    else (keras.optimizers.Optimizer, keras.optimizers.legacy.Optimizer)
)
# The method of a model that `fit` and `evaluate` call once, after their last batch, for the logs.
FINAL_LOGS = "_get_metrics_result_or_logs" if KERAS_3 else "_validate_and_get_metrics_result"
# Keeps AutoGraph out of a function: ours say `tf.cond` where they mean it.
unconverted = tf.autograph.experimental.do_not_convert


def attach(target: Any, name: str, value: Any) -> None:
    """Sets an attribute that Keras neither tracks nor saves. It hides a method of that name."""
    vars(target)[name] = value


def detach(target: object, name: str) -> None:
    del target.__dict__[name]


@contextlib.contextmanager
def overriding(target: Any, name: str, value: Any) -> Iterator[None]:
    """`attach`, for the length of a block."""
    before = vars(target).get(name)
    attach(target, name, value)
    try:
        yield
    finally:
        if before is None:
            detach(target, name)
        else:
            attach(target, name, before)


def is_tracing_for_export() -> bool:
    return save_context.in_save_context()


def tf_variable(variable: Any) -> tf.Variable:
    return variable if isinstance(variable, tf.Variable) else variable.value


def variable_key(variable: Any) -> str:
    return tf_variable(variable)._unique_id


def variable_name(variable: Any) -> str:
    return getattr(variable, "path", None) or variable.name


def layers_of(model: Any) -> list[Any]:
    """The model itself and every layer within it, at any depth."""
    return list(model._flatten_layers())


def weights_of(model: Any) -> list[Any]:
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


def losses_of_last_call(layer: Any) -> list[Any]:
    """Those of `add_loss` and of activity regularisers."""
    if KERAS_3:
        return [loss for part in layers_of(layer) for loss in part._get_own_losses()]
    return [loss for part in layers_of(layer) for loss in part._eager_losses if tf.is_tensor(loss)]


def own_penalties(layer: Any) -> list[Any]:
    """The regularisers of a layer's weights, without those of the layers within it."""
    if KERAS_3:
        weights = layer._trainable_variables
        return [v.regularizer(v) for v in weights if v.trainable and v.regularizer is not None]
    return [loss for penalty in layer._callable_losses if (loss := penalty()) is not None]


def settings_of(layer: Any) -> tuple[str, dict[str, Any]]:
    """A layer's class and plain attributes. Not every layer has a config."""
    plain = {
        name: value
        for name, value in vars(layer).items()
        if isinstance(value, (int, float)) and not isinstance(value, bool) and name[0] != "_"
    }
    return type(layer).__name__, plain


def sequential_for(layers: Sequence[Any], sample: Any) -> Any:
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


def steps_per_execution(model: Any) -> int:
    return int(model.steps_per_execution if KERAS_3 else model._steps_per_execution)


def inner_optimizer(optimizer: Any) -> Any:
    """The optimizer within a LossScaleOptimizer, or else `optimizer` itself."""
    scales_loss = isinstance(optimizer, keras.mixed_precision.LossScaleOptimizer)
    return optimizer.inner_optimizer if scales_loss else optimizer


def loss_scale_optimizer_types() -> list[type]:
    public = keras.mixed_precision.LossScaleOptimizer
    return [public] if KERAS_3 else public.__subclasses__()


def _is_legacy(optimizer: Any) -> bool:
    return not KERAS_3 and isinstance(optimizer, keras.optimizers.legacy.Optimizer)


def is_built(optimizer: Any) -> bool:
    inner = inner_optimizer(optimizer)
    if KERAS_3:
        return optimizer.built
    return inner._hypers_created if _is_legacy(inner) else getattr(inner, "_built", False)


def build_optimizer(optimizer: Any, variables: Sequence[Any]) -> None:
    """Creates the optimizer's state now, outside any graph or control flow."""
    inner = inner_optimizer(optimizer)
    with tf.init_scope():
        if _is_legacy(inner):
            inner._create_all_weights(list(variables))
        elif not is_built(optimizer):
            optimizer.build(list(variables))


def build_naming_slots(optimizer: Any, variables: dict[str, Any]) -> dict[str, Any]:
    """Builds an optimizer, and names its state by the variables that each part belongs to."""
    names = {variable_key(variable): name for name, variable in variables.items()}
    slots: dict[str, Any] = {}
    make = optimizer.add_variable_from_reference

    def make_and_note(*arguments: Any, **options: Any) -> Any:
        reference = arguments[0] if arguments else options.get("reference_variable")
        owner = names[variable_key(options.get("model_variable", reference))]
        slot = make(*arguments, **options)
        slots[f"{owner}/{sum(name.startswith(f'{owner}/') for name in slots)}"] = slot
        return slot

    if variables:
        with overriding(optimizer, "add_variable_from_reference", make_and_note):
            build_optimizer(optimizer, list(variables.values()))
    noted = set(map(id, slots.values()))
    for place, other in enumerate(x for x in optimizer_state(optimizer) if id(x) not in noted):
        # Counters are alike on all stages. Anything else can only be told by its stage.
        stage = f"{min(variables)} to {max(variables)}/" if len(other.shape) else ""
        slots[f"{stage}other/{place}"] = other
    return slots


def trained_by(optimizer: Any, candidates: Sequence[Any] = ()) -> list[Any]:
    """The variables that an optimizer is built for, in order. Keras 2 keeps only their keys."""
    inner = inner_optimizer(optimizer)
    if KERAS_3:
        return list(inner._trainable_variables)
    by_key = {variable_key(variable): variable for variable in candidates}
    keys = inner._slots if _is_legacy(inner) else getattr(inner, "_index_dict", {})
    return [by_key[key] for key in keys if key in by_key]


def optimizer_state(optimizer: Any) -> list[Any]:
    """The step count, the slots, the learning rate and the loss scale."""
    if KERAS_3:
        return list(optimizer.variables)
    inner = inner_optimizer(optimizer)
    state = [inner.iterations, rate_variable(inner), *inner.variables()]
    if inner is not optimizer and optimizer.dynamic:
        state += [optimizer._loss_scale.current_loss_scale, optimizer._loss_scale.counter]
    return list({id(v): v for v in state if v is not None}.values())


def rate_variable(optimizer: Any) -> Any:
    """The variable that holds the learning rate, or None if the rate is a schedule."""
    inner = inner_optimizer(optimizer)
    rate = inner._get_hyper("learning_rate") if _is_legacy(inner) else inner._learning_rate
    return rate if hasattr(rate, "assign") else None


def update_method(optimizer: Any) -> str:
    """The name of the method that updates one variable, given (gradient, variable, ...)."""
    if KERAS_3:
        return "update_step"
    if _is_legacy(optimizer):
        return "_resource_apply_dense"
    return "_update_step_xla" if optimizer.jit_compile else "_update_step"


def plain_apply(optimizer: Any) -> Callable[[Sequence[Any], Sequence[Any]], object]:
    """The optimizer's own way to apply (gradients, variables), whatever is attached to it."""
    kind = type(optimizer)
    if KERAS_3:
        return lambda gradients, variables: kind.apply(optimizer, list(gradients), list(variables))
    return lambda gradients, variables: kind.apply_gradients(
        optimizer, list(zip(gradients, variables))
    )


def keep_loss_scale_live(optimizer: Any) -> None:
    """Keras 3 scales by a constant until it is built, and counts on a second trace to mend that.

    We build outside the graph, so there is no second trace. The scale's variable is made early.
    """
    if not KERAS_3 or optimizer is inner_optimizer(optimizer) or optimizer.built:
        return
    with tf.init_scope():
        scale = tf.Variable(float(optimizer.initial_scale), trainable=False)
    build = optimizer.build

    def build_on_scale(variables: Sequence[Any]) -> None:
        build(variables)
        attach(optimizer.dynamic_scale, "_value", scale)

    attach(optimizer, "build", build_on_scale)
    attach(optimizer, "scale_loss", lambda loss: keras.ops.multiply(loss, scale))


def replace_moments(layer: Any, moments: Callable[[Any, Sequence[int], Any], Any]) -> None:
    """Has a batch norm layer call `moments(inputs, axes, mask)`, which keeps the reduced axes."""

    def in_keras_2(inputs: Any, axes: Sequence[int], keep_dims: bool, mask: Any = None) -> Any:
        results = moments(inputs, axes, mask)
        return results if keep_dims else [tf.squeeze(result, axes) for result in results]

    def in_keras_3(inputs: Any, mask: Any) -> Any:
        return in_keras_2(inputs, list(layer._reduction_axes), False, mask)

    attach(layer, "_moments", in_keras_3 if KERAS_3 else in_keras_2)


class PortableOptimizer(keras.optimizers.Optimizer):  # type: ignore[name-defined]
    """A base for optimizers that run on both. They define `make_slots` and `update_variable`."""

    def __init__(self, learning_rate: Any, **options: Any) -> None:
        if not callable(learning_rate):
            learning_rate = float(learning_rate)
        if KERAS_3:
            super().__init__(learning_rate=learning_rate, **options)
        else:
            super().__init__(**options)
            self._learning_rate = self._build_learning_rate(learning_rate)

    def build(self, variables: Sequence[Any]) -> None:
        if not is_built(self):
            super().build(variables)
            self.make_slots(variables)
            self._built = True

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any = None) -> None:
        variable = tf_variable(variable)
        rate = self.learning_rate if learning_rate is None else learning_rate
        self.update_variable(gradient, variable, tf.cast(rate, variable.dtype))

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        if not KERAS_3:
            config["learning_rate"] = self._serialize_hyperparameter(self._learning_rate)
        return config
