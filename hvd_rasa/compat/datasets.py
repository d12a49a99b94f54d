"""The stages of a `tf.data.Dataset`, and what they hold."""

from __future__ import annotations

import contextlib

import numpy as np
import tensorflow as tf


def flat_structure(dataset: tf.data.Dataset) -> dict[str, object]:
    """The arguments that a raw dataset operation needs to describe its elements."""
    return dataset._flat_structure


def inputs_of(dataset: tf.data.Dataset) -> list[tf.data.Dataset]:
    selector = getattr(dataset, "_selector_input", None)
    return list(dict.fromkeys([*dataset._inputs(), *([] if selector is None else [selector])]))


def arrays_of(stage: tf.data.Dataset) -> list[np.ndarray]:
    """What was given to `from_tensor_slices` or `from_tensors`, if that made this stage."""
    tensors = getattr(stage, "_tensors", ())
    return [np.asarray(x) for x in tensors if x.dtype not in (tf.variant, tf.resource)]


def held_by(stage: tf.data.Dataset) -> list[object]:
    """Its inputs, arrays, file names and counts, and the code and constants of its functions."""
    found = [*inputs_of(stage), *(vars(stage).get(x) for x in ("_tensors", "_filenames", "_path"))]
    counts = (vars(stage).get(x) for x in ("_start", "_stop", "_step", "_count", "_batch_size"))
    found.append([int(count) for count in counts if count is not None])
    for wrapper in stage._functions():
        graph = wrapper.function.graph.as_graph_def()
        nodes = [*graph.node, *(node for each in graph.library.function for node in each.node_def)]
        values = [tf.make_ndarray(x.attr["value"].tensor) for x in nodes if x.op == "Const"]
        found += [x if x.dtype == object else np.atleast_1d(x) for x in values]
        found += [sorted(x.op for x in nodes), *wrapper.function.captured_inputs, wrapper._func]
    return found


def holds_generator(thing: object) -> bool:
    """Whether this is where `from_generator` keeps what it was given."""
    return type(thing).__name__ == "_GeneratorState"


def seeds_of(dataset: tf.data.Dataset) -> tuple[int, int]:
    return int(dataset._seed), int(dataset._seed2)


def is_unordered(stage: tf.data.Dataset) -> bool:
    """Whether this stage of a dataset, or one within its functions, has `deterministic=False`."""
    if getattr(stage, "_deterministic", None) == "false":
        return True
    graphs = [each.function.graph.as_graph_def() for each in stage._functions()]
    if "ParallelInterleave" in type(stage).__name__:  # Only its operation knows.
        with contextlib.suppress(tf.errors.OpError):
            ignore = tf.data.experimental.ExternalStatePolicy.IGNORE
            text = stage._as_serialized_graph(external_state_policy=ignore).numpy()
            graphs.append(tf.compat.v1.GraphDef.FromString(text))
    return any(
        "deterministic" in node.attr and node.attr["deterministic"].s == b"false"
        for graph in graphs
        for node in graph.node
    )
