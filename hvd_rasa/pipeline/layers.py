"""Runs consecutive nodes as one stage. What Keras attaches to a tensor crosses as extra tensors."""

from __future__ import annotations

from typing import Iterable, Sequence

import tensorflow as tf

from hvd_rasa.compat.layers import (
    losses_of_last_call,
    own_penalties,
    reattached,
    tf_variable,
    variable_key,
    weights_of,
    with_attachments,
)
from hvd_rasa.compat.version import keras
from hvd_rasa.data_parallel.separability import Analysis, Kind, is_stock_layer
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.pipeline.graph import Graph, Node, Values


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
