"""Global batch -> one share for each rank -> micro-batches of similar length, under a budget."""

from __future__ import annotations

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
        """For ascending `lengths`, the bytes of the first 1, 2, 3... examples as one batch."""
        lengths = lengths.astype(np.float64)
        row = self.per_example + lengths * (self.per_padded_token + lengths * self.per_padded_pair)
        return np.arange(1, len(lengths) + 1) * row + np.cumsum(lengths) * self.per_token

    def of(self, lengths: np.ndarray) -> float:
        return float(self.of_prefixes(np.sort(lengths))[-1]) if len(lengths) else 0.0


def deal(lengths: np.ndarray, ranks: int) -> list[np.ndarray]:
    """Each rank's positions in a batch whose examples have `lengths`, shortest first.

    Dealing back and forth from the longest gives every rank nearly the same number of examples
    and of tokens, so that none waits for another.
    """
    longest_first = np.argsort(-lengths, kind="stable")
    lap, seat = np.divmod(np.arange(len(lengths)), ranks)
    rank_of = np.where(lap % 2 == 0, seat, ranks - 1 - seat)
    return [longest_first[rank_of == rank][::-1] for rank in range(ranks)]


@dataclass(frozen=True)
class MicroBatcher:
    footprint: Footprint
    budget: float
    # What one more micro-batch costs in time, as the bytes of footprint that take as long.
    overhead: float = np.inf
    # Examples longer than this go alone.
    alone_above: float = np.inf

    def split(self, lengths: np.ndarray) -> list[slice]:
        """Cuts ascending `lengths` into micro-batches. An example over the budget goes alone."""
        shared = int(np.searchsorted(lengths, self.alone_above, side="right"))
        parts, start = [], 0
        while start < shared:
            sizes = self.footprint.of_prefixes(lengths[start:shared])
            stop = start + max(1, int(np.searchsorted(sizes, self.budget, side="right")))
            parts += self._split_padding(lengths, start, stop)
            start = stop
        return parts + [slice(index, index + 1) for index in range(shared, len(lengths))]

    def _split_padding(self, lengths: np.ndarray, start: int, stop: int) -> list[slice]:
        """Cuts where that saves the most padding, for as long as it pays for the extra pass."""
        part = lengths[start:stop]
        heads = self.footprint.of_prefixes(part)
        if len(part) > 1 and heads[-1] > self.overhead:
            padded = self.footprint.of(part[-1:]) - part[-1] * self.footprint.per_token
            unsplit = np.arange(1, len(part) + 1) * padded
            saved = unsplit + np.cumsum(part) * self.footprint.per_token - heads
            # One of the two parts is encoded twice, which adds a third to its cost.
            gain = (saved - np.minimum(heads, heads[-1] - heads - saved) / 3)[:-1]
            if gain.max() > self.overhead:
                cut = start + int(gain.argmax()) + 1
                return self._split_padding(lengths, start, cut) + self._split_padding(
                    lengths, cut, stop
                )
        return [slice(start, stop)]


def plan_step(
    lengths: np.ndarray, rank: int, ranks: int, batcher: MicroBatcher
) -> list[np.ndarray]:
    """One rank's micro-batches, as positions in the global batch. There may be none."""
    share = deal(lengths, ranks)[rank]
    return [share[part] for part in batcher.split(lengths[share])]


def outlier_length(lengths: np.ndarray, footprint: Footprint, budget: float) -> int:
    """The greatest length that may share a micro-batch.

    Longer examples would multiply the padding of the others, or leave no room for a second.
    """
    usual = max(64, 4 * int(np.percentile(lengths, 95)))
    sharing = [
        int(length)
        for length in np.unique(lengths)
        if length <= usual and footprint.of(np.array([length, length])) <= budget
    ]
    return max(sharing, default=0)
