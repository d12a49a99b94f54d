"""One training step of the `native` engine. Start reading here.

Each thread of each rank is a worker, and the workers of a node share all that follows in memory.

1. A worker packs its share of the batch, and encodes it (`models/`, on `native_ops.py`). It puts
   the resulting embeddings and likelihoods into their slots of the whole batch.
2. The node's ranks divide the loss, which looks across examples, and publish its slopes.
3. A worker sends the slopes of its own rows back through the model. If its share had to be cut
   into micro-batches, it encodes all but the last again, since it kept only one's activations.
4. The `DistributedOptimizer` adds up the gradients, and each worker updates its part of the
   weights.
"""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import replace
from typing import Any, NamedTuple, Sequence

import numpy as np
import tensorflow as tf
from rasa.utils.tensorflow.models import RasaModel

from hvd_rasa.batching.plan import plan_step
from hvd_rasa.cluster.collectives.group import Group, Lockstep
from hvd_rasa.cluster.collectives.workers import Workers
from hvd_rasa.cluster.job import current_job
from hvd_rasa.cluster.report import stopwatch
from hvd_rasa.compat import keras
from hvd_rasa.compat.optimizers import adam_moments, build_optimizer
from hvd_rasa.data_parallel.distributed_optimizer import DistributedOptimizer
from hvd_rasa.data_parallel.update.shared_adam import (
    WIDTH,
    Product,
    SharedAdam,
    SharedGradient,
    WeightMatrix,
)
from hvd_rasa.data_parallel.update.synchroniser import synchroniser_of
from hvd_rasa.frameworks.rasa.data.dataset import Dataset
from hvd_rasa.frameworks.rasa.engines.figures import FigureSums, add_to, count_tags
from hvd_rasa.frameworks.rasa.engines.native_ops import (
    NativeLossOps,
    NativeOps,
    Whole,
    Wiring,
    draws_of,
)
from hvd_rasa.frameworks.rasa.engines.weights import Weights
from hvd_rasa.frameworks.rasa.fit.task import Task
from hvd_rasa.frameworks.rasa.models.inputs import Step, leaves
from hvd_rasa.frameworks.rasa.models.losses import Encoded, Part, Term
from hvd_rasa.frameworks.rasa.models.ops import Lookup, Weight
from hvd_rasa.kernels.adam import flushing_denormals, is_finite, reorder
from hvd_rasa.kernels.tiles import runs_of

Batch = Any  # What the model's `pack` makes.


class WeightLayout:
    """Where each weight lies: in a table of its own, or in the vector of the dense weights."""

    def __init__(self, weights: Weights) -> None:
        self.model, self.tables = weights.read(), list(weights.tables)
        self.spans: dict[Weight, slice] = {}
        # For a dense layer: its runs, and where its copy lies among those that `order` picks.
        self.runs = {}
        orders: list[np.ndarray] = []
        start = copied = 0
        self.kept: dict[Weight, np.ndarray] = {}  # The places in its kernel of the weights it has.
        for weight in (x for x in weights.sources if x not in self.tables):
            size = math.prod(weight.shape)
            if weight in weights.kernels:
                mask = weights.connections(weight)
                backward, inputs, outputs = runs_of(mask)
                forward, columns, rows = runs_of(mask.T)
                size, place = len(inputs), np.empty(mask.shape, np.int32)
                place[inputs, outputs] = start + np.arange(size)
                orders.append(place[rows, columns])
                self.runs[weight] = forward, backward, slice(copied, copied + size)
                copied += size
                self.kept[weight] = inputs * mask.shape[1] + outputs
            self.spans[weight] = slice(start, start + size)
            start += size + -size % WIDTH
        self.order = np.concatenate(orders)

    def rows(self) -> tuple[WeightMatrix, list[WeightMatrix]]:
        def of(width: int, weights: Sequence[Weight], counts: Sequence[int]) -> WeightMatrix:
            l2 = np.repeat([x.l2 for x in weights], counts)
            return WeightMatrix(width, l2, np.repeat([x.is_trainable for x in weights], counts))

        counts = [math.ceil((span.stop - span.start) / WIDTH) for span in self.spans.values()]
        tables = [of(x.shape[1], [x], x.shape[:1]) for x in self.tables]
        return of(WIDTH, list(self.spans), counts), tables


class _Room(NamedTuple):
    """A step's shared memory."""

    wholes: dict[str, np.ndarray]  # By term.
    slopes: dict[str, np.ndarray]  # The same, for each rank.
    products: list[Product]
    votes: np.ndarray  # For each rank and term.
    # What is cleared for each step: all of the `wholes`, and all of the products' `dy`.
    rows: np.ndarray
    published: np.ndarray


class NativeEngine:
    def __init__(self, task: Task, model: RasaModel | None, group: Group, root: int) -> None:
        """A collective. Only rank `root` has a Keras `model`, which is left alone until
        `write_back`."""
        assert task.adam
        self._task, self._group, self._keras, settings = task, group, model, current_job().settings
        self._table = model and Weights(model)
        self._layout: WeightLayout = group.broadcast(
            self._table and WeightLayout(self._table), root
        )
        self._model, layout = self._layout.model, self._layout
        threads = task.estimates.threads(
            group.size, min(group.allgather(current_job().device.threads))
        )
        self._batcher = replace(task.batcher, budget=task.batcher.budget / threads)
        self._workers = workers = Workers(group, threads, settings.transport != "horovod")
        dense, tables = layout.rows()
        in_bfloat16 = settings.compression == "bfloat16"
        self._adam = adam = SharedAdam(workers, dense, tables, task.adam, in_bfloat16)
        self._optimizer = DistributedOptimizer(task.recipe.optimizer(), ranks=Lockstep(group))
        synchroniser = synchroniser_of(self._optimizer)
        assert synchroniser
        synchroniser.use_links(adam.reduce, adam.apply, lambda: adam.updates)
        self._guard = synchroniser.guard
        self._guard.name, self._guard.shown = task.name, group.rank == root
        if model:
            self._move(to_keras=False)
        adam.broadcast(root)

        self._reordered, self._memory = workers.allocate(len(layout.order)), np.zeros(0)
        self._wirings = {
            x: Wiring(a, b, self._reordered[span]) for x, (a, b, span) in layout.runs.items()
        }
        self._weights = {x: adam.dense[0, span] for x, span in layout.spans.items()}
        self._weights.update(
            (x, rows.reshape(len(rows), -1)) for x, rows in zip(layout.tables, adam.tables)
        )
        self._gradients = {
            worker: {x: adam.gradients[worker, span] for x, span in layout.spans.items()}
            for worker in workers.own
        }
        self._sums: FigureSums = {}
        self._validations = 0

    def step(self, data: Dataset, step: Step, decodes: bool, rate_scale: float) -> None:
        """A collective. Outside of training it only counts the figures."""
        workers, model = self._workers, self._model
        sums: FigureSums = {}
        with stopwatch.phase("input"):
            lengths, first = data.lengths[step.examples], self._group.rank * workers.threads
            plans = {
                worker: plan_step(lengths, place, self._group.size * workers.threads, self._batcher)
                for place, worker in enumerate(workers.own, first)
            }
            batches = {
                worker: [model.pack(data.inputs, step, own) for own in plan or [np.arange(0)]]
                for worker, plan in plans.items()
            }
            terms = model.terms(data.inputs, step, Part(workers.rank, workers.ranks))
            room = self._room(step, terms, batches[workers.own[0]][0])

        with stopwatch.phase("compute"):
            workers.barrier()
            workers.each(lambda worker: self._prepare(worker, room))
            workers.barrier()
            kept = workers.each(
                lambda worker: self._encode(worker, step, batches[worker], room, decodes)
            )
            self._adam.add_up("gathering embeddings", room.rows)
            for *_, counts in kept:
                add_to(sums, counts)
            self._publish_slopes(terms, room, sums)
            if step.training:
                workers.barrier()
                results = dict(zip(workers.own, kept))
                del kept
                finite = workers.each(
                    lambda worker: self._backward(
                        worker, step, batches[worker], room, *results.pop(worker)[:2]
                    )
                )
                gradient = SharedGradient(room.products, room.published, all(finite), rate_scale)
                updates = self._adam.updates
                self._optimizer.apply_summed(gradient)
                if self._adam.updates == updates:  # The figures of a skipped update do not count.
                    return
        self._validations += not step.training
        add_to(self._sums, sums)

    def take_sums(self) -> FigureSums:
        """A collective. This rank's part of the figures since the last call."""
        with stopwatch.phase("compute"):
            penalty = self._adam.finish()
            if self._validations:
                penalty += self._validations * self._adam.penalty()
        add_to(self._sums, {"t_loss": (penalty, 0)})
        sums, self._sums, self._validations = self._sums, {}, 0
        return sums

    def write_back(self) -> None:
        """A collective. Gives the Keras model the weights, and Adam's state for fine-tuning."""
        add_to(self._sums, {"t_loss": (self._adam.finish(), 0)})
        if self._keras:
            self._move(to_keras=True)

    def end_training(self) -> None:
        """Raises if the last updates were all skipped."""
        self._workers.close()
        self._guard.end_training()

    def _room(self, step: Step, terms: dict[str, Term], batch: Batch) -> _Room:
        """A collective, since every rank knows the sizes of the whole batch."""
        lookups, ranks = _lookups(batch), self._workers.ranks
        of_terms = [(term.height, term.width) for term in terms.values()]
        of_tables = [(len(x.picks.whole), x.table.kernel.shape[1]) for x in lookups]
        shapes = [*of_terms, *of_tables, *((ranks, *x) for x in of_terms), (ranks, len(terms))]
        ends = list(itertools.accumulate(-(-math.prod(x) // 16) * 16 for x in shapes))
        if ends[-1] > len(self._memory):
            self._memory = self._workers.allocate(2 * ends[-1])
        arrays = [
            self._memory[at : at + math.prod(x)].reshape(x) for at, x in zip([0, *ends], shapes)
        ]
        count, cleared = len(terms), len(terms) + len(lookups)
        products = [
            Product(
                self._layout.tables.index(x.table.kernel),
                x.matrix,
                x.picks.whole,
                *draws_of(x.table.before, step),
                dy,
            )
            for x, dy in zip(lookups, arrays[count:])
        ]
        wholes, slopes = (dict(zip(terms, arrays[at:])) for at in (0, cleared))
        rows, published = np.split(self._memory[: [0, *ends][cleared]], [[0, *ends][count]])
        return _Room(wholes, slopes, products, arrays[-1], rows, published)

    def _prepare(self, worker: int, room: _Room) -> None:
        """Does the worker's part of what all will need."""
        for shared in (room.rows, room.published):
            shared[self._workers.part(worker, len(shared))] = 0
        self._adam.begin_step(worker, room.products)
        part = self._workers.part(worker, len(self._reordered))
        reorder(self._adam.dense[0], self._layout.order[part], self._reordered[part])

    def _forward(
        self, worker: int, step: Step, batch: Batch, room: _Room | None
    ) -> tuple[NativeOps, Encoded]:
        """With a `room` for its gradients, it keeps what the backward pass needs."""
        upstream = room and {x: product.dy for x, product in zip(_lookups(batch), room.products)}
        ops = NativeOps(step, self._weights, self._gradients[worker], self._wirings, upstream)
        encoded = self._model.encode(ops, batch)
        return ops, {
            name: [(ops.rows(x), slots) for x, slots in parts] for name, parts in encoded.items()
        }

    def _encode(
        self, worker: int, step: Step, batches: Sequence[Batch], room: _Room, decodes: bool
    ) -> tuple[NativeOps, Encoded, FigureSums]:
        counts: FigureSums = {}
        for batch in batches:
            is_kept = step.training and batch is batches[-1]
            ops, encoded = self._forward(worker, step, batch, room if is_kept else None)
            for name, parts in encoded.items():
                for x, slots in parts:
                    room.wholes[name][slots] = x.array
            for name, (decode, tags) in ops.taggings.items() if decodes else ():
                add_to(counts, count_tags(np, name, tags, decode()[0]))
        return ops, encoded, counts

    def _publish_slopes(self, terms: dict[str, Term], room: _Room, sums: FigureSums) -> None:
        rank, total = self._workers.rank, 0.0
        for votes, (name, term) in zip(room.votes.T, terms.items()):

            def anywhere(flag: bool, votes: np.ndarray = votes) -> bool:
                votes[rank] = flag
                self._workers.barrier()
                return bool(votes.any())

            room.slopes[name][rank] = 0
            with flushing_denormals(), np.errstate(all="ignore"):
                loss, figures = term.descend(
                    NativeLossOps(anywhere), Whole(room.wholes[name], room.slopes[name][rank])
                )
            add_to(sums, figures)
            total += float(loss)
        add_to(sums, {"t_loss": (total, 1 / self._workers.ranks)})

    def _backward(
        self,
        worker: int,
        step: Step,
        batches: Sequence[Batch],
        room: _Room,
        ops: NativeOps,
        encoded: Encoded,
    ) -> bool:
        """Returns whether the worker's gradient is finite. The tables' is if their biases' is."""
        with np.errstate(all="ignore"):
            for batch in reversed(batches):
                if batch is not batches[-1]:
                    ops, encoded = self._forward(worker, step, batch, room)
                for name, parts in encoded.items():
                    for x, slots in parts:
                        x.gradient.add(room.slopes[name].take(slots, axis=1).sum(axis=0))
                ops.backward()
        return is_finite(self._adam.gradients[worker])

    def _move(self, to_keras: bool) -> None:
        """Between the shared memory and the Keras variables."""
        assert self._keras and self._table
        table, layout, adam = self._table, self._layout, self._adam
        optimizer = self._keras.optimizer
        if has_moments := to_keras or adam.updates:
            build_optimizer(optimizer, self._keras.trainable_variables)
            optimizer.iterations.assign(adam.updates)
        states = {x: adam.dense[:, span] for x, span in layout.spans.items()}
        states.update((x, rows.swapaxes(0, 1)) for x, rows in zip(layout.tables, adam.tables))
        for weight, state in states.items():
            kept = layout.kept.get(weight)
            for number, ours in enumerate(state[: 3 if has_moments and weight.is_trainable else 1]):
                of = functools.partial(_state_of, optimizer, number)
                if not to_keras:
                    values = table.values(weight, of)
                    ours[:] = values.reshape(ours.shape) if kept is None else values.take(kept)
                    continue
                if kept is not None:
                    ours, connected = np.zeros(weight.shape, np.float32), ours
                    ours.put(kept, connected)
                table.assign(weight, of, ours.reshape(weight.shape))


def _state_of(optimizer: keras.optimizers.Adam, number: int, variable: tf.Variable) -> tf.Variable:
    """The variable itself, or its first or second moment."""
    return adam_moments(optimizer, variable)[number - 1] if number else variable


def _lookups(batch: Batch) -> list[Lookup]:
    return [x for x in leaves(batch) if type(x) is Lookup]
