"""Keras's LSTM and GRU on a CPU, with only the product of the state left in the loop.

Keras multiplies each step's input by itself, and autodiff adds up a gradient of both kernels at
every step. Here each of those is one product. Sequences are packed: a matrix has a row for each
step that the mask keeps, step after step, and within a step the longest sequences come first.
"""

from __future__ import annotations

import math
from typing import Callable, Sequence

import keras
import tensorflow as tf

from hvd_rasa.util.patching import Patch

RECURRENT = (keras.layers.LSTM, keras.layers.GRU)
_PANEL = 64  # Columns.
State = Sequence[tf.Tensor]  # The output comes first.
# Takes the products of the input and of the last output, with their biases, and the last state.
Cell = Callable[[tf.Tensor, tf.Tensor, State], State]


def recurring(layer: keras.layers.LSTM | keras.layers.GRU) -> Patch:
    """For a layer with the options that TensorFlowASR gives it, whose last state is not used."""

    def call(
        stock: Callable[..., State],
        sequences: tf.Tensor,
        initial_state: State | None = None,
        mask: tf.Tensor | None = None,
        training: bool = False,
    ) -> State:
        if initial_state is not None:
            return stock(sequences, initial_state=initial_state, mask=mask, training=training)
        shape, units = tf.shape(sequences), layer.units
        # Stock's RNN-T hands on masks that are longer than the sequences.
        mask = tf.ones(shape[:2], tf.bool) if mask is None else mask[:, : shape[1]]
        places, sizes = _packing(mask, layer.go_backwards)
        kernel, recurrent, bias = (tf.convert_to_tensor(x.value) for x in layer.cell.weights)
        cell, biases = (_lstm, [bias]) if bias.shape.rank == 1 else (_gru, tf.unstack(bias))
        given = tf.nn.bias_add(tf.matmul(tf.gather_nd(sequences, places), kernel), biases[0])
        outputs = _recur(cell, sizes, given, recurrent, *biases[1:])
        if layer.go_backwards:  # Keras leaves the outputs in the order in which it made them.
            places = places * [1, -1] + [0, shape[1] - 1]
        whole = tf.scatter_nd(places, outputs, [shape[0], shape[1], units])
        return [tf.ensure_shape(whole, [None, None, units])]

    return Patch(layer, "call", call)


def _packing(mask: tf.Tensor, go_backwards: bool) -> tuple[tf.Tensor, tf.Tensor]:
    """Each packed row's sequence and time, and the number of rows in each step."""
    ones, places = tf.cast(mask, tf.int32), tf.cast(tf.where(mask), tf.int32)
    steps = tf.gather_nd(tf.cumsum(ones, 1, exclusive=True, reverse=go_backwards), places)
    by_length = tf.math.invert_permutation(tf.argsort(-tf.reduce_sum(ones, 1)))
    order = tf.argsort(steps * tf.size(by_length) + tf.gather(by_length, places[:, 0]))
    return tf.gather(places, order), tf.math.bincount(steps)


def _recur(cell: Cell, sizes: tf.Tensor, *inputs: tf.Tensor) -> tf.Tensor:
    """`inputs` are the packed products of the input, the recurrent kernel, and any bias for it."""
    count, starts = tf.size(sizes), tf.cumsum(sizes, exclusive=True)
    units, width = inputs[1].shape
    parts = 2 if cell is _lstm else 1  # Of the state.

    def rows_of(packed: tf.Tensor, step: tf.Tensor) -> tf.Tensor:
        return tf.slice(packed, [starts[step], 0], [sizes[step], -1])

    @tf.custom_gradient
    def forward(*tensors: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], State]]:
        given, recurrent, *bias = map(tf.stop_gradient, tensors)
        times_kernel = _multiplier(recurrent)

        def advance(step: tf.Tensor, state: State) -> tuple[State, State]:
            state = [part[: sizes[step]] for part in state]
            product = sum(bias, times_kernel(state[0]))
            new = cell(rows_of(given, step), product, state)
            return new, [new[0], product, *state]

        zeros = [tf.zeros([tf.reduce_max(sizes), units])] * parts
        outputs, *kept = _scan(advance, tf.range(count), zeros, [units, width, *[units] * parts])

        def backward(upstream: tf.Tensor) -> State:
            with tf.control_dependencies([upstream]):  # So that only one layer's is held.
                times_transpose = _multiplier(tf.transpose(recurrent))

            def retreat(step: tf.Tensor, later: State) -> tuple[State, State]:
                sources = [rows_of(given, step), *(each.read(step) for each in kept)]
                with tf.GradientTape() as tape:
                    tape.watch(sources)
                    new = cell(sources[0], sources[1], sources[2:])
                seeds = [tf.pad(x, [[0, sizes[step] - tf.shape(x)[0]], [0, 0]]) for x in later]
                seeds[0] += rows_of(upstream, step)
                of_given, of_product, *of_state = tape.gradient(new, sources, seeds)
                of_output = times_transpose(of_product)
                of_state[0] = of_output if of_state[0] is None else of_output + of_state[0]
                return of_state, [of_given, of_product][: 1 + len(bias)]

            none = [x[:0] for x in zeros]
            widths = [width] * (1 + len(bias))
            packed = [each.concat() for each in _scan(retreat, tf.range(count)[::-1], none, widths)]
            of_given, of_product = packed[0], packed[-1]  # For an LSTM, they are the same.
            of_recurrent = tf.matmul(kept[1].concat(), of_product, transpose_a=True)
            return [of_given, of_recurrent, *(tf.reduce_sum(of_product, 0) for _ in bias)]

        return outputs.concat(), backward

    return forward(*inputs)


def _multiplier(matrix: tf.Tensor) -> Callable[[tf.Tensor], tf.Tensor]:
    """For a few rows, the time goes to reading the matrix. In panels, it is read in order."""
    height, width = matrix.shape
    panels = tf.transpose(tf.reshape(matrix, [height, -1, math.gcd(width, _PANEL)]), [1, 0, 2])
    return lambda rows: tf.reshape(tf.transpose(rows[None] @ panels, [1, 0, 2]), [-1, width])


def _scan(
    body: Callable[[tf.Tensor, State], tuple[State, State]],
    steps: tf.Tensor,
    start: State,
    widths: Sequence[int],
) -> list[tf.TensorArray]:
    """As `tf.scan`, for matrices whose number of rows changes. They are kept by their step."""

    def once(at: tf.Tensor, state: State, found: list[tf.TensorArray]) -> tuple[object, ...]:
        state, results = body(steps[at], state)
        return at + 1, state, [each.write(steps[at], x) for each, x in zip(found, results)]

    count = tf.size(steps)
    found = [
        tf.TensorArray(tf.float32, count, element_shape=[None, width], infer_shape=False)
        for width in widths
    ]
    any_rows = [tf.TensorShape([None, x.shape[1]]) for x in start]
    shapes = tf.TensorShape([]), any_rows, [None] * len(found)
    return tf.while_loop(lambda at, *_: at < count, once, (0, start, found), shapes)[-1]


def _lstm(given: tf.Tensor, product: tf.Tensor, state: State) -> State:
    write, keep, new, read = tf.split(given + product, 4, axis=1)
    memory = tf.sigmoid(keep) * state[1] + tf.sigmoid(write) * tf.tanh(new)
    return [tf.sigmoid(read) * tf.tanh(memory), memory]


def _gru(given: tf.Tensor, product: tf.Tensor, state: State) -> State:
    given, product = tf.split(given, 3, axis=1), tf.split(product, 3, axis=1)
    keep, reset = (tf.sigmoid(given[gate] + product[gate]) for gate in (0, 1))
    new = tf.tanh(given[2] + reset * product[2])
    return [new + keep * (state[0] - new)]
