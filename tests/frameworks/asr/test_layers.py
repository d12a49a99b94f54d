"""The stand-ins for single layers against Keras's own, with sizes that tiny models lack."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow_asr.models.encoders.contextnet import ConvModule
from tensorflow_asr.models.encoders.transformer import TransformerBlock
from tensorflow_asr.models.layers.convolution import Conv1D, SeparableConv1D

from hvd_rasa.data_parallel.randomness import Draws, key_of
from hvd_rasa.frameworks.asr.step.convolutions import stand_in_for
from hvd_rasa.frameworks.asr.step.recurrent import recurring
from hvd_rasa.frameworks.asr.step.stock_layers import likeness, tracing_once
from hvd_rasa.util.patching import installed
from tests.frameworks.asr.updates import assert_close, scramble

pytestmark = pytest.mark.slow


def assert_stands_in(patch, layer, shape, **options):
    inputs = tf.constant(np.random.default_rng(0).normal(size=shape), tf.float32)
    layer.build(shape)
    scramble(layer)

    def results(inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            outputs = tf.nest.flatten(layer(inputs, **options))[0]
            loss = tf.reduce_sum(tf.sin(outputs) * inputs[:, : tf.shape(outputs)[1], :1])
        return [outputs, *tape.gradient(loss, [inputs, *layer.trainable_weights])]

    stocks = results(inputs)
    with installed([patch(layer)]):
        spec = tf.TensorSpec([None, None, shape[-1]])
        assert_close(tf.function(results, [spec], autograph=False)(inputs), stocks)


@pytest.mark.parametrize("kind", [keras.layers.LSTM, keras.layers.GRU])
@pytest.mark.parametrize("go_backwards", [False, True])
def test_a_recurrent_layer_with_any_mask(kind, go_backwards):
    options = {"return_sequences": True, "return_state": True, "zero_output_for_mask": True}
    mask = tf.constant([[1, 1, 0, 0, 0], [0, 0, 0, 0, 0], [1, 0, 1, 1, 0], [1, 1, 1, 1, 0]]) > 0
    assert_stands_in(recurring, kind(6, go_backwards=go_backwards, **options), (4, 5, 3), mask=mask)


@pytest.mark.parametrize(
    ("taps", "padding", "frames"), [(25, "causal", 57), (10, "same", 26), (11, "causal", 1)]
)
def test_a_long_convolution(taps, padding, frames):
    assert_stands_in(stand_in_for, Conv1D(130, taps, padding=padding), (2, frames, 128))


@pytest.mark.parametrize(
    ("taps", "stride", "padding", "frames"),
    [(5, 2, "causal", 9), (4, 3, "causal", 6), (4, 1, "same", 3)],
)
def test_a_separable_convolution(taps, stride, padding, frames):
    assert_stands_in(stand_in_for, SeparableConv1D(7, taps, stride, padding), (2, frames, 3))


def test_other_convolutions_stay_stocks():
    options = [{"strides": 2}, {"dilation_rate": 2}, {"use_bias": False}, {"padding": "valid"}]
    for kind, changes in itertools.product([Conv1D, SeparableConv1D], options):
        layer = kind(128, 9, **{"padding": "same", **changes})
        layer.build((1, 20, 128))
        assert stand_in_for(layer) is None


def test_layers_share_a_trace_only_if_all_but_their_weights_is_equal():
    def made(frozen=False, **options):
        layer = ConvModule(filters=4, **options)
        layer((tf.zeros([1, 5, 3]), tf.constant([5])))
        layer.bn.trainable = not frozen
        return likeness(layer)

    changes = [{"strides": 2}, {"activation": "relu"}, {"padding": "same"}, {"frozen": True}]
    assert made() == made(name="other") not in [made(**change) for change in changes]


def test_layers_that_share_a_trace_draw_what_they_would_by_themselves():
    blocks = [TransformerBlock(8, 8, 2, 4, dropout=0.5) for _ in range(2)]
    inputs, draws = [tf.random.stateless_normal([2, 5, 8], [1, 2]), None], Draws()

    def outputs(key):
        with draws.keyed(key):
            return [block(inputs, training=True)[0] for block in blocks]

    outputs(key_of(0))  # Builds them.
    alone = [outputs(key_of(number)) for number in (0, 1)]
    with installed(tracing_once(blocks)):
        shared = tf.function(outputs, autograph=False)
        for number in (0, 1):
            assert_close(shared(key_of(number)), alone[number])
    assert not np.allclose(*alone, atol=0.1)
