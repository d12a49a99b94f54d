"""The weights of a model, and the few operations on them that each engine implements.

A `Tensor` is an engine's own kind of matrix, with a row for each token, turn or example. Indices
are those that `pack` made, and an index of -1 gives zeros.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, Protocol, Sequence, Tuple

import numpy as np

from hvd_rasa.batching.ragged import Sparse
from hvd_rasa.frameworks.rasa.models.inputs import Picks, Queries, Sequences

Tensor = Any
Array = Any  # NumPy's, or on a device the tensor that stands for one.
# Numbers, and a function that takes the slope of the loss for each.
Descent = Tuple[Array, Callable[[Array], None]]


@dataclass(frozen=True, eq=False)
class Weight:
    shape: tuple[int, ...]
    l2: float
    is_trainable: bool


@dataclass(frozen=True)
class Dropout:
    rate: float
    use: int  # Tells its draws from those of the others.


@dataclass(frozen=True, eq=False)
class Dense:
    kernel: Weight  # Rasa may have masked most of it.
    bias: Weight | None


@dataclass(frozen=True, eq=False)
class Table:
    """A dense layer on sparse features. A step uses few of the kernel's rows."""

    kernel: Weight
    bias: Weight
    before: Dropout | None  # Of the features' entries, which does not scale up the others.
    after: Dropout | None


@dataclass(frozen=True, eq=False)
class Lookup:
    """The rows of a sparse matrix that a step puts through a table."""

    table: Table
    matrix: Sparse
    picks: Picks


@dataclass(frozen=True)
class Norm:
    gamma: Weight
    beta: Weight
    epsilon: float


@dataclass(frozen=True)
class Attention:
    heads: int
    is_causal: bool
    dropout: Dropout | None
    reach: int  # Keys that are further from their query count as being this far.
    # Each has an embedding for every head and distance.
    relative_keys: Weight | None
    relative_values: Weight | None


@dataclass(frozen=True)
class Crf:
    name: str
    transitions: Weight
    scales_loss: bool


class Ops(Protocol):
    """Each operation knows its own gradient. Dropout is on only in training."""

    def constant(self, rows: Array) -> Tensor: ...

    def one_hot(self, indices: Array, count: int) -> Tensor: ...

    def weight(self, row: Weight) -> Tensor: ...

    def look_up(self, lookup: Any) -> Tensor:
        """Of a `Lookup`, or on a device of the entries that have been uploaded for one."""

    def dense(self, layer: Dense, x: Tensor) -> Tensor: ...

    def each_dense(self, layers: Sequence[Dense], x: Tensor) -> Sequence[Tensor]:
        """Each layer on the same rows, which a device does in one product."""

    def norm(self, layer: Norm, x: Tensor) -> Tensor: ...

    def gelu(self, x: Tensor, dropout: Dropout | None, slots: Array) -> Tensor:
        """GELU and then dropout. It may overwrite `x`."""

    def dropout(
        self, x: Tensor, dropout: Dropout | None, slots: Array, plus: Tensor = None
    ) -> Tensor: ...

    def positioned(self, x: Tensor, positions: Array) -> Tensor:
        """`x` times the root of its width, plus the sinusoidal encoding of each position."""

    def attend(
        self,
        layer: Attention,
        queries: Tensor,
        keys: Tensor,
        within: Sequences,
        only: Queries | None,
    ) -> Tensor:
        """A row of `keys` holds a key and then a value. The queries are all rows, or `only`
        some."""

    def likelihood(self, layer: Crf, logits: Tensor, tags: Array, within: Sequences) -> Tensor:
        """The log likelihood of each sequence's tags, as one column."""

    def gather(self, *sources: tuple[Tensor, Array]) -> Tensor:
        """The sum of each tensor's rows at its indices."""

    def add_up(self, x: Tensor, targets: Array, count: int) -> Tensor:
        """Adds each row to its target among `count` rows of zeros."""

    def add(self, a: Tensor, b: Tensor) -> Tensor: ...

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """Side by side."""

    def unit_length(self, x: Tensor) -> Tensor: ...

    def fixed(self, x: Tensor) -> Tensor:
        """No gradient goes back through it."""


class LossOps(Protocol):
    """For the losses, which work on the rows of the whole batch."""

    maths: Any  # NumPy, or its like for a device.

    def similarities(self, whole: Tensor, left: Array, right: Array) -> Descent:
        """The product of each pair of rows."""

    def read(self, whole: Tensor, rows: Array) -> Descent: ...

    def anywhere(self, flag: Array) -> Array:
        """Whether it is true on any of the ranks that divide this loss."""


def frequencies(width: int) -> np.ndarray:
    """Of each feature in the positional encoding. The even ones are sines, and the odd cosines."""
    return (1 / np.power(10000, np.arange(width) // 2 * 2 / np.float32(width))).astype(np.float32)
