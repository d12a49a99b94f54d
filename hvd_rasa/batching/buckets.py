"""Plans an epoch of clips: random batches, each rank's micro-batches of them, and their padding.

With buckets, an update keeps its clips, but they are sorted by duration before they are cut into
batches. Drawing a whole update from one bucket saves more padding, but gives a far worse model.
"""

from __future__ import annotations

import math
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np

from hvd_rasa.batching.plan import EpochPlan

# Maps samples and labels (numbers or arrays) to a row's bytes, which also estimate its time.
RowFootprint = Callable[[Any, Any], Any]
Update = Sequence[np.ndarray]  # The batches of all ranks' clips that are accumulated.
# More buckets than this cost more in passes than they save, and batch norm needs a few clips.
_MOST_BUCKETS, _FEWEST_CLIPS = 3, 4
# One update in so many is not sorted. A model that never sees padding fails on padded batches.
_UNSORTED_EVERY = 4
# Each static width takes time to compile, so it must be at most this fraction of the next.
_NARROWER = 0.85


class Shape(NamedTuple):
    rows: int
    samples: int
    labels: int


class MicroBatch(NamedTuple):
    clips: np.ndarray  # There may be none.
    shape: Shape
    filler: int  # The clip that pads the remaining rows, with zero weight.
    width: int  # The samples that stock pads to. A static shape may have room for more.


class BucketPlan:
    def __init__(
        self,
        sizes: np.ndarray,
        footprint: RowFootprint,
        budget: float,
        ranks: int,
        per_rank: int,
        ga_steps: int = 1,
        buckets: int = 1,
        static: int = 0,
    ) -> None:
        """`sizes` has each clip's samples and labels. `static` is the most shapes, or 0 for any."""
        self._sizes, self._footprint, self._budget = sizes, footprint, budget
        self._ranks, self._batch, self._ga_steps = ranks, ranks * per_rank, ga_steps
        wanted = math.ceil(per_rank * ga_steps / min(buckets, _MOST_BUCKETS))
        self._share = min(per_rank, max(wanted, math.ceil(_FEWEST_CLIPS / ranks)))
        batches = math.ceil(per_rank * ga_steps / self._share)
        self.buckets = batches if buckets > 1 else 1
        longest = sizes.max(axis=0).tolist()
        self._parts = math.ceil(self._share / max(1, budget // footprint(*longest)))
        self.micro_batches = batches * self._parts  # The most that a rank has in an update.
        self.shape = Shape(math.ceil(self._share / self._parts), *longest)  # The largest.
        widths = self._widths(static * min(self.buckets, _MOST_BUCKETS))
        self.static_shapes = [self.shape._replace(samples=width) for width in widths]

    def updates(self, seed: Sequence[int]) -> list[Update]:
        random = np.random.default_rng(seed)
        batches = _cut(random.permutation(len(self._sizes)), self._batch)
        shuffled = [batches[number] for number in random.permutation(len(batches))]
        return _cut(shuffled, self._ga_steps)

    def updates_of(self, clips: np.ndarray) -> list[Update]:
        """Of these clips, in their order."""
        return _cut(_cut(clips, self._batch), self._ga_steps)

    def steps(self, updates: Sequence[Update], rank: int) -> list[list[MicroBatch]]:
        """A rank's micro-batches for each update. All ranks have as many."""
        return [
            [part for batch in batches for part in self._micro_batches(batch, rank)]
            for batches in self._bucketed(updates)
        ]

    def padding(self, seed: Sequence[int]) -> float:
        """The fraction of an epoch's samples that are padding or in filler rows."""
        updates = self.updates(seed)
        steps = (step for rank in range(self._ranks) for step in self.steps(updates, rank))
        room = sum(part.shape.rows * part.shape.samples for step in steps for part in step)
        return 1 - self._sizes[:, 0].sum() / room

    def _bucketed(self, updates: Sequence[Update]) -> Sequence[Update]:
        def cut(number: int, update: Update) -> Update:
            clips = np.concatenate(update)
            if number % _UNSORTED_EVERY:
                clips = clips[np.argsort(self._sizes[clips, 0], kind="stable")]
            return _cut(clips, self._ranks * self._share)

        return updates if self.buckets == 1 else [cut(*each) for each in enumerate(updates, 1)]

    def _micro_batches(self, batch: np.ndarray, rank: int) -> list[MicroBatch]:
        """Models attend to padding, so a micro-batch is padded like its whole batch if it fits."""
        sizes, micro_batches = self._sizes[batch], []
        filler, width = int(batch[sizes[:, 0].argmin()]), int(sizes[:, 0].max())
        plan = EpochPlan(rank, self._ranks, len(batch), self._parts, even=True)
        for indices in plan.step(sizes[:, 0]):
            clips = batch[indices]
            rows = clips if len(clips) else [filler]
            own_width, labels = self._sizes[rows].max(axis=0).tolist()
            fits = len(rows) * self._footprint(width, labels) <= self._budget
            shape = Shape(len(rows), width if fits else own_width, labels)
            shape = next((x for x in self.static_shapes if x.samples >= width), shape)
            micro_batches.append(MicroBatch(clips, shape, filler, min(width, shape.samples)))
        return micro_batches

    def _widths(self, most: int) -> list[int]:
        """Static widths that are each the narrowest for about as many batches."""
        updates = self._bucketed(self.updates([0])) if most else []
        needed = [self._sizes[batch, 0].max() for update in updates for batch in update]
        widths: list[int] = []
        for number in range(most, 0, -1):
            width = math.ceil(np.quantile(needed, number / most))
            if not widths or width <= _NARROWER * widths[0]:
                widths.insert(0, width)
        return widths


def _cut(members: Any, size: int) -> list[Any]:
    return [members[start : start + size] for start in range(0, len(members), size)]
