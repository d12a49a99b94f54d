"""Runs a Keras pipeline's batches on the engine. The first batch builds the stages."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from pathlib import Path
from typing import Any, Callable, ContextManager, Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from hvd_rasa.cluster.devices.allocator import mapping_large_blocks
from hvd_rasa.cluster.ranks import world
from hvd_rasa.compat import keras
from hvd_rasa.compat.layers import with_attachments
from hvd_rasa.compat.optimizers import rate_variable
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.pipeline.batches import ClassWeights, KerasBatch
from hvd_rasa.pipeline.engine import variables
from hvd_rasa.pipeline.engine.executor import GlobalBatch, Observer, StageInputs, Totals
from hvd_rasa.pipeline.engine.grid import Grid
from hvd_rasa.pipeline.engine.schedules import SCHEDULES, micro_batches
from hvd_rasa.pipeline.engine.stage import Tensors, convert_each
from hvd_rasa.pipeline.graph import Graph
from hvd_rasa.pipeline.objective import Metrics, Objective, whole_batch
from hvd_rasa.pipeline.partition import Partition, PipelineOptions, Sizes
from hvd_rasa.pipeline.updater import LossScale, StageUpdater
from hvd_rasa.snapshots.store import Archive, write_archive


class Runner:
    """All methods are collectives, and only rank 0's batches are used."""

    def __init__(self, graph: Graph, grid: Grid, options: PipelineOptions) -> None:
        self.graph, self.grid, self._options = graph, grid, options
        self.optimizer: keras.optimizers.Optimizer = None
        self.updater: Any = None
        self.steps = 0
        self.loaded: object = None  # On rank 0, the metadata of the last checkpoint that was given.
        self._partition: Partition | None = None
        self._checkpoint_to_load: str | Path | None = None
        self._counts_rows = False

    @property
    def is_built(self) -> bool:
        return self._partition is not None

    @property
    def partition(self) -> Partition:
        if self._partition is None:
            raise HvdRasaError("The pipeline has no weights until it has seen a batch.")
        return self._partition

    def compile(
        self,
        optimizer: keras.optimizers.Optimizer,
        scale: LossScale,
        objective: Objective,
        metrics: Metrics,
    ) -> None:
        self.optimizer, self.scale = optimizer, scale
        self.objective, self.metrics = objective, metrics

    def build(self, batches: Iterator[KerasBatch], sizes: Sizes = None) -> Iterator[KerasBatch]:
        """Builds the stages if need be, by the first of the batches. Returns them all."""
        first = next(batches, None)
        if world().rank == 0 and first is None:
            raise HvdRasaError("The data has no batches left. A generator can be read only once.")
        with self._sparing_memory():
            if self._partition is None:
                x = self.graph.arrange(first[0]) if first else []
                self._partition = Partition(self.graph, self.grid, self._options, x, sizes)
            self._prepare_training()
        path, self._checkpoint_to_load = self._checkpoint_to_load, None
        if path:
            self.load(path)
        return itertools.chain([first] if first else [], batches)

    def shares(
        self,
        batches: Iterator[KerasBatch],
        class_weights: ClassWeights | None = None,
        with_targets: bool = True,
    ) -> Iterator[StageInputs]:
        """This rank's share of each of the batches that `build` has returned."""
        flat = (self._flat(batch, class_weights, with_targets) for batch in batches)
        return iter(lambda: self.partition.engine.scatter(next(flat, None)), None)

    def train(self, share: StageInputs) -> None:
        engine, options, whole = self.partition.engine, self._options, None
        factor = loss_weight = self.scale.factor(share.rows)
        if not self.objective.adds_up:
            dry_run = functools.partial(engine.dry_run, step=self.steps)
            whole, with_slopes, of_weights = self._on_whole_batch(
                share, dry_run, factor * share.rows
            )
        if whole and not self.objective.adds_up:
            engine.stage.require_repeatable()
            self.updater.add_gradients(of_weights)
            share, loss_weight, weight = with_slopes, 1.0, whole.weight
        else:
            whole, weight = None, self._expected_weight(share)
        self.updater.begin()
        totals = engine.train(
            share,
            self.steps,
            SCHEDULES[options.schedule],
            options.recompute,
            loss_weight=loss_weight,
            aux_weight=factor * weight,
            observe=self.metrics.observe,
        )
        totals = whole or totals
        self._record_loss(share, totals, self.updater.add_penalty(factor * totals.weight))
        with self._sparing_memory():
            self.updater.update(factor * totals.weight, totals.mean)
        self.steps += 1

    def evaluate(self, batches: Iterator[KerasBatch]) -> dict[str, Any]:
        self.metrics.reset()
        for share in self.shares(self.build(batches)):
            infer, observe = self.partition.engine.infer, self.metrics.observe
            if self.objective.adds_up:
                totals = infer(share, observe)
            else:
                totals = self._on_whole_batch(share, infer, 1.0, observe)[0]
            penalty = float(self.partition.span.penalty()) / self.grid.replicas
            self._record_loss(share, totals, penalty)
        return self.metrics.logs()

    def predict(self, batches: Iterator[KerasBatch]) -> Any:
        found: list[list[np.ndarray]] = []
        mine: list[list[np.ndarray]] = []

        def keep(targets: Tensors, tensors: Sequence[tf.Tensor]) -> None:
            mine.append([x.numpy() for x in tensors[: len(tensors) // 3]])

        for share in self.shares(self.build(batches), with_targets=False):
            self.partition.engine.infer(share, keep)
            found += itertools.chain(*world().allgather("predicting", list(mine)))
            mine.clear()
        arrays = list(map(_pad_and_concatenate, zip(*found)))
        outputs = tf.nest.pack_sequence_as(self.partition.outputs, arrays)
        return outputs[0] if self.graph.model is None else self.graph.ports.pack(outputs)

    def capture(self) -> tuple[dict[str, object], Iterator[tuple[str, np.ndarray]]]:
        """The metadata and the arrays of a checkpoint. All ranks must exhaust the arrays."""
        metadata = {"steps": self.steps, "seed": self.partition.engine.seed}
        scale = {"loss_scale": self.scale.state} if self.updater and self.scale.state else {}
        return {**metadata, **scale}, variables.collect(self.grid.everyone, self._variables())

    def restore(self, metadata: Mapping[str, object] | None, read: variables.Reader | None) -> None:
        """Only rank 0's arguments count."""
        variables.distribute(self.grid.everyone, self._variables(), read)
        shared = world().broadcast("loading a checkpoint", metadata)
        self.steps, self.partition.engine.seed = shared["steps"], shared["seed"]
        if self.updater and self.scale.state:
            self.scale.state = shared.get("loss_scale", self.scale.state)

    def save(self, path: str | Path) -> None:
        metadata, arrays = self.capture()
        if world().rank == 0:
            write_archive(path, metadata, arrays)
        else:
            list(arrays)
        world().barrier("saving a checkpoint")

    def load(self, path: str | Path) -> None:
        archive = Archive(path) if world().rank == 0 else None
        self.loaded = archive and archive.metadata
        if self._partition is None:
            self._checkpoint_to_load = path
            self.steps = world().broadcast("loading", archive and archive.metadata["steps"])
        elif archive:
            read = variables.reader(str(path), archive.names, archive.__getitem__)
            self.restore(archive.metadata, read)
        else:
            self.restore(None, None)

    def shared_variables(self) -> dict[str, tf.Variable]:
        """The variables that a callback may change, by names that are the same on all ranks."""
        rate = rate_variable(self.optimizer)
        return self._variables() if rate is None else {**self._variables(), "rate": rate}

    def _sparing_memory(self) -> ContextManager[None]:
        """Recomputing implies that memory is short. The passes would be too slow with this."""
        return mapping_large_blocks() if self._options.recompute else contextlib.nullcontext()

    def _on_whole_batch(
        self,
        share: StageInputs,
        forward: Callable[..., Totals],
        scale: float,
        observe: Observer | None = None,
    ) -> tuple[Totals, StageInputs, dict[str, tf.Tensor]]:
        """The totals of the whole batch's losses, and the share with `scale` times their slopes.

        Last come the slopes for the weights that a loss reads itself.
        """
        grid, objective, count = self.grid, self.objective, len(self.graph.outputs)
        seen: list[Tensors] = []

        def with_slopes(slopes: Tensors) -> StageInputs:
            most, parts = self._options.micro_batches, []
            runs = micro_batches(share.rows, grid.replica, grid.replicas, most)
            for run, (rows, (inputs, targets)) in zip(runs, share.micro_batches):
                own = convert_each(operator.itemgetter(run), slopes) if targets else []
                parts.append((rows, GlobalBatch(inputs, [*targets, *own])))
            return StageInputs(share.rows, parts)

        def keep(targets: Tensors, tensors: Tensors) -> None:
            seen.append(convert_each(np.asarray, [*targets[: 2 * count], *tensors]))
            if observe:
                observe(targets, tensors)

        slopes: Tensors = [None] * 3 * count
        of_weights: dict[str, tf.Tensor] = {}
        totals, terms = forward(with_slopes(slopes), observe=keep), None
        if grid.is_last:
            whole = whole_batch(sum(grid.peers.allgather("gathering outputs", seen), []))
            targets, tensors = whole[: 2 * count], whole[2 * count :]
            terms, slopes, of_weights = objective.of_whole_batch(targets, tensors, scale)
            self.partition.span.require_own(of_weights)
        mine, last = (terms, objective.adds_up), world().size - 1
        terms, objective.adds_up = world().broadcast("sharing the losses", mine, last)
        loss = objective.logs(terms)["loss"] * share.rows
        return Totals(loss, share.rows, totals.aux_loss, terms), with_slopes(slopes), of_weights

    def _expected_weight(self, share: StageInputs) -> float:
        """What the gradients' sums will be divided by, if something needs that beforehand.

        `add_loss` terms are means already, and several losses each have their own count. Unless
        the counts are known to be the rows, a forward-only run finds them.
        """
        if self._counts_rows or not (self.partition.has_aux_losses or self.objective.has_several):
            return share.rows
        totals = self.partition.engine.dry_run(share, self.steps)
        self.objective.expect(totals.terms, share.rows)
        self._counts_rows = all(world().allgather("counting", self.objective.counts_rows))
        return totals.weight

    def _prepare_training(self) -> None:
        partition = self.partition
        if self.optimizer is not None and self.updater is None:
            partition.objective = self.objective
            span, stage = partition.span, partition.engine.stage
            self.updater = StageUpdater(self.optimizer, self.scale, span, stage, self.grid.peers)

    def _variables(self) -> dict[str, tf.Variable]:
        self._prepare_training()
        slots = self.updater.slots if self.updater else {}
        return {
            **{f"weights/{name}": weight for name, weight in self.partition.span.weights.items()},
            **{f"optimizer/{name}": slot for name, slot in slots.items()},
        }

    def _record_loss(self, share: StageInputs, totals: Totals, own_penalty: float) -> None:
        penalty = sum(world().allgather("adding up penalties", own_penalty))
        losses = self.objective.logs(totals.terms)
        losses["loss"] += totals.aux_loss + penalty
        self.metrics.end_batch(losses, share.rows)

    def _flat(
        self, batch: KerasBatch, by_class: ClassWeights | None, with_targets: bool
    ) -> GlobalBatch:
        x, y, sample_weight = batch
        inputs = with_attachments(self.graph.arrange(x))
        if not with_targets:
            return GlobalBatch(inputs)
        if y is None:
            raise HvdRasaError("Training and evaluating need targets: give batches of (x, y).")
        targets = self.objective.arrange(y, sample_weight)
        if by_class:
            targets[1] = by_class.times(targets[1], targets[0], self.partition.output_rank)
        return GlobalBatch(inputs, targets)


def _pad_and_concatenate(arrays: Sequence[np.ndarray]) -> np.ndarray:
    shape = np.max([array.shape for array in arrays], axis=0)
    gaps = ([(0, 0), *((0, gap) for gap in shape[1:] - array.shape[1:])] for array in arrays)
    return np.concatenate(list(map(np.pad, arrays, gaps)))
