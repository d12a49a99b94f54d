"""A prediction network's LSTMs on a CPU, with the inputs of all steps multiplied at once.

Outputs beyond a clip's labels are not zeros as in stock, so this is only for the fused joint.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Callable, Iterator, Sequence

import keras
import tensorflow as tf
from tensorflow_asr.models.transducer.base_transducer import TransducerPrediction

from hvd_rasa.frameworks.asr.step.stock_parts import is_stock
from hvd_rasa.util.patching import replaced

_State = Sequence[tf.Tensor]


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
    given = tf.nn.bias_add(tf.einsum("bud,dk->ubk", inputs, kernel), bias)
    return [tf.transpose(_recur(given, recurrent), [1, 0, 2])]


def _cell(gates: tf.Tensor, memory: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    write, keep, new, read = tf.split(gates, 4, axis=1)
    memory = tf.sigmoid(keep) * memory + tf.sigmoid(write) * tf.tanh(new)
    return tf.sigmoid(read) * tf.tanh(memory), memory


@tf.custom_gradient
def _recur(given: tf.Tensor, recurrent: tf.Tensor) -> tuple[tf.Tensor, Callable[..., _State]]:
    """The kernel's gradient is one product, where autodiff would add one up at every step."""
    given, recurrent = tf.stop_gradient(given), tf.stop_gradient(recurrent)
    zeros = tf.zeros([tf.shape(given)[1], recurrent.shape[0]])
    start = zeros, zeros, tf.zeros_like(given[0])

    def forward(state: _State, addend: tf.Tensor) -> _State:
        gates = addend + tf.matmul(state[0], recurrent)
        return (*_cell(gates, state[1]), gates)

    outputs, memories, gates = tf.scan(forward, given, start)

    def backward(upstream: tf.Tensor) -> _State:
        last_outputs, last_memories = (tf.concat([[zeros], x[:-1]], 0) for x in (outputs, memories))
        transposed = tf.transpose(recurrent)

        def back(later: _State, step: _State) -> _State:
            of_output, *sources = step
            with tf.GradientTape() as tape:
                tape.watch(sources)
                results = _cell(*sources)
            of_gates, of_memory = tape.gradient(results, sources, (of_output + later[0], later[1]))
            return tf.matmul(of_gates, transposed), of_memory, of_gates

        of_gates = tf.scan(back, (upstream, gates, last_memories), start, reverse=True)[2]
        return of_gates, tf.einsum("ubh,ubk->hk", last_outputs, of_gates)

    return outputs, backward
