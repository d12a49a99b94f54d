"""Groups clips into buckets of similar duration and transcript length, and batches each bucket."""

from __future__ import annotations

import itertools
import math
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np

from hvd_rasa.batching.epochs import EpochPlan

# Maps samples and labels (numbers or arrays) to a row's bytes, which also estimate its time.
RowFootprint = Callable[[Any, Any], Any]
# Each split leaves fewer ways to mix clips, so it must save this fraction of an epoch's work.
_LEAST_GAIN = 0.003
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


class Bucket(NamedTuple):
    clips: np.ndarray
    shape: Shape  # Of its largest micro-batch.
    micro_batches: int  # For a rank's share of one batch.
    static_shapes: list[Shape]  # From the narrowest.


class BucketPlan:
    def __init__(
        self,
        sizes: np.ndarray,
        footprint: RowFootprint,
        budget: float,
        ranks: int,
        per_rank: int,
        most_buckets: int,
        static: int,
    ) -> None:
        """`sizes` has each clip's samples and labels. `static` is a bucket's most shapes, or 0."""
        self._sizes, self._footprint, self._budget = sizes, footprint, budget
        self._ranks, self._batch, self._static = ranks, ranks * per_rank, static
        self.buckets = []
        for clips in self._divide(most_buckets):
            longest = sizes[clips].max(axis=0).tolist()
            micro_batches = math.ceil(per_rank / max(1, budget // footprint(*longest)))
            shape = Shape(math.ceil(per_rank / micro_batches), *longest)
            shapes = [shape._replace(samples=width) for width in self._widths(clips)]
            self.buckets.append(Bucket(clips, shape, micro_batches, shapes))
        self.buckets.sort(key=lambda bucket: bucket.shape[1:])

    def steps(self, seed: Sequence[int], rank: int, ga_steps: int = 1) -> list[list[MicroBatch]]:
        """A rank's micro-batches for each update of `ga_steps` batches. All ranks have as many."""
        batches = [self._micro_batches(*batch, rank) for batch in self._batches(seed)]
        starts = range(0, len(batches), ga_steps)
        return [list(itertools.chain(*batches[start : start + ga_steps])) for start in starts]

    def padding(self, seed: Sequence[int]) -> float:
        """The fraction of an epoch's samples that are padding or in filler rows."""
        shapes = (
            micro_batch.shape
            for batch in self._batches(seed)
            for rank in range(self._ranks)
            for micro_batch in self._micro_batches(*batch, rank)
        )
        return 1 - self._sizes[:, 0].sum() / sum(shape.rows * shape.samples for shape in shapes)

    def _batches(self, seed: Sequence[int]) -> list[tuple[Bucket, np.ndarray]]:
        random, batches = np.random.default_rng(seed), []
        for bucket in self.buckets:
            clips = random.permutation(bucket.clips)
            cuts = range(self._batch, len(clips), self._batch)
            batches += [(bucket, batch) for batch in np.split(clips, cuts)]
        return [batches[number] for number in random.permutation(len(batches))]

    def _micro_batches(self, bucket: Bucket, batch: np.ndarray, rank: int) -> list[MicroBatch]:
        """Models attend to padding, so a micro-batch is padded like its whole batch if it fits."""
        sizes, micro_batches = self._sizes[batch], []
        filler, width = int(batch[sizes[:, 0].argmin()]), int(sizes[:, 0].max())
        plan = EpochPlan(rank, self._ranks, self._batch, bucket.micro_batches, even=True)
        for indices in plan.step(sizes[:, 0]):
            clips = batch[indices]
            rows = clips if len(clips) else [filler]
            own_width, labels = self._sizes[rows].max(axis=0).tolist()
            fits = len(rows) * self._footprint(width, labels) <= self._budget
            shape = Shape(len(rows), width if fits else own_width, labels)
            if self._static:
                shape = next(x for x in bucket.static_shapes if x.samples >= width)
            micro_batches.append(MicroBatch(clips, shape, filler, min(width, shape.samples)))
        return micro_batches

    def _widths(self, clips: np.ndarray) -> list[int]:
        """Static widths that are each the narrowest for about as many of a bucket's batches."""
        widths: list[int] = []
        for number in range(self._static, 0, -1):
            share = (number / self._static) ** (1 / self._batch)
            width = math.ceil(np.quantile(self._sizes[clips, 0], share))
            if not widths or width <= _NARROWER * widths[0]:
                widths.insert(0, width)
        return widths

    def _divide(self, most: int) -> list[np.ndarray]:
        """Greedily makes the split that saves the most. Only one bucket has a short batch."""
        groups = [np.arange(len(self._sizes))]
        cuts = [self._best_cut(groups[0])]
        least = _LEAST_GAIN * self._footprint(*self._sizes.T).sum()
        while len(groups) < most:
            best = int(np.argmax([gain for gain, _ in cuts]))
            gain, halves = cuts[best]
            if gain <= least:
                break
            groups[best : best + 1] = halves
            cuts[best : best + 1] = map(self._best_cut, halves)
        return groups

    def _best_cut(self, clips: np.ndarray) -> tuple[float, list[np.ndarray]]:
        whole = np.arange(self._batch, len(clips), self._batch)
        best: tuple[float, list[np.ndarray]] = (0.0, [])
        if not len(whole):
            return best
        for by in (0, 1):  # By samples, and by labels.
            ordered = clips[np.lexsort(self._sizes[clips].T[[1 - by, by]])]
            sizes = self._sizes[ordered]
            heads = self._footprint(*np.maximum.accumulate(sizes).T)
            tails = self._footprint(*np.maximum.accumulate(sizes[::-1])[::-1].T)
            after = whole * heads[whole - 1] + (len(clips) - whole) * tails[whole]
            gain = float(len(clips) * heads[-1] - after.min())
            if gain > best[0]:
                best = (gain, np.split(ordered, [whole[after.argmin()]]))
        return best
