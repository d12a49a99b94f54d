"""Multi-head attention within each of many sequences, which lie end to end.

`spans` has a row for each sequence: its first key, how many keys are visible, its first query, how
many queries it has, and the position of the first. A row of `keys` holds a token's key and then its
value. The relative embeddings are those of Shaw et al. (2018), by head and distance, or are empty.

The backward pass computes the weights again, so that memory is linear in the length.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from hvd_rasa.kernels.compiler import kernel
from hvd_rasa.kernels.draws import GOLDEN, MOST_HEADS
from hvd_rasa.kernels.vectors import (
    LANES,
    Floats,
    IndexRows,
    OutFloats,
    OutRows,
    Rows,
    Slots,
    add_scaled,
    dot_at,
    exp,
    filled,
    inlined,
    item,
    lane_numbers,
    load,
    mixed,
    prefetch_for_later,
    store,
    total,
    where,
)

_AHEAD = 16


@inlined
def _bucket(head: int, distance: int, reach: int, causal: bool) -> int:
    """Keys that are further from their query than `reach` count as being that far."""
    return head * ((1 if causal else 2) * reach + 1) + min(max(distance, -reach), reach) + reach


@kernel
def attention(
    spans: IndexRows,
    heads: int,
    causal: bool,
    reach: int,
    slots: Slots,
    key: int,
    threshold: int,
    queries: Rows,
    keys: Rows,
    relative_keys: Floats,
    relative_values: Floats,
    weights: OutFloats,
    y: OutRows,
    dqueries: OutRows,
    dkeys: OutRows,
    drelative_keys: OutFloats,
    drelative_values: OutFloats,
) -> None:
    """Adds the result to `y`. But if `dqueries` has rows, `y` is that result's gradient, and the
    other gradients are added to. `weights` is room for twice the longest sequence, and a vector."""
    units = queries.shape[1]
    depth = units // heads
    scale = np.float32(1 / np.sqrt(depth))
    for span in range(0, spans.size, 5):
        first, visible = item(spans, span) * 2 * units, item(spans, span + 1)
        for number in range(item(spans, span + 3) * heads):
            row, head = item(spans, span + 2) + number // heads, number % heads
            position = item(spans, span + 4) + number // heads
            count = min(position + 1, visible) if causal else visible
            query, start = row * units + head * depth, first + head * depth
            for at in range(query, query + depth, LANES):  # The next sequence's rows, roughly.
                prefetch_for_later(queries, at + _AHEAD * units)
                prefetch_for_later(y, at + _AHEAD * units)
                for half in (0, units):
                    prefetch_for_later(keys, at + (row + 2 * _AHEAD) * units + half)
                    if len(dkeys):
                        prefetch_for_later(dkeys, at + (row + 2 * _AHEAD) * units + half)
            bits, peak = mixed(item(slots, row) * GOLDEN + key), np.float32(-np.inf)
            for j in range(count):
                logit: Any = dot_at(queries, query, keys, start + j * 2 * units, depth)
                if len(relative_keys):
                    at = _bucket(head, j - position, reach, causal) * depth
                    logit += dot_at(queries, query, relative_keys, at, depth)
                logit *= scale
                # Rasa applies this dropout to the logits, before the softmax.
                if threshold and mixed(bits + (j * MOST_HEADS + head) * GOLDEN) < threshold:
                    logit -= np.float32(1e9)
                weights[j], peak = logit, max(peak, logit)
            sums = filled(0)
            for j in range(0, count, LANES):
                powers = where(lane_numbers() < count - j, exp(load(weights, j) - peak), 0)
                store(weights, j, powers)
                sums += powers
            share = np.float32(1) / total(sums)

            if not len(dqueries):
                for j in range(count):
                    weight = item(weights, j) * share
                    add_scaled(y, query, weight, keys, start + (2 * j + 1) * units, depth)
                    if len(relative_values):
                        at = _bucket(head, j - position, reach, causal) * depth
                        add_scaled(y, query, weight, relative_values, at, depth)
                continue

            mean = np.float32(0)
            for j in range(count):
                weight, value = item(weights, j) * share, start + (2 * j + 1) * units
                slope = dot_at(y, query, keys, value, depth)
                add_scaled(dkeys, value, weight, y, query, depth)
                if len(relative_values):
                    at = _bucket(head, j - position, reach, causal) * depth
                    slope += dot_at(y, query, relative_values, at, depth)
                    add_scaled(drelative_values, at, weight, y, query, depth)
                weights[count + j] = slope
                mean += weight * slope
            for j in range(count):
                slope = item(weights, j) * share * (item(weights, count + j) - mean) * scale
                add_scaled(dqueries, query, slope, keys, start + j * 2 * units, depth)
                add_scaled(dkeys, start + j * 2 * units, slope, queries, query, depth)
                if len(relative_keys):
                    at = _bucket(head, j - position, reach, causal) * depth
                    add_scaled(dqueries, query, slope, relative_keys, at, depth)
                    add_scaled(drelative_keys, at, slope, queries, query, depth)
