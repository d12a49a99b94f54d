"""Long convolutions over time as products of spectra, which take a fraction of the arithmetic.

Time is cut into overlapping tiles. The transforms are small matrices, so all of it is matrix
products, and autodiff finds the gradients.
"""

from __future__ import annotations

from typing import Callable

import keras
import numpy as np
import tensorflow as tf
from tensorflow_asr.models.layers.convolution import Conv1D

from hvd_rasa.util.patching import Patch

# With fewer of either, the transforms cost what the products save.
_FEWEST_TAPS, _FEWEST_CHANNELS = 9, 128


def is_long(layer: keras.Layer) -> bool:
    return (
        type(layer) is Conv1D
        and layer.use_bias
        and layer.kernel_size[0] >= _FEWEST_TAPS
        and min(layer.kernel.shape[1:]) >= _FEWEST_CHANNELS
        and (layer.strides, layer.dilation_rate, layer.groups) == ((1,), (1,), 1)
        and layer.padding in ("causal", "same")
    )


def by_spectra(layer: Conv1D) -> Patch:
    def call(stock: Callable[[tf.Tensor], tf.Tensor], inputs: tf.Tensor) -> tf.Tensor:
        before = (layer.kernel_size[0] - 1) // (1 if layer.padding == "causal" else 2)
        outputs = _convolved(inputs, tf.convert_to_tensor(layer.kernel.value), before)
        return layer.activation(tf.nn.bias_add(outputs, layer.bias.value))

    return Patch(layer, "call", call)


def _convolved(inputs: tf.Tensor, kernel: tf.Tensor, before: int) -> tf.Tensor:
    """Of [clip, frame, channel], with `before` frames of zeros ahead of a clip."""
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
