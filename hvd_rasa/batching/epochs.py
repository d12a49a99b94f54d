"""Plans an epoch of fixed-size global batches, with a fixed number of micro-batches per rank."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from hvd_rasa.batching.plan import deal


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
