"""Divides a model's layers among the stages, and builds this rank's."""

from __future__ import annotations

import itertools
import random
from dataclasses import dataclass
from typing import Optional, Sequence

import numpy as np
import tensorflow as tf

from hvd_rasa.cluster.job import current_job
from hvd_rasa.cluster.ranks import world
from hvd_rasa.compat.layers import reattached, tf_variable, with_attachments
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.pipeline.balance import Room, balance, measure
from hvd_rasa.pipeline.engine.executor import Executor
from hvd_rasa.pipeline.engine.grid import Grid
from hvd_rasa.pipeline.engine.schedules import BACKWARD, FORWARD, SCHEDULES, most_held
from hvd_rasa.pipeline.engine.stage import Outputs, Stage, Tensors, convert_each
from hvd_rasa.pipeline.engine.variables import SharedVariables, distribute, reader
from hvd_rasa.pipeline.graph import Graph, Values
from hvd_rasa.pipeline.layers import Span, named_weights, structure_of
from hvd_rasa.pipeline.objective import Objective
from hvd_rasa.util.console import counted, logger, readable_size

Sizes = Optional[Sequence[int]]  # Each stage's number of nodes.
_USABLE = 0.8  # Of a device's memory. The rest is for temporary tensors.


@dataclass(frozen=True)
class PipelineOptions:
    micro_batches: int
    sizes: Sizes
    schedule: str
    recompute: bool


class Partition:
    objective: Objective

    def __init__(
        self,
        graph: Graph,
        grid: Grid,
        options: PipelineOptions,
        x: list[object],
        sizes: Sizes = None,
    ) -> None:
        """A collective. `x` is rank 0's first batch of inputs. `sizes` spares the measuring."""
        self._graph, self._grid, self._options, ranks = graph, grid, options, world()
        if ranks.rank == 0:
            rows = -(-len(tf.nest.flatten(x)[0]) // (options.micro_batches * grid.replicas))
            x = tf.nest.map_structure(lambda array: array[:rows], x)
        x, seed = ranks.broadcast("building a pipeline", (x, random.getrandbits(32)))
        self.sample = tf.nest.map_structure(tf.constant, x)
        sizes = options.sizes or sizes or (self._balance() if ranks.rank == 0 else None)
        self.sizes: list[int] = list(ranks.broadcast("balancing stages", sizes))
        starts = [0, *itertools.accumulate(self.sizes)]
        self.span = Span(graph, range(starts[grid.stage], starts[grid.stage + 1]))
        self._build()
        self.has_aux_losses = any(ranks.allgather("comparing stages", self.span.has_aux_losses))
        self._require_same_replicas()
        self._align_weights()
        variables = list(map(tf_variable, self.span.trained.values()))
        stage = Stage(self._function, variables, self.span.state, grid.is_first)
        self.engine = Executor(grid, stage, options.micro_batches, seed)
        self._describe()

    def _balance(self) -> list[int]:
        stages, nodes, options = self._grid.stages, len(self._graph.nodes), self._options
        if stages in (1, nodes):
            return [nodes // stages] * stages
        rooms = []
        for stage in range(stages):
            turns = SCHEDULES[options.schedule](stage, stages, options.micro_batches)
            memory = min(device.memory for device in current_job().devices[stage::stages])
            held = most_held(turns, BACKWARD if options.recompute else FORWARD)
            rooms.append(Room(memory * _USABLE, held, most_held(turns)))
        sizes, needs = balance(measure(self._graph, self.sample), rooms)
        for stage, (need, room) in enumerate(zip(needs, rooms)):
            if need > room.memory:
                logger.warning(
                    f"stage {stage} may need {readable_size(int(need))}, and has "
                    f"{readable_size(int(room.memory))}. Use more stages, more micro-batches or "
                    "recompute=True."
                )
        return sizes

    def _build(self) -> None:
        """Builds in turn: a stage sends the next its sample outputs, and tied layers' inputs."""
        graph, grid, span = self._graph, self._grid, self.span
        samples: Values = dict(zip(graph.inputs, self.sample))
        if not grid.is_first:
            for number, (like, arrays) in grid.chain.receive(grid.stage - 1).items():
                samples[number] = reattached(like, convert_each(tf.constant, arrays))
        self._inputs = structure_of([samples[number] for number in span.inputs])
        span.build(samples)
        if self._options.micro_batches * grid.replicas > 1:
            span.require_separable(samples)
        if not grid.is_last:
            tied = {graph.nodes[place].inputs[0] for place, others in graph.ties.items() if others}
            arrays = {
                number: (structure_of(sample), convert_each(np.asarray, with_attachments(sample)))
                for number, sample in samples.items()
                if number in span.outputs or number in tied
            }
            grid.chain.send(arrays, grid.stage + 1)
        outputs = [samples[number] for number in span.outputs]
        mine = structure_of(outputs), getattr(outputs[0], "ndim", 0)
        # The nesting of the model's outputs, and the rank of the first.
        self.outputs, self.output_rank = world().broadcast("building stages", mine, grid.stages - 1)

    def _align_weights(self) -> None:
        weights = self.span.weights
        if self._graph.model is None:
            SharedVariables(list(weights)).broadcast(list(weights.values()))
            return
        # Every rank has built the whole model, from its own random numbers. Rank 0's counts.
        own = named_weights(self._graph.holders)
        read = reader("Rank 0's model", own, lambda name: own[name].numpy())
        distribute(self._grid.everyone, weights, read if world().rank == 0 else None)

    def _require_same_replicas(self) -> None:
        shapes = {name: tuple(weight.shape) for name, weight in self.span.weights.items()}
        everyones = self._grid.peers.allgather("comparing replicas", shapes)
        if any(theirs != shapes for theirs in everyones):
            raise HvdRasaError(f"The replicas of stage {self._grid.stage} have different weights.")

    def _function(self, inputs: Tensors, targets: Tensors, training: bool) -> Outputs:
        outputs, aux_loss = self.span(reattached(self._inputs, inputs), training)
        tensors = with_attachments(outputs)
        if not targets:
            return Outputs(tensors, aux_loss=aux_loss)
        loss, weight, terms = self.objective.of_micro_batch(targets, tensors)
        return Outputs(tensors, loss, weight, aux_loss, terms)

    def _describe(self) -> None:
        weights = sum(int(np.prod(weight.shape)) for weight in self.span.weights.values())
        counts = world().allgather("describing stages", weights)
        if world().rank == 0:
            pairs = zip(self.sizes, counts)
            stages = (f"{counted(size, 'layer')} ({count:,} weights)" for size, count in pairs)
            replicas = counted(self._grid.replicas, "replica")
            logger.info(f"{replicas} of a pipeline with stages of {', '.join(stages)}")
