"""Weighs each of a model's training steps by what its loss is the mean of."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Iterator

import tensorflow as tf

from hvd_rasa.cluster.ranks import rank
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.keras_compat import attach, keras, overriding
from hvd_rasa.randomness import Draws, key_of
from hvd_rasa.replicas.batch_norm import keeping_statistics_if
from hvd_rasa.replicas.weighting import pass_weight

# Keras's other losses give one value for each position of an example.
_LOSSES_BY_EXAMPLE = ("ctc", "dice", "tversky", "circle")


class WeighedStep:
    """Stands in for one model's `train_step`."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._train_step = model.train_step
        self.examples = tf.Variable(0, dtype=tf.int64, trainable=False)
        # For a model that only makes its weights when it first sees data.
        self.once_built: Callable[[], None] | None = None
        self._draws: Draws | None = None
        self._position = tf.Variable([0, 0], dtype=tf.int64, trainable=False)

    @contextlib.contextmanager
    def keyed(self, seed: int) -> Iterator[None]:
        """Meanwhile, randomness is a function of `seed`, the rank, the epoch and the batch."""
        self._draws, self._seed, self._model.train_function = Draws(), seed, None
        try:
            yield
        finally:
            self._draws = self._model.train_function = None

    def start_epoch(self, epoch: int, batch: int) -> None:
        self._position.assign([key_of(self._seed, rank(), epoch)[0], batch])

    def train_step(self, data: Any) -> Any:
        if not self._draws:
            return self._weighed_step(data)
        position = self._position.assign_add([0, 1])
        with self._draws.keyed(tf.random.stateless_uniform([2], position, 0, 1 << 30, tf.int64)):
            return self._weighed_step(data)

    def _weighed_step(self, data: Any) -> Any:
        if self.once_built:
            once_built, self.once_built = self.once_built, None
            self._build(data)
            with tf.init_scope():
                once_built()
        examples = _count_examples(data)
        self.examples.assign_add(examples)
        model = self._model
        with pass_weight().of(examples), keeping_statistics_if(tf.equal(examples, 0), model):
            if not _averages_over_positions(getattr(model, "loss", None)):
                return self._train_step(data)
            with overriding(model, "compute_loss", _counting_positions(model.compute_loss)):
                return self._train_step(data)

    def _build(self, data: Any) -> None:
        if tf.executing_eagerly():
            if type(self._model).call is not keras.Model.call:
                self._model(data[0] if isinstance(data, tuple) else data, training=False)
            return
        spec = tf.nest.map_structure(lambda x: x if x is None else tf.type_spec_from_value(x), data)
        with tf.init_scope():  # Tracing makes the weights, and runs nothing.
            tf.function(self._train_step).get_concrete_function(spec)


def weigh_steps(model: Any) -> WeighedStep:
    step = getattr(model.train_step, "__self__", None)
    if not isinstance(step, WeighedStep):
        step = WeighedStep(model)
        attach(model, "train_step", step.train_step)
        model.train_function = None
    return step


def refuse_summed_loss(model: Any) -> None:
    for loss in tf.nest.flatten(getattr(model, "loss", None)):
        reduction = getattr(loss, "reduction", "auto")
        if reduction not in ("auto", "mean", "sum_over_batch_size"):
            raise HvdRasaError(
                f"The loss has reduction={reduction!r}, but parts of a batch are combined as means "
                "over their examples. Use the default reduction."
            )


def _count_examples(data: Any) -> tf.Tensor:
    for tensor in tf.nest.flatten(data):
        if isinstance(tensor, tf.RaggedTensor):
            return tensor.nrows(tf.int64)
        if tf.is_tensor(tensor) and tensor.shape.rank != 0:
            return tf.shape(tensor, out_type=tf.int64)[0]
    return tf.constant(1, tf.int64)


def _averages_over_positions(loss: Any) -> bool:
    """Only Keras's own losses are known to: a user's may reduce each example in any way."""
    losses = tf.nest.flatten(loss)
    if len(losses) != 1 or losses[0] is None:
        return False
    function = keras.losses.get(losses[0]) if isinstance(losses[0], str) else losses[0]
    function = getattr(function, "fn", function)
    is_stock = getattr(function, "__module__", "").startswith("keras.")
    return is_stock and getattr(function, "__name__", "ctc") not in _LOSSES_BY_EXAMPLE


def _counting_positions(compute_loss: Callable[..., Any]) -> Callable[..., Any]:
    """Keras averages a sequence's loss over all positions in the batch, less the masked ones."""
    depth = pass_weight().depth

    def counting(x: Any = None, y: Any = None, y_pred: Any = None, *rest: Any, **more: Any) -> Any:
        outputs = tf.nest.flatten(y_pred)
        chosen_by_user = pass_weight().depth > depth
        if not chosen_by_user and len(outputs) == 1 and tf.is_tensor(outputs[0]):
            output = outputs[0]
            mask = getattr(output, "_keras_mask", None)
            if mask is not None:
                pass_weight().variable.assign(tf.reduce_sum(tf.cast(mask, tf.float32)))
            elif isinstance(output, tf.Tensor) and (output.shape.rank or 0) > 2:
                positions = tf.reduce_prod(tf.cast(tf.shape(output)[:-1], tf.float32))
                pass_weight().variable.assign(positions)
        return compute_loss(x, y, y_pred, *rest, **more)

    return counting
