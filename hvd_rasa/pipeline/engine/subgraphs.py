"""Makes a function of some of a traced graph's operations."""

from __future__ import annotations

from typing import AbstractSet, Iterable, Mapping, Sequence

import tensorflow as tf

from hvd_rasa.compat.graphs import call_on_tensors, move_shapes_to_host

Operations = AbstractSet[tf.Operation]
Values = Mapping[str, tf.Tensor]  # By the name that each has in the traced graph.


def ancestors(targets: Iterable[tf.Operation], done: Operations) -> set[tf.Operation]:
    """The targets and all that must run before them, apart from what is `done`."""
    found, pending = set(), list(targets)
    while pending:
        if (operation := pending.pop()) not in found and operation not in done:
            found.add(operation)
            pending += [*(tensor.op for tensor in operation.inputs), *operation.control_inputs]
    return found


def descendants(sources: Iterable[tf.Operation]) -> set[tf.Operation]:
    """The sources and all that use their values."""
    found, pending = set(), list(sources)
    while pending:
        if (operation := pending.pop()) not in found:
            found.add(operation)
            pending += [user for tensor in operation.outputs for user in tensor.consumers()]
    return found


class Cutter:
    def __init__(self, function: tf.types.experimental.ConcreteFunction) -> None:
        move_shapes_to_host(function.graph)
        self.places = {op: place for place, op in enumerate(function.graph.get_operations())}
        count = len(function.inputs) - len(function.captured_inputs)
        self.arguments = [tensor.name for tensor in function.inputs[:count]]
        captured = (tensor.name for tensor in function.inputs[count:])
        self._captured = dict(zip(captured, function.captured_inputs))
        whole = function.graph.as_graph_def()
        self._empty = tf.compat.v1.GraphDef(versions=whole.versions, library=whole.library)

    def feeds(self, operations: Operations) -> list[tf.Tensor]:
        """What these operations take from others, apart from constants and variables."""
        outside = self._outside(operations)
        return [x for x in outside if x.op.type != "Const" and x.name not in self._captured]

    def cut(
        self,
        operations: Operations,
        fetches: Sequence[tf.Tensor],
        after: Mapping[tf.Operation, Sequence[tf.Operation]] | None = None,
        ignored: Operations = frozenset(),
    ) -> Subgraph:
        """`after` names more operations for some to wait for.

        The other operations see zeros in place of the floats that the `ignored` ones give.
        """
        outside = self._outside(operations)
        constants = {tensor.op for tensor in outside if tensor.op.type == "Const"}
        graph = tf.compat.v1.GraphDef()
        graph.CopyFrom(self._empty)
        for operation in sorted(operations | constants, key=self.places.__getitem__):
            inputs = [
                _zeros_like(graph, x)
                if x.op in ignored and x.dtype.is_floating and operation not in ignored
                else x.name
                for x in operation.inputs
            ]
            earlier = [*operation.control_inputs, *(after or {}).get(operation, ())]
            node = graph.node.add()
            node.CopyFrom(operation.node_def)
            node.input[:] = [*inputs, *(f"^{x.name}" for x in earlier if x in operations)]
            if "_class" in node.attr:  # It may name an operation that is left out.
                del node.attr["_class"]
        captured = {x.name: self._captured[x.name] for x in outside if x.name in self._captured}
        names = list(dict.fromkeys(x.name for x in fetches if x.op in operations))
        return Subgraph(graph, self.feeds(operations), captured, names)

    def _outside(self, operations: Operations) -> list[tf.Tensor]:
        ordered = sorted(operations, key=self.places.__getitem__)
        inputs = (tensor for operation in ordered for tensor in operation.inputs)
        return list({x.name: x for x in inputs if x.op not in operations}.values())


class Subgraph:
    def __init__(
        self,
        graph: tf.compat.v1.GraphDef,
        feeds: Sequence[tf.Tensor],
        captured: Values,
        fetches: list[str],
    ) -> None:
        self.feeds, self._fetches = [tensor.name for tensor in feeds], fetches

        def run(*fed: tf.Tensor) -> list[tf.Tensor]:
            inputs = {name: tf.convert_to_tensor(value) for name, value in captured.items()}
            inputs.update(zip(self.feeds, fed))
            return tf.graph_util.import_graph_def(graph, inputs, fetches) or []

        specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in feeds]
        self.function = tf.function(run, autograph=False).get_concrete_function(*specs)
        graph.Clear()  # The function has its own copy.

    def __call__(self, values: Values) -> dict[str, tf.Tensor]:
        results = call_on_tensors(self.function, [values[name] for name in self.feeds])
        return dict(zip(self._fetches, results))


def _zeros_like(graph: tf.compat.v1.GraphDef, tensor: tf.Tensor) -> str:
    node = graph.node.add(name=f"ignored_{len(graph.node)}", op="ZerosLike", input=[tensor.name])
    node.attr["T"].type = tensor.dtype.as_datatype_enum
    return node.name
