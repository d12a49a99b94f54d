"""Runs a batch forward and backward through the stages, with gradient accumulation on each."""

from __future__ import annotations

import contextlib
import itertools
import time
from operator import itemgetter
from typing import Any, Callable, Iterator, NamedTuple, Optional, Sequence

import numpy as np
import tensorflow as tf

from hvd_rasa.cluster.devices.allocator import return_freed_memory
from hvd_rasa.cluster.ranks import world
from hvd_rasa.data_parallel.randomness import key_of
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.pipeline.engine.grid import Grid, Links
from hvd_rasa.pipeline.engine.schedules import (
    BACKWARD,
    FORWARD,
    WEIGHTS,
    Pass,
    Schedule,
    micro_batches,
)
from hvd_rasa.pipeline.engine.stage import Backward, Outputs, Stage, Tensors, convert_each

Arrays = Sequence[Optional[np.ndarray]]
# Called on the last stage with each micro-batch's targets and outputs.
Observer = Callable[[Tensors, Tensors], object]


class GlobalBatch(NamedTuple):
    inputs: Arrays  # Each array has a row for each example.
    targets: Arrays = ()

    @property
    def rows(self) -> int:
        return len(next(x for x in self.inputs if x is not None))


class StageInputs(NamedTuple):
    """What one rank needs of a batch. Only first stages get inputs, and last stages targets."""

    rows: int  # Of the whole batch.
    micro_batches: list[tuple[int, GlobalBatch]]  # Each with its number of rows.


class Totals(NamedTuple):
    loss: float = 0.0
    weight: float = 0.0
    aux_loss: float = 0.0
    terms: Sequence[float] = ()

    @property
    def mean(self) -> float:
        return (self.loss / self.weight if self.weight else 0.0) + self.aux_loss


class Executor:
    def __init__(self, grid: Grid, stage: Stage, micro_batches: int, seed: int) -> None:
        self._grid, self.stage, self._micro_batches, self.seed = grid, stage, micro_batches, seed
        self._links = Links(grid.chain)
        self.timeline: list[tuple[Pass, float, float]] = []  # The last batch's start and end times.
        self._put_off: dict[int, Callable[[], object]] = {}  # Weights' gradients, by micro-batch.

    def scatter(self, batch: GlobalBatch | None) -> StageInputs | None:
        """Scatters rank 0's batch. If each rank read its own, targets might not match inputs."""
        world().barrier("taking a pipeline's batch")
        receivers = range(world().size) if world().rank == 0 else ()
        shares = [self._share(batch, rank) if batch else None for rank in receivers]
        return self._grid.everyone.scatter(shares)

    def train(
        self, share: StageInputs, step: int, schedule: Schedule, recompute: bool, **options: Any
    ) -> Totals:
        """Adds the gradient of `loss_weight * loss + aux_weight * aux_loss` to the stage's sums."""
        turns = schedule(self._grid.stage, self._grid.stages, len(share.micro_batches))
        if not recompute:
            return self._run(share, step, turns, **options)
        # Recomputing implies that memory is short, and the update reuses freed activations badly.
        return_freed_memory()
        totals = self._run(share, step, turns, recompute, **options)
        return_freed_memory()
        return totals

    def infer(self, share: StageInputs, observe: Observer | None = None) -> Totals:
        return self._run(share, None, _forward_only(share), observe=observe)

    def dry_run(self, share: StageInputs, step: int, observe: Observer | None = None) -> Totals:
        """The totals that `train` will find. It changes nothing."""
        restore = self.stage.saved_state()
        totals = self._run(share, step, _forward_only(share), recompute=True, observe=observe)
        restore()
        return totals

    def _share(self, batch: GlobalBatch, rank: int) -> StageInputs:
        replica, stage = divmod(rank, self._grid.stages)
        inputs = batch.inputs if stage == 0 else ()
        targets = batch.targets if stage == self._grid.stages - 1 else ()
        share = StageInputs(batch.rows, [])
        for rows in micro_batches(batch.rows, replica, self._grid.replicas, self._micro_batches):
            cut = (convert_each(itemgetter(rows), arrays) for arrays in (inputs, targets))
            share.micro_batches.append((rows.stop - rows.start, GlobalBatch(*cut)))
        return share

    def _run(
        self,
        share: StageInputs,
        step: int | None,
        turns: Sequence[Pass],
        recompute: bool = False,
        loss_weight: float = 1.0,
        aux_weight: float = 0.0,
        observe: Observer | None = None,
    ) -> Totals:
        grid, figures, factors, terms = self._grid, [], [], []
        waiting: dict[int, Backward] = {}
        splits = any(turn.kind == WEIGHTS for turn in turns)
        self.timeline = []
        for turn, following in zip(turns, [*turns[1:], None]):
            rows, micro_batch = share.micro_batches[turn.part]
            if turn.kind == WEIGHTS:
                self._finish(turn.part)
                continue
            if turn.kind == BACKWARD:
                weights = [loss_weight, aux_weight * rows / share.rows]
                self._backward(turn, waiting.pop(turn.part), weights, splits)
                continue
            keep = not recompute or (grid.is_last and following == Pass(BACKWARD, turn.part))
            targets = convert_each(tf.constant, micro_batch.targets)
            outputs = self._forward(turn, micro_batch, targets, step, keep, waiting)
            figures += [outputs.loss, outputs.weight, outputs.aux_loss]
            factors += [1, 1, rows / share.rows]
            terms.append(outputs.terms)
            if grid.is_last and observe:
                observe(targets, outputs.tensors)
        self._links.flush()
        # One download serves all micro-batches, so that none waits for the one before it.
        totals = (tf.stack(figures).numpy() * np.array(factors)).reshape(-1, 3).sum(axis=0)
        own_terms = tf.stack(terms).numpy().tolist() if grid.is_last else []
        by_rank, all_terms = zip(*world().allgather("adding up losses", (totals, own_terms)))
        loss, weight, aux_loss = np.sum(by_rank, axis=0).tolist()
        return Totals(loss, weight, aux_loss, list(map(sum, zip(*itertools.chain(*all_terms)))))

    def _forward(
        self,
        turn: Pass,
        micro_batch: GlobalBatch,
        targets: Tensors,
        step: int | None,
        keep: bool,
        waiting: dict[int, Backward],
    ) -> Outputs:
        grid = self._grid
        if grid.is_first:
            inputs = convert_each(tf.constant, micro_batch.inputs)
        else:
            inputs = self._receive(grid.stage - 1)
        key = tf.constant(key_of(self.seed, step or 0, world().rank, turn.part))
        with self._timed(turn):
            if step is None:
                outputs = self.stage.infer(inputs, targets, key)
            else:
                outputs, waiting[turn.part] = self.stage.forward(inputs, targets, key, keep)
        if not grid.is_last:
            if any(x is not None and x.dtype == tf.string for x in outputs.tensors):
                raise HvdRasaError(f"Stage {grid.stage} ends in strings, which cannot be sent.")
            self._links.send(outputs.tensors, grid.stage + 1)
        return outputs

    def _backward(self, turn: Pass, backward: Backward, weights: list[float], split: bool) -> None:
        grid = self._grid
        seeds = [tf.constant(weight, tf.float32) for weight in weights]
        seeds += [] if grid.is_last else self._receive(grid.stage + 1)
        with self._timed(turn):
            downstream, rest = backward(seeds, split)
        if rest:
            self._put_off[turn.part] = rest
        if not grid.is_first:
            self._links.send(downstream, grid.stage - 1)

    def _receive(self, stage: int) -> list[tf.Tensor | None]:
        """Fills a wait with what was put off. That keeps its order, so the sums do not vary."""
        while self._put_off and not self._links.has_arrived(stage):
            self._finish(min(self._put_off))
        return self._links.receive(stage)

    def _finish(self, part: int) -> None:
        if part in self._put_off:
            with self._timed(Pass(WEIGHTS, part)):
                self._put_off.pop(part)()

    @contextlib.contextmanager
    def _timed(self, turn: Pass) -> Iterator[None]:
        start = time.time()
        yield
        self.timeline.append((turn, start, time.time()))


def _forward_only(share: StageInputs) -> list[Pass]:
    return [Pass(FORWARD, number) for number in range(len(share.micro_batches))]
