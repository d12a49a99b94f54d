"""The operations of `models/ops.py` on a CPU, each a call or two of a kernel.

An operation notes its backward function on a tape. That function holds only what it will read, so
that every other activation is freed as soon as the model has used it.
"""

from __future__ import annotations

import functools
import math
from types import SimpleNamespace
from typing import Callable, Mapping, NamedTuple, Sequence

import numpy as np

from hvd_rasa.frameworks.rasa.models.inputs import Queries, Sequences, Step
from hvd_rasa.frameworks.rasa.models.ops import (
    Attention,
    Crf,
    Dense,
    Descent,
    Dropout,
    Lookup,
    Norm,
    Weight,
    frequencies,
)
from hvd_rasa.kernels import crf, rows, tiles
from hvd_rasa.kernels.arrays import empty, zeros
from hvd_rasa.kernels.attention import attention
from hvd_rasa.kernels.draws import threshold_of
from hvd_rasa.kernels.tiles import Runs
from hvd_rasa.kernels.vectors import LANES, TILE

_NO_FLOATS, _NO_ROWS, _NO_TILES = empty(0), empty(0, 0), empty(0, 0, 0)


class Wiring(NamedTuple):
    """A dense layer's connections. Its weights are stored in the order of the `backward` runs."""

    forward: Runs
    backward: Runs
    reordered: np.ndarray  # A copy of the weights, in the order of the `forward` runs.


class _Gradient:
    __slots__ = ("array",)

    def __init__(self) -> None:
        self.array: np.ndarray | None = None

    def add(self, array: np.ndarray) -> None:
        """May keep `array`, and later change it."""
        self.array = array if self.array is None else np.add(self.array, array, out=self.array)

    def room(self, shape: Sequence[int]) -> tuple[np.ndarray, bool]:
        """An array for a kernel to write to, and whether it must add to what is there."""
        is_there = self.array is not None
        self.array = empty(*shape) if self.array is None else self.array
        return self.array, is_there

    def sums(self, shape: Sequence[int]) -> np.ndarray:
        self.array = zeros(*shape) if self.array is None else self.array
        return self.array


class Value:
    """A matrix as rows or as tiles. It is converted when an operation needs the other form."""

    __slots__ = ("array", "count", "gradient", "twin")

    def __init__(self, array: np.ndarray, count: int) -> None:
        self.array, self.count, self.gradient = array, count, _Gradient()
        self.twin: Value | None = None


class NativeOps:
    """For one micro-batch."""

    def __init__(
        self,
        step: Step,
        weights: Mapping[Weight, np.ndarray],
        gradients: Mapping[Weight, np.ndarray],
        wirings: Mapping[Weight, Wiring],
        upstream: Mapping[Lookup, np.ndarray] | None,
    ) -> None:
        """A lookup's gradient goes to its slots of `upstream`. Without that, nothing is taped."""
        self._step, self._weights, self._gradients = step, weights, gradients
        self._wirings, self._upstream = wirings, upstream
        self._tape: list[tuple[_Gradient, Callable[[np.ndarray], object]]] = []
        self._keys = np.empty(TILE, np.uint32)
        # For each CRF, a function that gives the best tags and their scores, and the right tags.
        self.taggings: dict[
            str, tuple[Callable[[], tuple[np.ndarray, np.ndarray]], np.ndarray]
        ] = {}

    def backward(self) -> None:
        """From the gradients that the results have been given."""
        while self._tape:
            gradient, function = self._tape.pop()
            if (upstream := gradient.array) is not None:
                gradient.array = None
                function(upstream)

    def rows(self, x: Value) -> Value:
        return x if x.array.ndim == 2 else self._converted(x)

    def _tiles(self, x: Value) -> Value:
        return x if x.array.ndim == 3 else self._converted(x)

    def _converted(self, x: Value) -> Value:
        if x.twin is None:
            count, dx = x.count, x.gradient
            x.twin = self._result(
                _convert(x.array, count), count, lambda dy: dx.add(_convert(dy, count))
            )
        return x.twin

    def _result(
        self, array: np.ndarray, count: int, backward: Callable[[np.ndarray], object]
    ) -> Value:
        value = Value(array, count)
        if self._upstream is not None:
            self._tape.append((value.gradient, backward))
        return value

    def _noise(
        self, dropout: Dropout | None, slots: np.ndarray
    ) -> tuple[np.ndarray, int, int, float, np.ndarray]:
        key, threshold = draws_of(dropout, self._step)
        factor = 1 / (1 - dropout.rate) if dropout and threshold else 1.0
        return slots.astype(np.uint32), key, threshold, factor, self._keys

    def constant(self, rows: np.ndarray) -> Value:
        return Value(rows, len(rows))

    def one_hot(self, indices: np.ndarray, count: int) -> Value:
        return self.constant((indices[:, None] == np.arange(count)).astype(np.float32))

    def weight(self, row: Weight) -> Value:
        total = self._gradients[row]
        return self._result(self._weights[row][None], 1, lambda dy: np.add(total, dy[0], out=total))

    def look_up(self, lookup: Lookup) -> Value:
        table, matrix, (whole, own) = lookup.table, lookup.matrix, lookup.picks
        if matrix.width != table.kernel.shape[0]:
            raise ValueError(f"a table of {table.kernel.shape} got {matrix.width} features")
        y = empty(len(own), table.kernel.shape[1])
        y[:] = self._weights[table.bias]
        entries, noise = (
            (matrix.starts, matrix.columns, matrix.values),
            draws_of(table.before, self._step),
        )
        rows.look_up(*entries, whole, own, *noise, self._weights[table.kernel], y)
        _, key, threshold, factor, _ = self._noise(table.after, own)
        if threshold:
            rows.drop_out(y, own, key, threshold, factor)

        def backward(dy: np.ndarray) -> None:
            assert self._upstream is not None
            if threshold:
                rows.drop_out(dy, own, key, threshold, factor)
            self._upstream[lookup][own] = dy
            self._gradients[table.bias][:] += dy.sum(axis=0)

        return self._result(y, len(own), backward)

    def each_dense(self, layers: Sequence[Dense], x: Value) -> list[Value]:
        return [self.dense(layer, x) for layer in layers]

    def dense(self, layer: Dense, x: Value) -> Value:
        x, kernel, wiring = self._tiles(x), layer.kernel, self._wirings[layer.kernel]
        inputs, dx = x.array, x.gradient
        if inputs.shape[1] != kernel.shape[0]:
            raise ValueError(f"a layer of {kernel.shape} got {inputs.shape[1]} features")
        y = empty(len(inputs), kernel.shape[1], TILE)
        bias = self._weights[layer.bias] if layer.bias else _NO_FLOATS
        tiles.linear(*wiring.forward, wiring.reordered, bias, inputs, y)

        def backward(dy: np.ndarray) -> None:
            own = self._gradients[kernel], self._gradients[layer.bias] if layer.bias else _NO_FLOATS
            tiles.linear_gradient(
                *wiring.backward, self._weights[kernel], inputs, dy, *dx.room(inputs.shape), *own
            )

        return self._result(y, x.count, backward)

    def norm(self, layer: Norm, x: Value) -> Value:
        x, gamma = self._tiles(x), self._weights[layer.gamma]
        inputs, dx = x.array, x.gradient
        y, moments = empty(*inputs.shape), empty(len(inputs), 2, TILE)
        tiles.layer_norm(inputs, gamma, self._weights[layer.beta], layer.epsilon, moments, y)

        def backward(dy: np.ndarray) -> None:
            own = self._gradients[layer.gamma], self._gradients[layer.beta]
            tiles.layer_norm_gradient(inputs, gamma, moments, dy, *dx.room(inputs.shape), *own)

        return self._result(y, x.count, backward)

    def gelu(self, x: Value, dropout: Dropout | None, slots: np.ndarray) -> Value:
        x = self._tiles(x)
        slopes, dx, y = x.array, x.gradient, empty(*x.array.shape)
        tiles.gelu(slopes, *self._noise(dropout, slots), y)
        return self._result(y, x.count, lambda dy: dx.add(np.multiply(dy, slopes, out=dy)))

    def dropout(
        self, x: Value, dropout: Dropout | None, slots: np.ndarray, plus: Value | None = None
    ) -> Value:
        if plus is None and not (dropout and self._step.training):
            return x
        return self._scaled(x, self._noise(dropout, slots), plus)

    def positioned(self, x: Value, positions: np.ndarray) -> Value:
        width = x.array.shape[1]
        waves = _waves(width, 1 << int(positions.max(initial=0)).bit_length())[positions]
        unmasked = positions.astype(np.uint32), 0, 0, math.sqrt(width), self._keys
        return self._scaled(x, unmasked, Value(_convert(waves, x.count), x.count))

    def _scaled(
        self, x: Value, noise: tuple[np.ndarray, int, int, float, np.ndarray], plus: Value | None
    ) -> Value:
        x, plus = self._tiles(x), plus and self._tiles(plus)
        y, dx, dplus = empty(*x.array.shape), x.gradient, plus and plus.gradient
        tiles.dropout(x.array, plus.array if plus else _NO_TILES, *noise, y)

        def backward(dy: np.ndarray) -> None:
            kept = empty(*dy.shape) if dplus else dy
            tiles.dropout(dy, _NO_TILES, *noise, kept)
            dx.add(kept)
            if dplus:
                dplus.add(dy)

        return self._result(y, x.count, backward)

    def attend(
        self, layer: Attention, queries: Value, keys: Value, within: Sequences, only: Queries | None
    ) -> Value:
        queries, keys, spans = (
            self.rows(queries),
            self.rows(keys),
            np.empty((len(within.starts), 5), np.int32),
        )
        asking = (
            (np.arange(len(spans)), 1, only.positions)
            if only
            else (within.starts, within.lengths, 0)
        )
        for column, values in enumerate((within.starts, within.visible, *asking)):
            spans[:, column] = values
        relative = layer.relative_keys, layer.relative_values
        run = functools.partial(
            attention,
            spans,
            layer.heads,
            layer.is_causal,
            layer.reach,
            *self._noise(layer.dropout, (only or within).slots)[:3],
            queries.array,
            keys.array,
            *(self._weights[x] if x else _NO_FLOATS for x in relative),
            empty(2 * within.longest + LANES),
        )
        y, inputs = (
            zeros(*queries.array.shape),
            [(x.gradient, x.array.shape) for x in (queries, keys)],
        )
        run(y, _NO_ROWS, _NO_ROWS, _NO_FLOATS, _NO_FLOATS)

        def backward(dy: np.ndarray) -> None:
            own = (self._gradients[x] if x else _NO_FLOATS for x in relative)
            run(dy, *(dx.sums(shape) for dx, shape in inputs), *own)

        return self._result(y, queries.count, backward)

    def likelihood(self, layer: Crf, logits: Value, tags: np.ndarray, within: Sequences) -> Value:
        logits, transitions = (
            self.rows(logits),
            self._weights[layer.transitions].reshape(layer.transitions.shape),
        )
        decode = functools.partial(crf.best_tags, logits.array, within.lengths, transitions)
        self.taggings[layer.name], dlogits = (decode, tags), logits.gradient
        likelihoods, back = crf.log_likelihood(logits.array, tags, within.lengths, transitions)

        def backward(dy: np.ndarray) -> None:
            dx, dtransitions = back(dy.ravel())
            dlogits.add(dx)
            self._gradients[layer.transitions].reshape(transitions.shape)[:] += dtransitions

        return self._result(likelihoods[:, None], len(likelihoods), backward)

    def gather(self, *sources: tuple[Value, np.ndarray]) -> Value:
        targets = np.arange(len(sources[0][1]))
        return self._moved([(x, indices, targets) for x, indices in sources], len(targets))

    def add_up(self, x: Value, targets: np.ndarray, count: int) -> Value:
        return self._moved([(x, np.arange(x.count), targets)], count)

    def add(self, a: Value, b: Value) -> Value:
        return self.gather((a, np.arange(a.count)), (b, np.arange(b.count)))

    def _moved(self, moves: Sequence[tuple[Value, np.ndarray, np.ndarray]], count: int) -> Value:
        y, returns = zeros(count, moves[0][0].array.shape[1]), []
        for x, sources, targets in moves:
            x = self.rows(x)
            rows.add_rows(x.array, sources, y, targets)
            returns.append((targets, x.gradient, x.array.shape, sources))

        def backward(dy: np.ndarray) -> None:
            for targets, dx, shape, sources in returns:
                rows.add_rows(dy, targets, dx.sums(shape), sources)

        return self._result(y, count, backward)

    def join(self, parts: Sequence[Value]) -> Value:
        if len(parts) == 1:
            return parts[0]
        parts = list(map(self.rows, parts))
        returns = [(x.gradient, x.array.shape[1]) for x in parts]

        def backward(dy: np.ndarray) -> None:
            for dx, width in returns:
                dx.add(dy[:, :width].copy())
                dy = dy[:, width:]

        return self._result(
            np.concatenate([x.array for x in parts], axis=1), parts[0].count, backward
        )

    def unit_length(self, x: Value) -> Value:
        x = self.rows(x)
        squares, dx = np.square(x.array).sum(axis=1, keepdims=True), x.gradient
        scales = np.maximum(squares, 1e-12) ** -0.5
        y = x.array * scales

        def backward(dy: np.ndarray) -> None:
            dx.add((dy - y * (dy * y).sum(axis=1, keepdims=True) * (squares >= 1e-12)) * scales)

        return self._result(y, x.count, backward)

    def fixed(self, x: Value) -> Value:
        return Value(x.array, x.count)


class Whole(NamedTuple):
    """The rows of the whole batch for one term of the loss, and this rank's part of their
    gradient."""

    values: np.ndarray
    gradient: np.ndarray


class NativeLossOps:
    # NumPy's own `sum` and the like take longer to reach these than these take to run.
    maths = SimpleNamespace(
        **{**vars(np), "any": np.ndarray.any, "max": np.ndarray.max, "sum": np.ndarray.sum}
    )

    def __init__(self, anywhere: Callable[[bool], bool]) -> None:
        self.anywhere = anywhere

    def similarities(self, whole: Whole, left: np.ndarray, right: np.ndarray) -> Descent:
        pairs, products = (
            (whole.values, left.ravel(), right.ravel()),
            np.empty(left.shape, np.float32),
        )
        rows.similarities(*pairs, products.ravel())

        def backward(slopes: np.ndarray) -> None:
            rows.similarities_gradient(*pairs, slopes.astype(np.float32).ravel(), whole.gradient)

        return products, backward

    def read(self, whole: Whole, rows: np.ndarray) -> Descent:
        return whole.values[rows], functools.partial(whole.gradient.__setitem__, rows)


def draws_of(dropout: Dropout | None, step: Step) -> tuple[int, int]:
    """The key and the threshold that a kernel takes."""
    return (
        (step.key_for(dropout.use), threshold_of(dropout.rate))
        if dropout and step.training
        else (0, 0)
    )


def _convert(array: np.ndarray, count: int) -> np.ndarray:
    if array.ndim == 2:
        result = empty(-(-count // TILE), array.shape[1], TILE)
        tiles.to_tiles(array, result)
    else:
        result = empty(count, array.shape[1])
        tiles.to_rows(array, result)
    return result


@functools.lru_cache(maxsize=None)
def _waves(width: int, count: int) -> np.ndarray:
    angles = np.arange(count, dtype=np.float32)[:, None] * frequencies(width)
    return np.where(np.arange(width) % 2, np.cos(angles), np.sin(angles))
