"""Measures each node's time and memory, and chooses where to cut the model.

Unbuilt layers are copied to be measured, so that no rank holds them all.
"""

from __future__ import annotations

import gc
import math
import time
from typing import Iterable, Mapping, NamedTuple, Sequence

import numpy as np
import tensorflow as tf

from hvd_rasa.compat import keras
from hvd_rasa.compat.layers import (
    layers_of,
    reattached,
    tf_variable,
    variable_key,
    weights_of,
    with_attachments,
)
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.pipeline.engine.stage import Tensors, is_floating
from hvd_rasa.pipeline.graph import Graph, Node

_SECONDS_PER_BYTE = 2e-9  # To send an activation and its gradient, at about 1 GB/s.
_AS_QUICK = 1.03  # Times that differ by less are within the noise of measuring.
_REPEATS = 3
_TRAINED_COPIES = 4  # A weight, its gradient's sum, and Adam's two moments.


class Cost(NamedTuple):
    """Of one node, on one micro-batch. All but the first are in bytes."""

    seconds: float
    activations: int
    weights: Mapping[str, int]  # With the optimizer's state. Nodes that share one name it alike.
    crossing: float  # What a cut after this node sends. Infinite if that cannot be sent.


class Room(NamedTuple):
    """What a stage has, and of how many micro-batches it holds something at once."""

    memory: float
    activations: int
    inputs: int


def balance(costs: Sequence[Cost], rooms: Sequence[Room]) -> tuple[list[int], list[float]]:
    """Each stage's number of nodes, and the memory that it needs.

    Of the cuts that fit, these make the slowest stage about as quick as it can be, and then the
    fullest as empty. If none fits, only memory counts.
    """
    # Each table has a row for where a stage starts, and a column for where it stops.
    crossing = np.array([0, *(cost.crossing for cost in costs[:-1]), 0], float)
    seconds = _sums([cost.seconds for cost in costs])
    seconds += (crossing[:, None] + crossing) * _SECONDS_PER_BYTE
    weights, activations = _weights(costs), _sums([cost.activations for cost in costs])
    needs = [weights + activations * x.activations + crossing[:, None] * x.inputs for x in rooms]
    loads = [np.where(seconds < np.inf, need / x.memory, np.inf) for need, x in zip(needs, rooms)]
    slowest, _ = _minimax([np.where(load <= 1, seconds, np.inf) for load in loads])
    fullest, cuts = _minimax([np.where(seconds <= slowest * _AS_QUICK, x, np.inf) for x in loads])
    if fullest == np.inf:
        raise HvdRasaError(
            f"The model cannot be cut into {len(rooms)} stages: strings, and ragged or sparse "
            "tensors, cannot be sent between them. Use fewer stages."
        )
    return np.diff(cuts).tolist(), [x[start, stop] for x, start, stop in zip(needs, cuts, cuts[1:])]


def _sums(values: Sequence[float]) -> np.ndarray:
    """A stage with no nodes counts as infinite."""
    ends = np.cumsum([0.0, *values])
    return np.where(np.tri(len(ends), dtype=bool), np.inf, ends - ends[:, None])


def _weights(costs: Sequence[Cost]) -> np.ndarray:
    """A weight counts for a stage at the first of its nodes that uses it."""
    added = np.zeros([len(costs) + 1] * 2)
    last_use: dict[str, int] = {}
    for place, cost in enumerate(costs):
        for name, size in cost.weights.items():
            added[last_use.get(name, -1) + 1 : place + 1, place + 1] += size
            last_use[name] = place
    return added.cumsum(axis=1)


def _minimax(tables: Sequence[np.ndarray]) -> tuple[float, list[int]]:
    """The least that the largest of the stages' entries can be, and the cuts that give it."""
    worst, starts = tables[0][0], []
    for table in tables[1:]:
        choices = np.maximum(worst[:, None], table)
        worst = choices.min(axis=0)
        starts.append(choices.argmin(axis=0))
    cuts = [len(worst) - 1]
    for start in reversed(starts):
        cuts.append(int(start[cuts[-1]]))
    return worst[-1], [0, *reversed(cuts)]


def measure(graph: Graph, sample: Sequence[object]) -> list[Cost]:
    """`sample` is one micro-batch of the graph's inputs."""
    costs, known, values = [], {}, dict(zip(graph.inputs, sample))
    for place, node in enumerate(graph.nodes):
        is_copy = not (node.layer is None or node.layer.built or graph.ties.get(place))
        node = node._replace(layer=_copy(node.layer)) if is_copy else node
        inputs = [values[number] for number in node.inputs]
        node.run(values, False)
        outputs, weights = (
            with_attachments([values[number] for number in node.outputs]),
            _bytes_of_weights(node),
        )
        shapes = [getattr(x, "shape", None) for x in (*with_attachments(inputs), *outputs)]
        # Layers of one type and shapes are timed once, so that noise cannot make them differ.
        signature = (type(node.layer), str(shapes), tuple(weights.values()))
        if signature not in known:
            known[signature] = _profile(node, inputs)
        values = {number: values[number] for number in graph.crossing(place + 1)}
        costs.append(Cost(*known[signature], weights, _sent_bytes(with_attachments(values))))
        if is_copy:
            del node
            gc.collect()
    return costs


def _copy(layer: keras.layers.Layer) -> keras.layers.Layer:
    """Returns an unbuilt copy, or the layer itself if its config cannot rebuild it."""
    try:
        with keras.utils.custom_object_scope({type(x).__name__: type(x) for x in layers_of(layer)}):
            return type(layer).from_config(layer.get_config())
    except Exception:
        return layer


def _bytes_of_weights(node: Node) -> dict[str, int]:
    if node.layer is None or not (weights := weights_of(node.layer)):
        return {}
    copies = {variable_key(weight): _TRAINED_COPIES for weight in node.layer.trainable_weights}
    sizes = {variable_key(weight): _bytes([tf_variable(weight)]) for weight in weights}
    return {key: size * copies.get(key, 1) for key, size in sizes.items()}


def _profile(node: Node, inputs: list[object]) -> tuple[float, int]:
    """The seconds of both passes, and the bytes that the backward pass needs of the forward."""
    kept = 0

    @tf.function
    def both_passes(tensors: Tensors) -> tuple[Tensors, Tensors]:
        nonlocal kept
        sources = [x for x in tensors if is_floating(x)]
        with tf.GradientTape() as tape:
            tape.watch(sources)
            outputs = with_attachments(
                node.function(node.layer, reattached(inputs, tensors), False)
            )
        graph = tf.compat.v1.get_default_graph()
        forward = set(graph.get_operations())
        results = [x for x in outputs if is_floating(x)]
        sources += tape.watched_variables()
        gradients = tape.gradient(results, sources, results) if results and sources else []
        used = {x.name: x for op in graph.get_operations() if op not in forward for x in op.inputs}
        kept = _bytes(
            [x for x in used.values() if x.op in forward and x.op.type != "ReadVariableOp"]
        )
        return results, gradients

    if math.isinf(
        _sent_bytes(with_attachments(inputs))
    ):  # These prepare the input, which is cheap.
        return 0.0, 0
    times = []
    for _ in range(1 + _REPEATS):
        start = time.perf_counter()
        for result in both_passes(with_attachments(inputs))[0]:
            result.numpy()  # Waits for a GPU to finish.
        times.append(time.perf_counter() - start)
    return min(times), kept


def _sent_bytes(tensors: Tensors) -> float:
    present = [x for x in tensors if x is not None]
    can_be_sent = all(isinstance(x, tf.Tensor) and x.dtype != tf.string for x in present)
    return _bytes(present) if can_be_sent else math.inf


def _bytes(tensors: Iterable[tf.Tensor]) -> int:
    numeric = (x for x in tensors if x.dtype not in (tf.resource, tf.variant, tf.string))
    return sum((x.shape.num_elements() or 0) * x.dtype.size for x in numeric)
