"""Keeps a CPU's convolutions off oneDNN's reference kernels, which are a hundred times slower.

oneDNN's generated code takes only narrow filters. For any other it builds a matrix of an image's
patches, but only within a memory limit that grows with the batch. A rank has a small batch, so it
meets the reference kernel where one process would not. A filter that might exceed the limit is
therefore applied in narrow strips, whose gradients are narrow too.
"""

from __future__ import annotations

import functools
import inspect
import math
from typing import Any, Callable, Sequence

import numpy as np
import tensorflow as tf

from hvd_rasa.cluster.job import current_job
from hvd_rasa.compat.graphs import inside_xla, is_tracing_for_export, uses_onednn
from hvd_rasa.util.patching import Patch, install

_WIDEST = 13  # With AVX2. AVX-512 takes one more.
_LARGEST_PATCH = 3900  # In values. With AVX2, TensorFlow 2.19 has no generated forward pass.
_LIMIT = 14  # oneDNN lets the patches take 15 times the memory of the inputs and outputs.
# Each convolution, and its transpose.
_OPERATIONS = {
    "conv2d": "conv2d_backprop_input",
    "conv3d": "conv3d_backprop_input_v2",
    "depthwise_conv2d_native": "depthwise_conv2d_native_backprop_input",
}
Operation = Callable[..., tf.Tensor]


@functools.lru_cache(maxsize=None)
def avoid_reference_kernels() -> None:
    """For all that runs or is traced from now on."""
    if current_job().device.gpu is None and uses_onednn():
        generated = inspect.getmodule(tf.nn.l2_loss)  # Every layer's convolution ends up there.
        for name, transposed in _OPERATIONS.items():
            forward = getattr(generated, name)
            install([Patch(generated, name, functools.partial(_narrowed, _in_strips))])
            instead = functools.partial(_transposed, forward)
            install([Patch(generated, transposed, functools.partial(_narrowed, instead))])


def _narrowed(instead: Operation, stock: Operation, *arguments: Any, **options: Any) -> tf.Tensor:
    given = inspect.signature(stock).bind(*arguments, **options).arguments
    shape = tf.TensorShape(getattr(given["filter"], "shape", None))
    is_channels_last = tf.compat.as_str(given.get("data_format") or "NHWC").endswith("C")
    may_change = is_channels_last and not (inside_xla() or is_tracing_for_export())
    if may_change and _is_at_risk(shape, given["strides"], "depthwise" in stock.__name__):
        return instead(stock, **{**given, "name": None})
    return stock(*arguments, **options)


def _is_at_risk(shape: tf.TensorShape, strides: Sequence[int], is_depthwise: bool) -> bool:
    """Compares the numbers that each place of the output adds, for a batch of one."""
    if not shape.is_fully_defined():
        return False
    *taps, channels, filters = shape
    patch = math.prod(taps) * (1 if is_depthwise else channels)
    tensors = math.prod(strides) * channels + filters * (channels if is_depthwise else 1)
    return taps[-1] > _widest(shape, is_depthwise) and patch > _LIMIT * tensors


def _widest(shape: tf.TensorShape, is_depthwise: bool) -> int:
    """The columns of a strip of this filter."""
    column = math.prod(shape[:-3]) * (1 if is_depthwise else shape[-2])
    return min(_WIDEST, max(_LARGEST_PATCH // column, 1))


def _in_strips(
    stock: Operation, input: tf.Tensor, filter: tf.Tensor, padding: str, **options: Any
) -> tf.Tensor:
    *taps, _, _ = filter.shape
    strides, dilations = options["strides"], options.get("dilations") or [1] * (len(taps) + 2)
    explicit = options.pop("explicit_paddings", None)
    input = tf.convert_to_tensor(input)
    sizes = [tf.shape(input)[at] if x is None else x for at, x in enumerate(input.shape)]
    margins = np.reshape(explicit or [0] * 2 * len(sizes), [-1, 2]).tolist()
    for axis, count in enumerate(taps, 1) if padding in ("SAME", b"SAME") else ():
        excess = (count - 1) * dilations[axis] - (sizes[axis] - 1) % strides[axis]
        excess = tf.maximum(excess, 0) if tf.is_tensor(excess) else max(excess, 0)
        margins[axis] = [excess // 2, excess - excess // 2]
    padded, width, step = tf.pad(input, margins), taps[-1], dilations[-2]
    count = -(-width // _widest(filter.shape, "depthwise" in stock.__name__))
    cuts = [width * number // count for number in range(count + 1)]
    windows = (
        padded[..., a * step : (b - width) * step or None, :] for a, b in zip(cuts, cuts[1:])
    )
    strips = tf.split(filter, np.diff(cuts).tolist(), axis=-3)
    return tf.add_n([stock(*pair, padding="VALID", **options) for pair in zip(windows, strips)])


def _transposed(
    forward: Operation,
    stock: Operation,
    input_sizes: tf.Tensor,
    out_backprop: tf.Tensor,
    **options: Any,
) -> tf.Tensor:
    """A convolution is linear, so its transpose is its gradient anywhere."""
    zeros = tf.zeros(input_sizes, out_backprop.dtype)
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(zeros)
        outputs = _in_strips(forward, zeros, **options)
    return tape.gradient(outputs, zeros, tf.convert_to_tensor(out_backprop))
