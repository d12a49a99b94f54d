"""Keras's Adam with Rasa's L2 penalty, on some rows of a matrix of weights.

A step uses few rows of a table, but momentum moves them all. So a row is left alone until it is
needed, and then makes all the updates that it has missed, while it is in registers. The result is
the same whenever that happens.
"""

from __future__ import annotations

import contextlib
from typing import Iterator

from hvd_rasa.kernels.compiler import kernel
from hvd_rasa.kernels.vectors import (
    LANES,
    Floats,
    Indices,
    Offsets,
    OutBytes,
    OutFloats,
    OutOffsets,
    Rows,
    filled,
    item,
    load,
    load_some,
    prefetch_wide,
    sqrt,
    store_some,
    swap_float_mode,
    total,
    where,
)


@kernel
def adam(
    weights: OutFloats,
    means: OutFloats,
    squares: OutFloats,
    stride: int,
    l2: Floats,
    done: OutOffsets,
    moving: OutBytes,
    rows: Indices,
    gradient: Rows,
    rates: Floats,
    mean_rate: float,
    square_rate: float,
    epsilon: float,
) -> float:
    """Brings `rows` from the updates that each has `done` to as many as there are `rates`.

    If `gradient` has rows, they are those of the last update. The others had none. `moving` marks
    the rows that have ever had one. Returns the sum of the penalties before each update.
    """
    width, penalty = gradient.shape[1], 0.0
    for number in range(len(rows)):
        row, following = item(rows, number), item(rows, min(number + 1, len(rows) - 1)) * stride
        first, last = item(done, row), len(rates) - (len(gradient) > 0)
        if first == len(rates):
            continue
        moving[row] |= len(gradient) > 0
        norm, slope = filled(0), 2 * item(l2, row)
        for column in range(0, width, LANES):
            at, count = row * stride + column, width - column
            w = load_some(weights, at, count)
            if not moving[row]:
                norm += w * w * (last - first)
                continue
            if column % (4 * LANES) == 0:
                prefetch_wide(weights, following + column)
                prefetch_wide(means, following + column)
                prefetch_wide(squares, following + column)
            m, v = load_some(means, at, count), load_some(squares, at, count)
            for update in range(first, last):
                norm += w * w
                m, v = m - m * mean_rate, v - v * square_rate
                w -= m * item(rates, update) / (sqrt(v) + epsilon)
            if len(gradient):
                norm += w * w
                g = load_some(gradient, number * width + column, count)
                # Rasa adds the penalty's gradient only where the loss's own is positive.
                g += where(filled(0) < g, slope * w, 0)
                m, v = m + (g - m) * mean_rate, v + (g * g - v) * square_rate
                w -= m * item(rates, last) / (sqrt(v) + epsilon)
            store_some(weights, at, count, w)
            store_some(means, at, count, m)
            store_some(squares, at, count, v)
        done[row] = len(rates)
        penalty += item(l2, row) * total(norm)
    return penalty


@kernel
def reorder(weights: Floats, order: Offsets, reordered: OutFloats) -> None:
    """NumPy's `take` is several times slower."""
    for k in range(len(order)):
        reordered[k] = item(weights, item(order, k))


@kernel
def is_finite(x: Floats) -> bool:
    """Of a whole number of vectors."""
    zeros = filled(0)
    for at in range(0, len(x), LANES):
        zeros += load(x, at) * 0
    return total(zeros) == 0


@kernel
def _swap_float_mode(mode: int) -> int:
    return swap_float_mode(mode)


@contextlib.contextmanager
def flushing_denormals() -> Iterator[None]:
    """On this thread, as TensorFlow does. Numbers that decay would become many times slower."""
    before = _swap_float_mode(0x9FC0)  # The default, with "flush to zero" and "denormals are zero".
    try:
        yield
    finally:
        _swap_float_mode(before)
