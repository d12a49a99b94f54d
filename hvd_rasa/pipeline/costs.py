"""Measures nodes, to balance the stages. Unbuilt layers are copied, so no rank holds them all."""

from __future__ import annotations

import gc
import math
import time
from typing import Iterable, Sequence

import tensorflow as tf

from hvd_rasa.keras_compat import (
    keras,
    layers_of,
    reattached,
    tf_variable,
    variable_key,
    weights_of,
    with_attachments,
)
from hvd_rasa.pipeline.balance import Cost
from hvd_rasa.pipeline.engine.stage import Tensors, is_floating
from hvd_rasa.pipeline.graph import Graph, Node

_REPEATS = 3
_TRAINED_COPIES = 4  # A weight, its gradient's sum, and Adam's two moments.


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
            _weights(node),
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


def _weights(node: Node) -> dict[str, int]:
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
