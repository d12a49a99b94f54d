"""A prediction network's LSTMs on a CPU, with the inputs of all steps multiplied at once.

Outputs beyond a clip's labels are not zeros as in stock, so this is only for the fused joint.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Iterator, Sequence

import keras
import tensorflow as tf
from tensorflow_asr.models.transducer.base_transducer import TransducerPrediction

from hvd_rasa.frameworks.asr.step.stock_parts import is_stock
from hvd_rasa.util.patching import replaced


def plain_lstms(network: keras.Layer) -> list[keras.layers.LSTM]:
    if type(network) is not TransducerPrediction or not is_stock(network):
        return []
    return [rnn for rnn in network.rnns if type(rnn) is keras.layers.LSTM]


@contextlib.contextmanager
def with_inputs_at_once(lstms: Sequence[keras.layers.LSTM]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for lstm in lstms:
            undo.enter_context(replaced(lstm, "call", functools.partial(_run, lstm.cell)))
        yield


def _run(cell: keras.layers.LSTMCell, inputs: tf.Tensor, **_: object) -> list[tf.Tensor]:
    kernel, recurrent, bias = (tf.convert_to_tensor(weight.value) for weight in cell.weights)

    def step(state: Sequence[tf.Tensor], given: tf.Tensor) -> Sequence[tf.Tensor]:
        output, memory = state
        write, keep, new, read = tf.split(given + tf.matmul(output, recurrent), 4, axis=1)
        memory = tf.sigmoid(keep) * memory + tf.sigmoid(write) * tf.tanh(new)
        return tf.sigmoid(read) * tf.tanh(memory), memory

    given = tf.nn.bias_add(tf.einsum("bud,dk->ubk", inputs, kernel), bias)
    zeros = tf.zeros([tf.shape(inputs)[0], cell.units])
    outputs, memories = tf.scan(step, given, (zeros, zeros))
    return [tf.transpose(outputs, [1, 0, 2]), outputs[-1], memories[-1]]
