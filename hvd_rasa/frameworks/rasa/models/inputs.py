"""A data set's features as flat matrices, and the indices that pick a micro-batch from them.

Nothing is padded: sequences lie end to end. Every row has a *slot*, which is its number in the
whole batch. Random draws depend on slots alone, so it does not matter how a batch is divided.
An index of -1 stands for no row.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterable, NamedTuple, Union

import numpy as np

from hvd_rasa.batching.ragged import Spans, Sparse
from hvd_rasa.kernels.draws import SECOND, mixed

Matrix = Union[Sparse, np.ndarray]


class Size(int):
    """A number of rows. A compiled step makes room for more."""


@dataclass(frozen=True)
class Attribute:
    """The features of the distinct texts, intents or the like, which are called its items."""

    items: np.ndarray  # That of each example or turn, or -1.
    tokens: Spans  # Each item's rows in the matrices `by_token`.
    by_token: list[Matrix]
    by_sentence: list[Matrix]  # These have a row for each item.
    # Equal tokens have equal numbers. Only a masked language model needs that.
    identities: np.ndarray | None = None


class Step(NamedTuple):
    examples: np.ndarray  # The whole batch.
    key: int  # Of 24 bits, which a float holds exactly.
    training: bool

    @classmethod
    def of(cls, examples: np.ndarray, seed: int, number: int, training: bool) -> Step:
        return cls(examples, mixed(mixed(seed) + 2 * number + training) >> 8, training)

    def key_for(self, use: int) -> int:
        return (self.key + use * SECOND) & 0xFFFFFFFF


class Picks(NamedTuple):
    whole: np.ndarray  # What is in each slot of the whole batch.
    own: np.ndarray  # The slots of this micro-batch.

    @property
    def chosen(self) -> np.ndarray:
        return self.whole[self.own]

    def parts(self, spans: Spans) -> Picks:
        """Goes from texts to their tokens, for example."""
        return Picks(
            spans.elements(self.whole), Spans.of(spans.sizes[self.whole]).elements(self.own)
        )

    def where(self, is_wanted: np.ndarray) -> tuple[Picks, np.ndarray]:
        """Numbers the wanted slots afresh. Also gives each own row's place in the result."""
        mine = is_wanted[self.own]
        own = (is_wanted.cumsum() - 1)[self.own[mine]]
        return Picks(self.whole[is_wanted], own), np.where(mine, mine.cumsum() - 1, -1)


def share_of_labels(count: int, step: Step, own: np.ndarray) -> np.ndarray:
    """Every step encodes all labels, to draw negatives from. Each goes with one of the examples."""
    is_own = np.zeros(len(step.examples), bool)
    is_own[own] = True
    return np.flatnonzero(is_own[np.arange(count) * len(is_own) // count])


class Sequences(NamedTuple):
    starts: np.ndarray
    lengths: np.ndarray
    visible: np.ndarray  # How many of each sequence's first rows the others attend to.
    longest: Size
    # For each row:
    owners: np.ndarray
    positions: np.ndarray
    slots: np.ndarray

    @classmethod
    def of(cls, lengths: np.ndarray, own: np.ndarray) -> Sequences:
        """`lengths` are those of the whole batch."""
        sizes = lengths[own]
        starts, owners = sizes.cumsum() - sizes, np.arange(len(own)).repeat(sizes)
        positions = np.arange(len(owners)) - starts[owners]
        slots = (lengths.cumsum() - lengths)[own][owners] + positions
        return cls(starts, sizes, sizes, Size(sizes.max(initial=0)), owners, positions, slots)

    def at(self, positions: np.ndarray) -> Queries:
        rows = self.starts + positions
        return Queries(rows, positions, self.slots[rows])


class Queries(NamedTuple):
    """One row of each sequence."""

    rows: np.ndarray
    positions: np.ndarray
    slots: np.ndarray


def leaves(packed: Iterable[object]) -> list[object]:
    """All that is in nested tuples and lists."""
    found = []
    for member in packed:
        found += leaves(member) if isinstance(member, (tuple, list)) else [member]
    return found
