"""A linear-chain CRF on sequences that lie end to end, without a tokens x tags x tags tensor.

The forward-backward algorithm runs on probabilities that are rescaled at each token, so that a step
of all sequences is one matrix product. That loses nothing while the transitions lie close together.
Otherwise it runs on logarithms, which is slow and always right.
"""

from __future__ import annotations

from typing import Callable, Tuple

import numpy as np

from hvd_rasa.kernels.arrays import empty, zeros
from hvd_rasa.kernels.compiler import kernel
from hvd_rasa.kernels.vectors import (
    LANES,
    Doubles,
    Floats,
    Indices,
    OutDoubles,
    OutFloats,
    OutIndices,
    OutRows,
    Rows,
    exp,
    filled,
    inlined,
    item,
    lane_numbers,
    largest,
    load,
    load_some,
    maximum,
    store,
    store_some,
    total,
    where,
)

# What underflows float32 then changes a result by less than its rounding does.
_SAFE_RANGE = 35
_BLOCK = 2 * LANES  # The tags are padded to a multiple of this.
# Takes the gradient of each sequence's result, and gives those of the logits and the transitions.
Backward = Callable[[np.ndarray], Tuple[np.ndarray, np.ndarray]]


def log_likelihood(
    logits: np.ndarray, tags: np.ndarray, lengths: np.ndarray, transitions: np.ndarray
) -> tuple[np.ndarray, Backward]:
    """Of each sequence."""
    low, high = transitions.min(), transitions.max()
    if high - low > _SAFE_RANGE:
        normalisers, marginals = _logarithmic(logits, lengths, transitions.astype(np.float64))
    else:
        normalisers, marginals = _rescaled(logits, lengths, transitions, high)
    likelihoods = np.empty(len(lengths), np.float32)
    _score(logits, tags, lengths, transitions, normalisers, likelihoods)

    def backward(slopes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        dlogits, dtransitions = marginals(-slopes)
        _score_gradient(tags, lengths, slopes, dlogits, dtransitions)
        return dlogits, dtransitions

    return likelihoods, backward


@kernel
def _score(
    logits: Rows,
    tags: Indices,
    lengths: Indices,
    transitions: Rows,
    normalisers: Doubles,
    y: OutFloats,
) -> None:
    start = 0
    for sequence, length in enumerate(lengths):
        score = -normalisers[sequence]
        for row in range(start, start + length):
            score += logits[row, tags[row]]
            score += transitions[tags[row - 1], tags[row]] if row > start else 0
        y[sequence], start = score, start + length


@kernel
def _score_gradient(
    tags: Indices, lengths: Indices, slopes: Floats, dlogits: OutRows, dtransitions: OutRows
) -> None:
    start = 0
    for sequence, length in enumerate(lengths):
        for row in range(start, start + length):
            dlogits[row, tags[row]] += slopes[sequence]
            if row > start:
                dtransitions[tags[row - 1], tags[row]] += slopes[sequence]
        start += length


def _rescaled(
    logits: np.ndarray, lengths: np.ndarray, transitions: np.ndarray, top: float
) -> tuple[np.ndarray, Backward]:
    """Each sequence's log normaliser, and the backward function of that.

    Tokens are ordered by position, longest sequence first, so that each step is a run of rows.
    """
    (tokens, count), ranking = logits.shape, (-lengths).argsort(kind="stable")
    width, longest = -(-count // _BLOCK) * _BLOCK, lengths[ranking[:1]].sum()
    order, steps = np.empty(tokens, np.int64), np.zeros(longest + 1, np.int64)
    moves, emitted, alphas = empty(count, width), empty(tokens, width), empty(tokens, width)
    normalisers, starts = np.zeros(len(lengths)), lengths.cumsum() - lengths
    _order_by_position(ranking, starts, lengths, order, steps)
    _forward(logits, ranking, order, steps, transitions, top, moves, emitted, alphas, normalisers)

    def backward(slopes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        back, pairs, dlogits = zeros(count, width), empty(count, width), empty(tokens, count)
        back[:, :count] = moves[:, :count].T
        ahead, betas = zeros(tokens, width), empty(len(lengths), width)
        betas[:] = slopes[ranking, None]
        _backward(order, steps, back, emitted, alphas, betas, ahead, dlogits, pairs)
        return dlogits, pairs[:, :count] * moves[:, :count]

    return normalisers, backward


@kernel
def _order_by_position(
    ranking: Indices, starts: Indices, lengths: Indices, order: OutIndices, steps: OutIndices
) -> None:
    for step in range(len(steps) - 1):
        row = steps[step]
        for sequence in ranking:
            if lengths[sequence] <= step:
                break
            order[row] = starts[sequence] + step
            row += 1
        steps[step + 1] = row


@kernel
def _multiply(a: Rows, start: int, down: int, across: int, rows: int, b: Rows, y: OutRows) -> None:
    """y = a b, where a's `rows` begin at `start`, and it has the strides `down` and `across`.

    Six rows by two vectors keep twelve sums in registers. Past the end, the last row is repeated.
    """
    depth, width = b.shape
    for column in range(0, width, _BLOCK):
        for r0 in range(0, rows, 6):
            r1, r2, r3 = min(r0 + 1, rows - 1), min(r0 + 2, rows - 1), min(r0 + 3, rows - 1)
            r4, r5 = min(r0 + 4, rows - 1), min(r0 + 5, rows - 1)
            s0 = s1 = s2 = s3 = s4 = s5 = t0 = t1 = t2 = t3 = t4 = t5 = filled(0)
            for k in range(depth):
                at = start + k * across
                left, right = load(b, k * width + column), load(b, k * width + column + LANES)
                a0, a1 = item(a, at + r0 * down), item(a, at + r1 * down)
                a2, a3 = item(a, at + r2 * down), item(a, at + r3 * down)
                a4, a5 = item(a, at + r4 * down), item(a, at + r5 * down)
                s0, s1, s2 = s0 + a0 * left, s1 + a1 * left, s2 + a2 * left
                s3, s4, s5 = s3 + a3 * left, s4 + a4 * left, s5 + a5 * left
                t0, t1, t2 = t0 + a0 * right, t1 + a1 * right, t2 + a2 * right
                t3, t4, t5 = t3 + a3 * right, t4 + a4 * right, t5 + a5 * right
            sums = (
                (r0, s0, t0),
                (r1, s1, t1),
                (r2, s2, t2),
                (r3, s3, t3),
                (r4, s4, t4),
                (r5, s5, t5),
            )
            for row, left, right in sums:
                store(y, row * width + column, left)
                store(y, row * width + column + LANES, right)


@inlined
def _peak(x: Rows, start: int, count: int) -> float:
    peaks = filled(-np.inf)
    for at in range(0, count, LANES):
        values = load_some(x, start + at, count - at)
        peaks = maximum(peaks, where(lane_numbers() < count - at, values, -np.inf))
    return largest(peaks)


@inlined
def _powers(x: Rows, row: int, peak: float, y: OutRows, to: int) -> None:
    """A row of `y` becomes exp(x - peak), padded with zeros."""
    count, width = x.shape[1], y.shape[1]
    for at in range(0, width, LANES):
        left = max(count - at, 0)
        powers = exp(load_some(x, row * count + at, left) - peak)
        store(y, to * width + at, where(lane_numbers() < left, powers, 0))


@kernel
def _forward(
    logits: Rows,
    ranking: Indices,
    order: Indices,
    steps: Indices,
    transitions: Rows,
    top: float,
    moves: OutRows,
    emitted: OutRows,
    alphas: OutRows,
    normalisers: OutDoubles,
) -> None:
    count, width = moves.shape
    for tag in range(count):
        _powers(transitions, tag, top, moves, tag)
    for step in range(len(steps) - 1):
        first, end = item(steps, step), item(steps, step + 1)
        if step:
            before = item(steps, step - 1) * width
            _multiply(alphas, before, width, 1, end - first, moves, alphas[first:])
        for row in range(first, end):
            peak, sums = _peak(logits, item(order, row) * count, count), filled(0)
            _powers(logits, item(order, row), peak, emitted, row)
            for at in range(row * width, (row + 1) * width, LANES):
                alpha = load(emitted, at) * (load(alphas, at) if step else filled(1))
                store(alphas, at, alpha)
                sums += alpha
            share = np.float32(1) / total(sums)
            for at in range(row * width, (row + 1) * width, LANES):
                store(alphas, at, load(alphas, at) * share)
                store(emitted, at, load(emitted, at) * share)
            normalisers[ranking[row - first]] += (top if step else 0.0) + peak - np.log(share)


@kernel
def _backward(
    order: Indices,
    steps: Indices,
    back: Rows,
    emitted: Rows,
    alphas: Rows,
    betas: OutRows,
    ahead: OutRows,
    dlogits: OutRows,
    pairs: OutRows,
) -> None:
    """`betas` starts as each sequence's weight. A row of `ahead` is what the next token sends."""
    count, width = back.shape
    for step in range(len(steps) - 2, -1, -1):
        first, end, before = item(steps, step), item(steps, step + 1), item(steps, max(step - 1, 0))
        for place in range(end - first):
            row, to = (first + place) * width, item(order, first + place) * count
            for at in range(0, count, LANES):
                beta = load(betas, place * width + at)
                store_some(dlogits, to + at, count - at, load(alphas, row + at) * beta)
                if step:
                    store(ahead, (before + place) * width + at, load(emitted, row + at) * beta)
        if step:
            _multiply(ahead, before * width, width, 1, end - first, back, betas)
    _multiply(alphas, 0, 1, width, count, ahead, pairs)


def _logarithmic(
    logits: np.ndarray, lengths: np.ndarray, transitions: np.ndarray
) -> tuple[np.ndarray, Backward]:
    log_sum, owners = np.logaddexp.reduce, np.repeat(np.arange(len(lengths)), lengths)
    later, alphas = np.flatnonzero(owners[1:] == owners[:-1]) + 1, logits.astype(np.float64)
    for token in later:
        alphas[token] += log_sum(alphas[token - 1, :, None] + transitions, axis=0)
    normalisers = np.where(lengths > 0, log_sum(alphas[np.cumsum(lengths) - 1], axis=1), 0)

    def backward(slopes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        betas, pairs = np.zeros_like(alphas), np.zeros_like(transitions)
        behind = alphas - normalisers[owners, None]
        for token in later[::-1]:
            ahead = transitions + (logits[token] + betas[token])
            betas[token - 1] = log_sum(ahead, axis=1)
            pairs += slopes[owners[token]] * np.exp(behind[token - 1, :, None] + ahead)
        dlogits = slopes[owners, None] * np.exp(behind + betas)
        return dlogits.astype(np.float32), pairs.astype(np.float32)

    return normalisers, backward


def best_tags(
    logits: np.ndarray, lengths: np.ndarray, transitions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Viterbi decoding. Gives each token's tag, and the score of the best way to each tag."""
    scores, tags = logits.copy(), np.empty(len(logits), np.int64)
    _viterbi(scores, lengths, transitions, tags)
    return tags, scores


@kernel
def _viterbi(scores: OutRows, lengths: Indices, transitions: Rows, tags: OutIndices) -> None:
    count, start = len(transitions), 0
    for length in lengths:
        for row in range(start + 1, start + length):
            for at in range(0, count, LANES):
                best, left = filled(-np.inf), count - at
                for tag in range(count):
                    moved = load_some(transitions, tag * count + at, left)
                    best = maximum(best, moved + item(scores, (row - 1) * count + tag))
                at += row * count
                store_some(scores, at, left, load_some(scores, at, left) + best)
        for row in range(start + length - 1, start - 1, -1):
            chosen, highest = 0, np.float32(-np.inf)
            for tag in range(count):
                score = scores[row, tag]
                if row + 1 < start + length:
                    score += transitions[tag, tags[row + 1]]
                if score > highest:
                    chosen, highest = tag, score
            tags[row] = chosen
        start += length
