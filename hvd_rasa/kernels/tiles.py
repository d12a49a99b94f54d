"""Dense layers, layer normalisation, GELU and dropout, on tiles.

A tile holds `TILE` tokens as float[features][TILE]. One feature of all its tokens is then one wide
vector, so a layer can skip each weight that Rasa has masked, and still multiply whole vectors.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from hvd_rasa.kernels.compiler import kernel
from hvd_rasa.kernels.draws import GOLDEN
from hvd_rasa.kernels.vectors import (
    LANES,
    TILE,
    Bytes,
    Floats,
    IndexRows,
    OutFloats,
    OutRows,
    OutSlots,
    OutTiles,
    Rows,
    Slots,
    Tiles,
    Vector,
    add_four_dots,
    dot,
    exp,
    filled_wide,
    inlined,
    item,
    load,
    load_some,
    load_wide,
    maximum,
    mixed,
    prefetch_for_later,
    prefetch_wide,
    sqrt,
    store,
    total,
    transpose,
    where,
)

_BAND = 4096 // TILE  # This many features of a tile stay in the L1 cache.


class Runs(NamedTuple):
    """A layer's connections, in runs. Each joins one feature to some of a band on the other side.

    A row of `table` gives the place in a tile of that feature and of that band, and the run's end.
    """

    table: np.ndarray
    members: np.ndarray  # For each connection, its feature within the band.


def runs_of(mask: np.ndarray) -> tuple[Runs, np.ndarray, np.ndarray]:
    """The runs of each row of `mask`, and the row and column of each connection in their order."""
    height, width = mask.shape
    bands = -(-width // _BAND)
    band = -(-width // bands)
    padded = np.pad(mask, [(0, 0), (0, bands * band - width)])
    by_run = padded.reshape(height, bands, band).swapaxes(0, 1).reshape(-1, band)
    sizes = np.count_nonzero(by_run, axis=1)
    # Runs of equal length come together, so that the branch predictor knows where each ends.
    order = np.lexsort((sizes, np.arange(len(sizes)) // height))
    order = order[(sizes[order] > 0) | (order < height)]  # The first band starts every sum.
    rows, firsts, sizes = order % height, order // height * band, sizes[order]
    members = np.flatnonzero(by_run[order]) - np.repeat(np.arange(len(order)) * band, sizes)
    table = np.stack([rows * TILE, firsts * TILE, np.cumsum(sizes)], axis=1).astype(np.int32)
    runs = Runs(table, members.astype(np.uint8))
    return runs, np.repeat(rows, sizes), np.repeat(firsts, sizes) + members


@kernel
def to_tiles(rows: Rows, tiles: OutTiles) -> None:
    """The last tile is filled up with zeros."""
    tokens, features = rows.shape
    for first in range(0, len(tiles) * TILE, LANES):
        start = first // TILE * features * TILE + first % TILE
        for f in range(0, features, LANES):
            at, to, left = first * features + f, start + f * TILE, features - f
            transpose(rows, at, features, tokens - first, left, tiles, to, TILE, left, LANES)


@kernel
def to_rows(tiles: Tiles, rows: OutRows) -> None:
    tokens, features = rows.shape
    for first in range(0, tokens, LANES):
        start = first // TILE * features * TILE + first % TILE
        for f in range(0, features, LANES):
            at, to, left = start + f * TILE, first * features + f, features - f
            transpose(tiles, at, TILE, left, LANES, rows, to, features, tokens - first, left)


@inlined
def _pace(tiles: Tiles, runs: IndexRows) -> int:
    """A step's activations do not fit the caches, and runs reach them in no order that a processor
    foresees. So each run fetches a little of the next band and of the next tile: this many
    65,536ths of a float for each number in `runs`."""
    return (tiles.shape[1] * TILE << 16) // runs.size


@kernel
def linear(
    runs: IndexRows, members: Bytes, weights: Floats, bias: Floats, x: Tiles, y: OutTiles
) -> None:
    """Each run makes a part of one output. `bias` may be empty."""
    last, input_pace, output_pace = runs.size - 3, _pace(x, runs), _pace(y, runs)
    for tile in range(len(x)):
        inputs, outputs = x[tile], y[tile]
        k = 0
        for run in range(0, runs.size, 3):
            output, band, end = item(runs, run), item(runs, run + 1), item(runs, run + 2)
            prefetch_wide(outputs, item(runs, min(run + 3, last)))
            prefetch_for_later(inputs, _BAND * TILE + (run * input_pace >> 16))
            prefetch_for_later(outputs, outputs.size + (run * output_pace >> 16))
            start = item(bias, output // TILE) if len(bias) and not band else np.float32(0)
            even, odd = filled_wide(0), load_wide(outputs, output) if band else filled_wide(start)
            while k + 2 <= end:
                even += item(weights, k) * load_wide(inputs, band + item(members, k) * TILE)
                odd += item(weights, k + 1) * load_wide(inputs, band + item(members, k + 1) * TILE)
                k += 2
            if k < end:
                even += item(weights, k) * load_wide(inputs, band + item(members, k) * TILE)
                k += 1
            store(outputs, output, even + odd)


@kernel
def linear_gradient(
    runs: IndexRows,
    members: Bytes,
    weights: Floats,
    x: Tiles,
    dy: Tiles,
    dx: OutTiles,
    adds: bool,
    dweights: OutFloats,
    dbias: OutFloats,
) -> None:
    """Each run belongs to one input. Its gradient and the weights' are made together, since
    loading `dy` is what takes the time. `dx` is added to if `adds`, and the others always."""
    last, input_pace, output_pace = runs.size - 3, _pace(x, runs), _pace(dy, runs)
    for tile in range(len(x)):
        inputs, upstream, downstream = x[tile], dy[tile], dx[tile]
        k = 0
        for run in range(0, runs.size, 3):
            source, band, end = item(runs, run), item(runs, run + 1), item(runs, run + 2)
            following = item(runs, min(run + 3, last))
            prefetch_wide(inputs, following)
            prefetch_wide(downstream, following)
            prefetch_for_later(upstream, _BAND * TILE + (run * output_pace >> 16))
            prefetch_for_later(inputs, inputs.size + (run * input_pace >> 16))
            prefetch_for_later(downstream, inputs.size + (run * input_pace >> 16))
            value = load_wide(inputs, source)
            slope = load_wide(downstream, source) if band or adds else filled_wide(0)
            while k + 4 <= end:
                a = load_wide(upstream, band + item(members, k) * TILE)
                b = load_wide(upstream, band + item(members, k + 1) * TILE)
                c = load_wide(upstream, band + item(members, k + 2) * TILE)
                d = load_wide(upstream, band + item(members, k + 3) * TILE)
                slope = slope + item(weights, k) * a + item(weights, k + 1) * b
                slope = slope + item(weights, k + 2) * c + item(weights, k + 3) * d
                add_four_dots(dweights, k, value, a, b, c, d)
                k += 4
            while k < end:
                a = load_wide(upstream, band + item(members, k) * TILE)
                slope += item(weights, k) * a
                dweights[np.uint64(k)] += dot(value, a)
                k += 1
            store(downstream, source, slope)
        for f in range(len(dbias)):
            dbias[f] += total(load_wide(upstream, f * TILE))


@kernel
def layer_norm(
    x: Tiles, gamma: Floats, beta: Floats, epsilon: float, moments: OutTiles, y: OutTiles
) -> None:
    """`moments` gets each token's mean and 1 / standard deviation, for the gradient."""
    features = len(gamma)
    for tile in range(len(x)):
        inputs, outputs = x[tile], y[tile]
        mean = variance = filled_wide(0)
        for f in range(features):
            mean += load_wide(inputs, f * TILE)
        mean = mean / features
        for f in range(features):
            centred = load_wide(inputs, f * TILE) - mean
            variance += centred * centred
        scale = 1 / sqrt(variance / features + epsilon)
        store(moments[tile], 0, mean)
        store(moments[tile], TILE, scale)
        for f in range(features):
            normal = (load_wide(inputs, f * TILE) - mean) * scale
            store(outputs, f * TILE, normal * item(gamma, f) + item(beta, f))


@kernel
def layer_norm_gradient(
    x: Tiles,
    gamma: Floats,
    moments: Tiles,
    dy: Tiles,
    dx: OutTiles,
    adds: bool,
    dgamma: OutFloats,
    dbeta: OutFloats,
) -> None:
    features = len(gamma)
    for tile in range(len(x)):
        inputs, upstream, downstream = x[tile], dy[tile], dx[tile]
        mean, scale = load_wide(moments[tile], 0), load_wide(moments[tile], TILE)
        level = along = filled_wide(0)
        for f in range(features):
            normal = (load_wide(inputs, f * TILE) - mean) * scale
            slope = load_wide(upstream, f * TILE)
            dgamma[f] += dot(slope, normal)
            dbeta[f] += total(slope)
            slope *= item(gamma, f)
            level += slope
            along += slope * normal
        level, along = level / features, along * scale / features
        for f in range(features):
            slope = load_wide(upstream, f * TILE) * item(gamma, f) - level
            slope = (slope - (load_wide(inputs, f * TILE) - mean) * along) * scale
            store(downstream, f * TILE, slope + load_wide(downstream, f * TILE) if adds else slope)


@inlined
def _token_keys(slots: Slots, first: int, key: int, keys: OutSlots) -> None:
    for lane in range(0, TILE, LANES):
        own = load_some(slots, first + lane, len(slots) - first - lane)
        store(keys, lane, mixed(own * GOLDEN + key))


@inlined
def _kept(keys: Slots, at: int, threshold: int, factor: float) -> Vector:
    """What dropout multiplies the vector at this place of a tile by."""
    bits = mixed(load(keys, at & TILE - 1) + (np.uint64(at) // np.uint64(TILE)) * np.uint64(GOLDEN))
    return where(bits >= threshold, factor, 0)


@kernel
def dropout(
    x: Tiles,
    plus: Tiles,
    slots: Slots,
    key: int,
    threshold: int,
    factor: float,
    keys: OutSlots,
    y: OutTiles,
) -> None:
    """y = plus + x * factor, or only `plus` where the draw is below `threshold`.

    `plus` may be empty. `keys` is room for one tile's tokens.
    """
    for tile in range(len(x)):
        _token_keys(slots, tile * TILE, key, keys)
        start = tile * x[tile].size
        for at in range(0, x[tile].size, LANES):
            value = load(x, start + at) * _kept(keys, at, threshold, factor)
            store(y, start + at, value + load(plus, start + at) if len(plus) else value)


@kernel
def gelu(
    x: OutTiles, slots: Slots, key: int, threshold: int, factor: float, keys: OutSlots, y: OutTiles
) -> None:
    """y = dropout(gelu(x)), and x becomes dy/dx."""
    for tile in range(len(x)):
        _token_keys(slots, tile * TILE, key, keys)
        start = tile * x[tile].size
        for at in range(0, x[tile].size, LANES):
            value, kept = load(x, start + at), _kept(keys, at, threshold, factor)
            # The normal distribution's tail, to 1e-7: Abramowitz and Stegun, formula 26.2.17.
            density = exp(-0.5 * value * value) * 0.39894228
            t = 1 / (1 + 0.2316419 * maximum(0 - value, value))
            tail = ((1.330274429 * t - 1.821255978) * t + 1.781477937) * t - 0.356563782
            tail = (tail * t + 0.319381530) * t * density
            below = where(value < 0, tail, 1 - tail)
            store(y, start + at, value * below * kept)
            store(x, start + at, (below + value * density) * kept)
