"""Divides a model's nodes among the stages, and builds this rank's.

What Keras attaches to a tensor, such as a mask, crosses to the next stage as an extra tensor.
"""

from __future__ import annotations

import itertools
import random
from dataclasses import dataclass
from typing import Container, Iterable, Optional, Sequence

import numpy as np
import tensorflow as tf

from hvd_rasa.cluster.job import current_job
from hvd_rasa.cluster.ranks import world
from hvd_rasa.compat import keras
from hvd_rasa.compat.layers import (
    losses_of_last_call,
    own_penalties,
    reattached,
    tf_variable,
    variable_key,
    variable_name,
    weights_of,
    with_attachments,
)
from hvd_rasa.data_parallel.separability import Analysis, Kind, is_stock_layer
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.pipeline.balance import Room, balance, measure
from hvd_rasa.pipeline.engine.executor import Executor
from hvd_rasa.pipeline.engine.grid import Grid
from hvd_rasa.pipeline.engine.schedules import BACKWARD, FORWARD, SCHEDULES, most_held
from hvd_rasa.pipeline.engine.stage import Outputs, Stage, Tensors, convert_each
from hvd_rasa.pipeline.engine.variables import SharedVariables, distribute, reader
from hvd_rasa.pipeline.graph import Graph, Node, Values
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


def structure_of(value: object) -> object:
    """The nesting of `value` without its tensors, for `reattached`."""
    return tf.nest.map_structure(lambda _: 0, value)


class Span:
    """The nodes of one stage."""

    def __init__(self, graph: Graph, places: range) -> None:
        self._graph, self._places = graph, places
        self._nodes = graph.nodes[places.start : places.stop]
        self.inputs, self.outputs = graph.crossing(places.start), graph.crossing(places.stop)
        self.layers = _distinct(node.layer for node in self._nodes if node.layer is not None)
        self.has_aux_losses = False

    def build(self, samples: Values) -> None:
        """`samples` has this stage's inputs, and those of tied layers. This adds its own values."""
        graph = self._graph
        for place in sorted({x for mine in self._places for x in graph.ties.get(mine, ())}):
            if place < self._places.start:  # An earlier layer creates the weights tied to ours.
                graph.nodes[place].run(dict(samples), False)
        earlier = set(map(id, _sublayers(graph.nodes[: self._places.start])))
        with tf.GradientTape() as tape:
            for node in self._nodes:
                node.run(samples, False)
            self._penalised = [x for x in _sublayers(self._nodes) if id(x) not in earlier]
            if self._places.start == 0:
                called = set(map(id, _sublayers(graph.nodes)))
                self._penalised += [x for x in _distinct(graph.containers) if id(x) not in called]
            self.penalty()
        # A layer may use another's weight without holding it.
        mine = {variable_key(v) for layer in self.layers for v in weights_of(layer)}
        mine |= {variable_key(v) for v in tape.watched_variables()}
        del tape
        named = named_weights(graph.holders)
        self.weights = {name: v for name, v in named.items() if variable_key(v) in mine}
        owners = [x for x in graph.holders if x.built] if graph.model is None else [graph.model]
        trainable = {variable_key(v) for owner in owners for v in owner.trainable_weights}
        self.trained = {n: v for n, v in self.weights.items() if variable_key(v) in trainable}
        self.state = [tf_variable(v) for n, v in self.weights.items() if n not in self.trained]

        before = [variable.read_value() for variable in self.state]
        self([samples[n] for n in self.inputs], True)  # Some layers add a loss only in training.
        for variable, value in zip(self.state, before):
            variable.assign(value)

    def require_own(self, read: Container[str]) -> None:
        """For the last stage, with the keys of the variables that the losses read themselves."""
        for name, weight in named_weights(self._graph.holders).items():
            if variable_key(weight) in read and name not in self.weights:
                raise HvdRasaError(
                    f"The loss reads {variable_name(weight)}, which is not on the last stage. Give "
                    "its layer a regulariser, or add that term with add_loss."
                )

    def require_separable(self, samples: Values) -> None:
        """After `build`: refuses a stage that is proven to differ on the parts of a batch."""
        if all(x.layer is not None and is_stock_layer(x.layer) for x in self._nodes):
            return
        inputs = [samples[number] for number in self.inputs]
        names = [getattr(node.layer, "name", "an operation") for node in self._nodes]
        owners: list[str] = []

        def run(tensors: list[object]) -> list[object]:
            values = dict(zip(self.inputs, reattached(inputs, tensors)))
            results: list[object] = []
            for name, node in zip(names, self._nodes):
                node.run(values, True)
                results += tf.nest.flatten([values[number] for number in node.outputs])
                if node.layer is not None:
                    results += losses_of_last_call(node.layer)
                owners[len(owners) :] = [name] * (len(results) - len(owners))
            return results

        holder = keras.layers.Layer()
        holder.own_layers = self.layers
        analysis = Analysis(run, with_attachments(inputs), holder)
        for name, kind in zip(owners, analysis.results):
            if kind is Kind.MIXED or (kind is Kind.SUM and name != "an operation"):
                raise HvdRasaError(
                    f"In the model, {name} brings the examples of a batch together, or adds a loss "
                    "that is no mean over them, so micro-batches would train another model."
                )

    def __call__(self, inputs: Sequence[object], training: bool) -> tuple[list[object], tf.Tensor]:
        """The outputs, and the losses that the layers added."""
        values, aux_losses = dict(zip(self.inputs, inputs)), []
        for node in self._nodes:
            node.run(values, training)
            if node.layer is not None:
                aux_losses += losses_of_last_call(node.layer)
        self.has_aux_losses |= bool(aux_losses)
        return [values[number] for number in self.outputs], _total(aux_losses)

    def penalty(self) -> tf.Tensor:
        """The regularisation loss of the layers that no earlier stage has."""
        return _total([loss for x in self._penalised for loss in own_penalties(x)])


def _sublayers(nodes: Sequence[Node]) -> list[keras.layers.Layer]:
    return _distinct(layer for node in nodes for layer in node.sublayers)


def _distinct(layers: Iterable[keras.layers.Layer]) -> list[keras.layers.Layer]:
    return list({id(layer): layer for layer in layers}.values())


def named_weights(layers: Sequence[keras.layers.Layer]) -> dict[str, tf.Variable]:
    """Names each weight by the first layer that holds it, so names do not depend on the stages."""
    named: dict[str, tuple[str, tf.Variable]] = {}
    for index, layer in enumerate(layers):
        for number, weight in enumerate(weights_of(layer)):
            named.setdefault(variable_key(weight), (f"{index}/{number}", weight))
    return dict(named.values())


def _total(losses: Sequence[tf.Tensor]) -> tf.Tensor:
    return sum((tf.reduce_sum(tf.cast(loss, tf.float32)) for loss in losses), tf.zeros([]))
