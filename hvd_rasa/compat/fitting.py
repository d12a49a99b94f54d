"""What `compile` and `fit` keep in a model: its losses, metrics, logs and position."""

from __future__ import annotations

import sys
from typing import Any, Callable, ContextManager, Dict, NamedTuple, Optional

import tensorflow as tf

from hvd_rasa.compat import KERAS_3, keras
from hvd_rasa.util.patching import Patch, attach, detach, replaced

# The method of a model that `fit` and `evaluate` call once, after their last batch, for the logs.
FINAL_LOGS = "_get_metrics_result_or_logs" if KERAS_3 else "_validate_and_get_metrics_result"
# The keyword that `fit` passes to `evaluate`.
VALIDATING = "_use_cached_eval_dataset"
# The method by which Keras 3 decides what `jit_compile="auto"` means.
AUTO_JIT = "_resolve_auto_jit_compile"
Logs = Optional[Dict[str, object]]


class Callback(keras.callbacks.Callback):
    """The base of ours."""

    def __init__(self) -> None:
        super().__init__()
        # Spares Keras 2 from converting the logs after every batch.
        self._supports_tf_logs = True


def pipeline_of(model: keras.Model) -> Any:
    """What runs the pipeline, if a callback's model is one of its stages."""
    return vars(model).get("pipeline_runner")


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


def loss_container_of(model: keras.Model) -> Any:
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


def count_step(model: keras.Model) -> None:
    """Advances the step by which Keras 2's TensorBoard files a batch's figures."""
    model._train_counter.assign_add(1)


def generator_adapter_class() -> type:
    """What makes a dataset of a generator in Keras 2's `fit`."""
    return sys.modules["keras.engine.data_adapter"].GeneratorDataAdapter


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


def without_xla(model: keras.Model) -> ContextManager[None]:
    """Unlike setting `jit_compile`, this keeps the model's functions."""
    return replaced(model, "_jit_compile", False)
