"""Divides an epoch into global batches, each among ranks, and each share into micro-batches."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Footprint:
    """The memory of a micro-batch, in bytes. A token is any unit of an example's length."""

    per_example: float = 0
    per_token: float = 0
    per_padded_token: float = 0
    per_padded_pair: float = 0  # Attention: every position against every other.

    def of_prefixes(self, lengths: np.ndarray) -> np.ndarray:
        """Returns the bytes of the first 1, 2, 3... of the ascending `lengths` as one batch."""
        lengths = lengths.astype(np.float64)
        row = self.per_example + lengths * (self.per_padded_token + lengths * self.per_padded_pair)
        return np.arange(1, len(lengths) + 1) * row + np.cumsum(lengths) * self.per_token

    def of(self, lengths: np.ndarray) -> float:
        return float(self.of_prefixes(np.sort(lengths))[-1]) if len(lengths) else 0.0


def deal(lengths: np.ndarray, rank: int, ranks: int) -> np.ndarray:
    """Returns a rank's positions in a batch whose examples have `lengths`, shortest first.

    Dealing in snake order from the longest gives every rank nearly the same number of examples
    and of tokens, so that none waits for another.
    """
    longest_first = (-lengths).argsort(kind="stable")
    seats = np.arange(len(lengths)) % (2 * ranks)
    return longest_first[(seats == rank) | (seats == 2 * ranks - 1 - rank)][::-1].copy()


@dataclass(frozen=True)
class MicroBatcher:
    footprint: Footprint
    budget: float
    # The fixed time that a micro-batch costs, as the footprint in bytes that takes as long to run.
    overhead: float = np.inf
    # Examples longer than this go alone.
    alone_above: float = np.inf

    def split(self, lengths: np.ndarray) -> list[slice]:
        """Cuts ascending `lengths` into micro-batches. An example over the budget goes alone."""
        shared = int(lengths.searchsorted(self.alone_above, side="right"))
        slices, start = [], 0
        while start < shared:
            sizes = self.footprint.of_prefixes(lengths[start:shared])
            stop = start + max(1, int(sizes.searchsorted(self.budget, side="right")))
            slices += self._split_padding(lengths, start, stop)
            start = stop
        return slices + [slice(index, index + 1) for index in range(shared, len(lengths))]

    def _split_padding(self, lengths: np.ndarray, start: int, stop: int) -> list[slice]:
        """Cuts recursively where most padding is saved, while that pays for a micro-batch."""
        if not (self.footprint.per_padded_token or self.footprint.per_padded_pair):
            return [slice(start, stop)]
        own = lengths[start:stop]
        heads = self.footprint.of_prefixes(own)
        if len(own) > 1 and heads[-1] > self.overhead:
            padded = self.footprint.of(own[-1:]) - own[-1] * self.footprint.per_token
            unsplit = np.arange(1, len(own) + 1) * padded
            saved = unsplit + np.cumsum(own) * self.footprint.per_token - heads
            # Gradient caching repeats one half's forward pass, which adds a third to its cost.
            gain = (saved - np.minimum(heads, heads[-1] - heads - saved) / 3)[:-1]
            if gain.max() > self.overhead:
                cut = start + int(gain.argmax()) + 1
                shorter = self._split_padding(lengths, start, cut)
                return shorter + self._split_padding(lengths, cut, stop)
        return [slice(start, stop)]


def plan_step(
    lengths: np.ndarray, rank: int, ranks: int, batcher: MicroBatcher
) -> list[np.ndarray]:
    """Returns one rank's micro-batches, as positions in the global batch. There may be none."""
    share = deal(lengths, rank, ranks)
    return [share[span] for span in batcher.split(lengths[share])]


def outlier_length(lengths: np.ndarray, footprint: Footprint, budget: float) -> int:
    """Returns the greatest length of an example that may share a micro-batch with others.

    Longer examples would multiply the padding of the others, or leave no room for a second.
    """
    usual = max(64, 4 * int(np.percentile(lengths, 95)))
    candidates = np.unique(lengths[lengths <= usual])
    return max((int(n) for n in candidates if footprint.of(np.array([n, n])) <= budget), default=0)


@dataclass(frozen=True)
class EpochPlan:
    rank: int
    ranks: int
    global_batch_size: int
    micro_batches: int = 1
    # Keeps the empty micro-batches of a short last global batch, so that all ranks have as many.
    even: bool = False
    # Gives each rank a run of the global batch, whatever the lengths.
    consecutive: bool = False

    def step(self, lengths: np.ndarray) -> list[np.ndarray]:
        """Returns this rank's micro-batches of similar lengths, as positions in a global batch."""
        if self.consecutive:
            shares = np.array_split(np.arange(len(lengths)), self.ranks)
        else:
            shares = [deal(lengths, rank, self.ranks) for rank in range(self.ranks)]
        micro_batches = np.array_split(shares[self.rank], self.micro_batches)
        if self.even:  # One that is empty on all ranks would give batch norm no statistics.
            return micro_batches[: math.ceil(len(lengths) / self.ranks)]
        return [positions for positions in micro_batches if len(positions)]

    def epoch(self, order: np.ndarray, lengths: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """Pairs each of this rank's micro-batches with its global batch, which comes first."""
        size = self.global_batch_size
        batches = (order[start : start + size] for start in range(0, len(order), size))
        return [(batch, batch[own]) for batch in batches for own in self.step(lengths[batch])]

    def count(self, examples: int) -> int:
        """Counts this rank's micro-batches in an epoch, whatever the order and the lengths."""
        whole, rest = divmod(examples, self.global_batch_size)
        return whole * self.micro_batches + (len(self.step(np.zeros(rest))) if rest else 0)


def shuffled(examples: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(examples)
