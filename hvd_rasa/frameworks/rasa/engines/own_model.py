"""Runs a subclass's own Keras model: its `batch_loss` is traced, with some whole layers swapped.

Some are swapped for speed. The losses are swapped so that they see the whole batch, and the random
layers so that their draws depend only on the step and on each example's place in the batch.
`fit/probe.py` checks that the result is stock's gradient.
"""

from __future__ import annotations

import functools
import inspect
import itertools
from typing import Any, NamedTuple, Sequence, Tuple

import numpy as np
import tensorflow as tf
from keras.layers import Layer
from rasa.core.policies.ted_policy import TED
from rasa.nlu.classifiers.diet_classifier import DIET
from rasa.utils.tensorflow import layers, layers_utils
from rasa.utils.tensorflow.models import RasaModel
from rasa.utils.tensorflow.transformer import MultiHeadAttention, TransformerEncoder

from hvd_rasa.compat import keras
from hvd_rasa.data_parallel.update.layout import Layout
from hvd_rasa.frameworks.rasa import Stock
from hvd_rasa.frameworks.rasa.data.dataset import Dataset
from hvd_rasa.frameworks.rasa.engines.device_crf import best_tags
from hvd_rasa.frameworks.rasa.engines.device_ops import (
    DeviceOps,
    TraceSettings,
    count_to,
    size_of,
    take,
)
from hvd_rasa.frameworks.rasa.engines.program import Call, Exchange, Program, Traced
from hvd_rasa.frameworks.rasa.engines.weights import Unfamiliar, Weights
from hvd_rasa.frameworks.rasa.fit.task import Task
from hvd_rasa.frameworks.rasa.models.inputs import Sequences, Step
from hvd_rasa.frameworks.rasa.models.ops import Dropout
from hvd_rasa.util.patching import Patch, installed, replaced

Pair = Tuple[tf.Tensor, tf.Tensor]
_STRIDE = 4099  # Between the slots of two examples' tokens.


class Placing(NamedTuple):
    """Where a micro-batch lies in the whole batch."""

    sizes: Any  # The whole batch's examples and tokens.
    header: Any  # The step's key, and the fraction of the examples that this micro-batch has.
    places: Any
    offsets: Any  # Of each example's tokens.


class OwnModel:
    def __init__(
        self, task: Task, model: RasaModel, ranks: int, speaks: bool, is_noisy: bool = True
    ) -> None:
        """Makes the variables that the model lacks. Even a new one may have some of them."""
        self._task, self._model, self._ranks, self._is_noisy = task, model, ranks, is_noisy
        self.programs: dict[object, Program] = {}
        model._set_random_seed()
        self.calls(task.training, Step(np.arange(1), 0, True), [np.arange(1)])

    def calls(self, data: Dataset, step: Step, plan: Sequence[np.ndarray]) -> list[Call]:
        arguments = [self.arguments(data, step, own) for own in plan]
        if (key := (step.training, len(plan) == self._ranks == 1)) not in self.programs:
            trace = functools.partial(self._trace, step.training)
            self.programs[key] = Program(trace, signature_of(arguments[0]), None, key[1], False)
        return [Call(self.programs[key], each) for each in arguments]

    def packed(self, traced: Traced) -> tf.Tensor:
        return traced.gradient

    @staticmethod
    def arguments(data: Dataset, step: Step, own: np.ndarray) -> list[np.ndarray]:
        """A rank with no examples runs on the first, which has no place and no weight."""
        lengths, chosen = data.lengths[step.examples], own if len(own) else np.arange(1)
        share = Placing(
            np.array([len(lengths), lengths.sum()], np.int32),
            np.array([step.key, len(own) / len(lengths)], np.float32),
            own if len(own) else np.array([-1]),
            (lengths.cumsum() - lengths)[chosen],
        )
        return [*share, *data.examples.collate(step.examples[chosen], step.examples)]

    def _trace(self, training: bool, exchange: Exchange, arguments: Sequence[tf.Tensor]) -> Traced:
        model, options, share = self._model, self._task.options, Placing(*arguments[:4])
        settings, weight = (
            TraceSettings(training, False, options.on_gpu, options.bfloat16),
            share.header[1],
        )
        swaps = Swaps(model, share, settings, self._is_noisy)

        def weighed(
            stock: Stock, values: tf.Tensor, sample_weight: tf.Tensor | None = None
        ) -> object:
            return stock(values, weight if sample_weight is None else weight * sample_weight)

        means = [
            Patch(x, "update_state", weighed)
            for x in model.metrics
            if type(x) is keras.metrics.Mean
        ]
        patches = [*swaps.of_draws(), *swaps.for_speed(), *swaps.of_losses(exchange), *means]
        loss = loss_with(patches, model, arguments[4:], training) * weight

        figures, decoded = {}, [f"{name[0]}_f1" for name in swaps.ops.taggings]
        for metric in (x for x in model.metrics if x.name in model.metrics_to_log):
            state = [tf.reshape(tf.cast(x, tf.float32), [-1]) for x in metric.variables]
            if metric.name not in decoded:
                figures[metric.name] = tf.concat(state, 0) * tf.sign(weight)
            for variable in metric.variables:
                variable.assign(tf.zeros(variable.shape, variable.dtype), read_value=False)
        figures["t_loss"], gradient = tf.stack([loss, weight]), tf.zeros([0])
        if training:
            layout = Layout(model.trainable_variables)
            gradient = layout.join(
                layout.arrange(tf.gradients(loss, layout.variables), layout.variables)
            )
        return Traced(gradient, figures, swaps.ops.taggings)


def signature_of(arrays: Sequence[np.ndarray]) -> list[tf.TensorSpec]:
    """Only the features' widths are fixed."""
    shapes = [(*[None] * (x.ndim - 1), x.shape[-1] if x.ndim > 1 else None) for x in arrays]
    return [tf.TensorSpec(shape, x.dtype) for shape, x in zip(shapes, arrays)]


def loss_with(
    patches: Sequence[Patch], model: RasaModel, batch: Sequence[tf.Tensor], training: bool
) -> tf.Tensor:
    """Only the user's code needs AutoGraph, which is slow."""

    def unconverted(patch: Patch) -> Patch:
        wrapper = tf.autograph.experimental.do_not_convert(lambda *a, **k: patch.wrapper(*a, **k))
        return Patch(patch.owner, patch.name, wrapper)

    with installed(map(unconverted, patches)), replaced(model, "_training", training):
        return tf.autograph.to_graph(_batch_loss)(model, tuple(batch))


def _batch_loss(model: RasaModel, batch: tuple[tf.Tensor, ...]) -> tf.Tensor:
    return model.batch_loss(batch)


class Swaps:
    def __init__(
        self, model: RasaModel, share: Placing, settings: TraceSettings, is_noisy: bool
    ) -> None:
        """Unless it `is_noisy`, there is no dropout, and no masked token becomes another."""
        self._model, self._share, self._is_noisy = model, share, is_noisy
        self._weights, self._uses = Weights(model), itertools.count(1 << 16)
        self.ops = DeviceOps(
            self._weights,
            share.header[0],
            settings._replace(training=settings.training and is_noisy),
        )
        # True while tracing what is the same in every micro-batch: all labels, and the losses.
        self._is_common = False

    def of_draws(self) -> list[Patch]:
        all_labels = (
            "_create_all_labels" if isinstance(self._model, DIET) else "_create_all_labels_embed"
        )
        return [
            Patch(keras.layers.Dropout, "call", self._dropout),
            Patch(layers.SparseDropout, "call", self._sparse_dropout),
            Patch(layers.InputMask, "call", self._input_mask),
            Patch(MultiHeadAttention, "_drop_attention_logits", self._attention_dropout),
            Patch(layers_utils, "random_indices", self._negatives),
            Patch(type(self._model), all_labels, self._in_common),
        ]

    def for_speed(self) -> list[Patch]:
        return [
            Patch(layers.RandomlyConnectedDense, "call", self._dense),
            Patch(TransformerEncoder, "call", self._transformer),
            Patch(layers.CRF, "call", _decode),
            Patch(layers.CRF, "f1_score", lambda *_: 0.0),  # The engine counts the tags instead.
            # Stock first copies all the candidates for each example.
            Patch(
                layers_utils,
                "get_candidate_values",
                lambda _, x, ids: take(layers_utils.batch_flatten(x), tf.cast(ids, tf.int64)),
            ),
        ]

    def of_losses(self, exchange: Exchange) -> list[Patch]:
        self._exchange = exchange
        return [
            Patch(layers.DotProductLoss, "__call__", self._similarity_loss),
            Patch(layers.CRF, "loss", self._crf_loss),
            Patch(layers, "_scale_loss", self._scale_loss),
            Patch(DIET, "_mask_loss", self._mask_loss),
            # Nothing can be exchanged within a branch, so this runs even where there is no text.
            Patch(
                TED,
                "_batch_loss_entities",
                lambda _, model, *given: model._real_batch_loss_entities(*given),
            ),
        ]

    # Draws.

    def _in_common(self, stock: Stock, *args: object, **kwargs: object) -> Any:
        with replaced(self, "_is_common", True):
            return stock(*args, **kwargs)

    def _places(self, count: tf.Tensor) -> tf.Tensor:
        """For the first axis of a tensor. If that is not the examples, draws depend on the
        ranks."""
        numbers, places = count_to(count), self._share.places
        if self._is_common:
            return numbers
        own = tf.gather(places, tf.minimum(numbers, tf.size(places, tf.int64) - 1))
        return tf.where(tf.equal(count, tf.size(places)), own, numbers + (places[0] + 1) * _STRIDE)

    def _slots(self, x: tf.Tensor) -> tf.Tensor:
        """For all but the last axis."""
        slots = self._places(tf.shape(x)[0])
        for axis in range(1, len(x.shape) - 1):
            slots = slots[..., None] * _STRIDE + count_to(tf.shape(x)[axis])
        return slots

    def _uniform(self, slots: tf.Tensor, width: tf.Tensor | int) -> tf.Tensor:
        bits = self.ops.bits(next(self._uses), slots[..., None], count_to(width))
        return tf.cast(tf.bitwise.right_shift(bits, 8), tf.float32) * 2.0**-24

    def _dropout(
        self,
        stock: Stock,
        layer: Layer,
        inputs: tf.Tensor,
        training: bool | None = None,
    ) -> tf.Tensor:
        if not (training and self._is_noisy and layer.rate):
            return tf.identity(inputs)
        if layer.noise_shape or type(layer) is not keras.layers.Dropout or len(inputs.shape) < 2:
            return stock(layer, inputs, training)
        is_kept = (
            self._uniform(self._slots(inputs), inputs.shape[-1] or tf.shape(inputs)[-1])
            >= layer.rate
        )
        return inputs * (tf.cast(is_kept, inputs.dtype) / (1 - layer.rate))

    def _sparse_dropout(
        self,
        stock: Stock,
        layer: Layer,
        inputs: tf.SparseTensor,
        training: bool | None = None,
    ) -> tf.SparseTensor:
        if not (training and self._is_noisy and layer.rate):
            return inputs
        places = tf.gather(self._places(tf.shape(inputs)[0]), inputs.indices[:, 0])
        slots, dropout = (
            places * _STRIDE + inputs.indices[:, -2],
            Dropout(layer.rate, next(self._uses)),
        )
        return inputs.with_values(
            tf.where(self.ops.is_kept(dropout, slots, inputs.indices[:, -1]), inputs.values, 0.0)
        )

    def _attention_dropout(
        self,
        stock: Stock,
        layer: Layer,
        logits: tf.Tensor,
        padding: tf.Tensor,
        training: bool,
    ) -> tf.Tensor:
        if not (training and self._is_noisy):
            return logits
        draws = self._uniform(self._slots(logits), tf.shape(logits)[-1]) + padding
        return logits - 1e9 * tf.cast(draws < layer.attention_dropout_rate, logits.dtype)

    def _input_mask(
        self,
        stock: Stock,
        layer: Layer,
        x: tf.Tensor,
        mask: tf.Tensor,
        training: bool | None = None,
    ) -> Pair:
        """A token that is swapped takes the place of another of its own text."""
        chance, kind, where = tf.split(self._uniform(self._slots(x), 3), 3, axis=-1)
        is_masked = chance * mask >= 0.85
        if not training:
            return x, is_masked
        positions = tf.cast(where * tf.reduce_sum(mask, axis=1, keepdims=True), tf.int64)[..., 0]
        others = tf.stop_gradient(tf.gather(x, positions, batch_dims=1))
        hidden = tf.where(kind < 0.7, layer.mask_vector, tf.where(kind < 0.8, others, x))
        return tf.where(is_masked, hidden, x), is_masked

    def _negatives(
        self, stock: Stock, batch_size: tf.Tensor, n: int, n_max: tf.Tensor
    ) -> tf.Tensor:
        return tf.cast(
            self._uniform(self._places(batch_size), n) * tf.cast(n_max, tf.float32), tf.int32
        )

    # Speed.

    def _dense(self, stock: Stock, layer: Layer, inputs: tf.Tensor) -> tf.Tensor:
        """Stock overwrites the kernel with its masked self. Masking a copy masks the gradient
        too."""
        with replaced(
            layer, "kernel", layer.kernel * (1 if layer.kernel_mask is None else layer.kernel_mask)
        ):
            return keras.layers.Dense.call(layer, inputs)

    def _transformer(
        self,
        stock: Stock,
        layer: Layer,
        x: tf.Tensor,
        pad_mask: tf.Tensor | None = None,
        training: bool | None = None,
    ) -> Pair:
        """It leaves the padding out, and gives zeros for that. It gives no attention weights."""
        try:
            encoder = self._weights.transformer(layer, x.shape[-1])
        except Unfamiliar:
            encoder = None
        if not encoder or pad_mask is None or bool(training) != bool(self._model._training):
            return stock(layer, x, pad_mask, training)
        where = tf.where(pad_mask[:, :, 0] == 0)
        lengths, (owners, positions) = (
            tf.math.count_nonzero(1 - pad_mask, [1, 2]),
            tf.unstack(where, 2, axis=1),
        )
        slots = tf.gather_nd(self._slots(x), where)
        within = Sequences(
            tf.cumsum(lengths, exclusive=True),
            lengths,
            lengths,
            tf.shape(x)[1],
            owners,
            positions,
            slots,
        )
        rows = encoder(self.ops, tf.gather_nd(x, where), within, None)
        padded = tf.scatter_nd(
            where, rows, tf.concat([tf.shape(x, tf.int64)[:2], [layer.units]], 0)
        )
        return tf.ensure_shape(padded, [None, None, layer.units]), tf.zeros([0])

    # Losses. Each micro-batch computes the whole batch's, times its own weight, so that what they
    # all share counts once. Only one of them differentiates a given row, which undoes that weight.

    def _whole(self, rows: tf.Tensor, slots: tf.Tensor, height: tf.Tensor | int) -> tf.Tensor:
        slope = tf.math.divide_no_nan(1.0, self._share.header[1])
        return tf.cast(
            self._exchange.whole(tf.cast(rows, tf.float32), slots, height, slope), rows.dtype
        )

    def _total(self, number: tf.Tensor) -> tf.Tensor:
        """Over all micro-batches."""
        rows = tf.stop_gradient(tf.cast(number, tf.float32))[None]
        return self._whole(rows, tf.minimum(self._share.places[:1], 0), 1)[0]

    def _similarity_loss(
        self, stock: Stock, layer: Layer, *args: tf.Tensor, **kwargs: tf.Tensor
    ) -> Pair:
        given = inspect.signature(layer.call).bind(*args, **kwargs).arguments
        # The inputs' embeddings, their labels' embeddings and the labels come first.
        for name in () if self._is_common else [*list(given)[:3], "mask"]:
            if given.get(name) is not None:
                given[name] = self._whole(given[name], self._share.places, self._share.sizes[0])
        return self._in_common(stock, layer, **given)

    def _scale_loss(self, stock: Stock, likelihoods: tf.Tensor) -> tf.Tensor:
        """The best example of the whole batch turns scaling on."""
        is_on = tf.reduce_any(tf.exp(likelihoods) > 0.5)
        is_on = is_on if self._is_common else self._total(is_on) > 0
        return tf.stop_gradient(tf.where(is_on, (2 - 2 * tf.exp(likelihoods)) ** 4, 1.0))

    def _crf_loss(
        self,
        stock: Stock,
        layer: Layer,
        logits: tf.Tensor,
        tags: tf.Tensor,
        lengths: tf.Tensor,
    ) -> tf.Tensor:
        name = next((key for key, x in self._model._tf_layers.items() if x is layer), layer.name)
        crf, weight = self._weights.crf(layer, name.rpartition(".")[2]), self._share.header[1]
        logits, mask = _never_empty(
            logits, tf.cast(lengths, tf.int64) * tf.cast(weight > 0, tf.int64)
        )
        tags = tf.pad(tf.cast(tags, tf.int64), [[0, 0], [0, 1]])[:, : tf.shape(mask)[1]] * tf.cast(
            mask, tf.int64
        )
        likelihoods = self.ops.padded_likelihood(crf, logits, tags, mask)
        losses = -likelihoods * (layers._scale_loss(likelihoods) if layer.scale_loss else 1)
        return tf.math.divide_no_nan(
            tf.reduce_sum(losses), self._total(size_of(likelihoods)) * weight
        )

    def _mask_loss(
        self,
        stock: Stock,
        model: DIET,
        outputs: tf.Tensor,
        inputs: tf.Tensor,
        seq_ids: tf.Tensor,
        mlm_mask_boolean: tf.Tensor,
        name: str,
    ) -> Pair:
        # Stock takes the batch's first token if none is masked, so first tokens are gathered too.
        share, masked, named = self._share, mlm_mask_boolean[:, :, 0], model._tf_layers
        where = tf.where(
            (masked | (count_to(tf.shape(masked)[1]) == 0)) & (share.places >= 0)[:, None]
        )
        outputs, inputs, ids, masked = (
            tf.gather_nd(x, where) for x in (outputs, inputs, seq_ids, masked)
        )
        own = (
            named[f"embed.{name}_lm_mask"](outputs),
            named[f"embed.{name}_golden_token"](inputs),
            ids,
            masked,
        )
        slots = tf.gather(share.offsets, where[:, 0]) + where[:, 1]
        *whole, masked = (self._whole(x, slots, share.sizes[1]) for x in own)
        chosen = masked | (~tf.reduce_any(masked) & (count_to(share.sizes[1]) == 0))
        guess, truth, ids = (tf.boolean_mask(x, chosen) for x in whole)
        return self._in_common(named[f"loss.{name}_mask"], guess, truth, ids, truth, ids)


def _never_empty(logits: tf.Tensor, lengths: tf.Tensor) -> Pair:
    """The logits with one more position, and which positions have tokens."""
    logits = tf.pad(logits, [[0, 0], [0, 1], [0, 0]])
    return logits, count_to(tf.shape(logits)[1]) < lengths[:, None]


def _decode(stock: Stock, layer: Layer, logits: tf.Tensor, sequence_lengths: tf.Tensor) -> Pair:
    """It runs only if the loss reads the tags. It gives no confidences."""
    padded = _never_empty(logits, tf.cast(sequence_lengths, tf.int64))
    tags = tf.cast(
        best_tags(*padded, tf.convert_to_tensor(layer.transition_params))[:, :-1], tf.int32
    )
    return tags, tf.zeros_like(tags, tf.float32)
