"""Convolutions over time and their batch norms, in forms that are faster on a CPU.

A long one is a product of spectra, which takes a fraction of the arithmetic. Time is cut into
overlapping tiles, and the transforms are small matrices, so autodiff finds the gradients.
"""

from __future__ import annotations

import functools
from typing import Callable

import keras
import numpy as np
import tensorflow as tf
from tensorflow_asr.models.layers.convolution import Conv1D, SeparableConv1D

from hvd_rasa.frameworks.asr.conformer.layers import FrameNorm, depthwise, swish
from hvd_rasa.util.patching import Patch

# With fewer of either, the transforms cost what the products save.
_FEWEST_TAPS, _FEWEST_CHANNELS = 9, 128


def stand_in_for(layer: keras.Layer) -> Patch | None:
    if type(layer) is keras.layers.BatchNormalization:
        is_plain = layer.axis == -1 and len(layer.weights) == 4 and layer.compute_dtype == "float32"
        is_shared = is_plain and layer.trainable and layer.synchronized
        return Patch(layer, "call", functools.partial(_norm, layer)) if is_shared else None
    if getattr(layer, "activation", None) is tf.nn.swish:  # Its gradient repeats the sigmoid.
        return Patch(layer, "activation", lambda stock, inputs: swish(inputs))
    if type(layer) not in (Conv1D, SeparableConv1D) or not layer.use_bias:
        return None
    keeps_length = layer.strides == (1,) and layer._padding in ("causal", "same")
    if layer.dilation_rate != (1,) or not (keeps_length or layer._padding == "causal"):
        return None
    if type(layer) is SeparableConv1D and layer.depth_multiplier == 1:
        convolve = _separately
    elif type(layer) is Conv1D and keeps_length and layer.groups == 1 and _is_long(layer):
        convolve = _by_spectra
    else:
        return None
    before = (layer.kernel_size[0] - 1) // (1 if layer._padding == "causal" else 2)

    def call(stock: object, inputs: tf.Tensor) -> tf.Tensor:
        outputs = convolve(layer, inputs, before)
        return layer.activation(tf.nn.bias_add(outputs, layer.bias.value))

    return Patch(layer, "call", call)


def _norm(
    layer: keras.layers.BatchNormalization,
    stock: Callable[..., tf.Tensor],
    inputs: tf.Tensor,
    training: bool | None = None,
    mask: tf.Tensor | None = None,
) -> tf.Tensor:
    if not training or inputs.shape.rank != 3:
        return stock(inputs, training=training, mask=mask)
    rows = tf.reshape(inputs, [-1, inputs.shape[-1]])
    counted = tf.ones(tf.shape(inputs)[:2]) if mask is None else tf.cast(mask, tf.float32)
    counts = tf.reshape(counted, [-1, 1])
    return tf.reshape(FrameNorm(layer).in_training(rows, counts), tf.shape(inputs))


def _is_long(layer: Conv1D) -> bool:
    taps, *widths = layer.kernel.shape
    return taps >= _FEWEST_TAPS and min(widths) >= _FEWEST_CHANNELS


def _separately(layer: SeparableConv1D, inputs: tf.Tensor, before: int) -> tf.Tensor:
    """oneDNN is slow at the depthwise kernel's gradient, and at the pointwise convolution."""
    kernel = tf.convert_to_tensor(layer.depthwise_kernel.value)
    values = depthwise(inputs, kernel, before, xla=False)
    if layer.strides != (1,):
        values = values[:, :: layer.strides[0]]
    rows = tf.reshape(values, [-1, kernel.shape[1]])
    rows @= tf.reshape(layer.pointwise_kernel.value, [-1, layer.filters])
    return tf.reshape(rows, [tf.shape(inputs)[0], -1, layer.filters])


def _by_spectra(layer: Conv1D, inputs: tf.Tensor, before: int) -> tf.Tensor:
    """Of [clip, frame, channel], with `before` frames of zeros ahead of a clip."""
    kernel = tf.convert_to_tensor(layer.kernel.value)
    taps, channels, filters = kernel.shape
    of_kernel, of_tile, inverse = _transforms(taps)
    hop, size, parts = len(inverse), of_tile.shape[1], len(of_kernel)
    clips, frames, _ = tf.unstack(tf.shape(inputs))
    tiles = (frames + hop - 1) // hop
    # A tile ends in the frames that the next one starts with.
    padded = tf.pad(inputs, [[0, 0], [before, (tiles + 1) * hop - frames - before], [0, 0]])
    runs = tf.transpose(tf.reshape(padded, [clips, tiles + 1, hop, channels]), [2, 0, 1, 3])
    # Unlike indexing, these slices have a gradient that is fast on a CPU.
    heads, tails = (
        tf.slice(runs, [0, 0, at, 0], [rows, -1, tiles, -1])
        for at, rows in enumerate([hop, size - hop])
    )
    tiled = tf.reshape(tf.concat([heads, tails], 0), [size, -1])
    spectra = tf.reshape(tf.matmul(of_tile, tiled), [parts, -1, channels])
    weights = tf.matmul(of_kernel, tf.reshape(kernel, [taps, -1]))
    products = tf.matmul(spectra, tf.reshape(weights, [parts, channels, filters]))
    outputs = tf.matmul(inverse, tf.reshape(products, [2 * parts, -1]))
    outputs = tf.transpose(tf.reshape(outputs, [hop, clips, tiles, filters]), [1, 2, 0, 3])
    return tf.slice(
        tf.reshape(outputs, [clips, tiles * hop, filters]), [0] * 3, [clips, frames, filters]
    )


def _transforms(taps: int) -> list[np.ndarray]:
    """The matrices for a kernel, for a tile, and from their products back to a tile's outputs.

    Each frequency has a kernel's real and imaginary part, and each of those meets both of a tile's.
    Half-integer frequencies are all complex, so a tile of n frames has just n real parts.
    """
    size = 2 * taps + 2
    frequencies = (np.arange(size // 2) + 0.5)[:, None]
    waves = np.exp(2j * np.pi * frequencies * np.arange(size) / size)
    units = np.array([1, 1j])[:, None]
    of_kernel = (waves[:, None, :taps] / units).real
    of_tile = (waves.conj()[:, None, None] / units).real.repeat(2, axis=1)
    inverse = (waves[:, None, None, : size - taps + 1] * units[:, None] * units).real * 2 / size
    matrices = (
        of_kernel.reshape(size, -1),
        of_tile.reshape(2 * size, -1),
        inverse.reshape(2 * size, -1).T,
    )
    return [matrix.astype(np.float32) for matrix in matrices]
