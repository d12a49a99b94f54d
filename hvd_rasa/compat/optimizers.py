"""Keras's optimizers: those of version 3, and the two kinds of version 2."""

from __future__ import annotations

import functools
from typing import Callable, Sequence

import tensorflow as tf

from hvd_rasa.compat import KERAS_3, keras
from hvd_rasa.compat.layers import tf_variable, variable_key
from hvd_rasa.util.patching import attach, replaced

OPTIMIZER_TYPES = (
    (keras.optimizers.Optimizer,)
    if KERAS_3
    else (keras.optimizers.Optimizer, keras.optimizers.legacy.Optimizer)
)
ADAMS = (keras.optimizers.Adam, keras.optimizers.AdamW)
# Whether an update that loss scaling skips advances the optimizer's `iterations`.
OVERFLOW_IS_A_STEP = not KERAS_3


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
    if KERAS_3 and (scales_loss(optimizer) or optimizer.loss_scale_factor):
        return optimizer.scale_loss(tf.ones([]))
    return None


def adam_moments(
    optimizer: keras.optimizers.Adam, variable: tf.Variable
) -> tuple[tf.Variable, tf.Variable]:
    """The first and the second moment."""
    places = optimizer._trainable_variables_indices if KERAS_3 else optimizer._index_dict
    place = places[optimizer._var_key(variable)]
    return optimizer._momentums[place], optimizer._velocities[place]


def is_stock_adam(optimizer: keras.optimizers.Optimizer) -> bool:
    """Whether its `update_step` is Adam's formula, and nothing else."""
    return type(optimizer) in ADAMS and not (optimizer.amsgrad or "update_step" in vars(optimizer))


def is_plain_sgd(optimizer: keras.optimizers.Optimizer) -> bool:
    """Whether its `update_step` is linear in the gradient, and so leaves unused rows alone."""
    settings = ("momentum", "clipnorm", "global_clipnorm", "clipvalue")
    is_stock = type(optimizer) is keras.optimizers.SGD and "update_step" not in vars(optimizer)
    return is_stock and not any(getattr(optimizer, name) for name in settings)


def scales_loss(optimizer: keras.optimizers.Optimizer) -> bool:
    return isinstance(optimizer, keras.mixed_precision.LossScaleOptimizer)


def inner_optimizer(optimizer: keras.optimizers.Optimizer) -> keras.optimizers.Optimizer:
    """The optimizer within a LossScaleOptimizer, or else `optimizer` itself."""
    return optimizer.inner_optimizer if scales_loss(optimizer) else optimizer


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


def clipped(optimizer: keras.optimizers.Optimizer, values: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    return optimizer._clip_gradients(list(values))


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
    if not (KERAS_3 and scales_loss(optimizer)) or optimizer.built:
        return
    with tf.init_scope():
        scale = tf.Variable(float(optimizer.initial_scale), trainable=False)
    build = optimizer.build

    def build_on_scale(variables: Sequence[tf.Variable]) -> None:
        build(variables)
        attach(optimizer.dynamic_scale, "_value", scale)

    attach(optimizer, "build", build_on_scale)
    attach(optimizer, "scale_loss", lambda loss: keras.ops.multiply(loss, scale))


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
