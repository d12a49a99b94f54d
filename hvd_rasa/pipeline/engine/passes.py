"""Cuts one trace of a stage into its forward pass, its inputs' gradients and its weights'.

A gradient tape around a traced function would keep every intermediate tensor, and could not leave
the weights' gradients for later.
"""

from __future__ import annotations

import functools
from typing import AbstractSet, Callable, Dict, Iterable, Mapping, NamedTuple, Optional, Sequence

import tensorflow as tf

from hvd_rasa.compat.graphs import call_on_tensors, move_shapes_to_host
from hvd_rasa.data_parallel.randomness import unkeyed_draws

Tensors = Sequence[Optional[tf.Tensor]]
Activations = Dict[str, tf.Tensor]
_SHAPES = ("Shape", "ShapeN", "Size", "Rank")
Operations = AbstractSet[tf.Operation]
Values = Mapping[str, tf.Tensor]  # By the name that each has in the traced graph.


class Outputs(NamedTuple):
    tensors: Tensors  # For the next stage, or on the last stage for the metrics.
    loss: tf.Tensor = 0.0  # On the last stage, a sum over the micro-batch.
    weight: tf.Tensor = 0.0  # What the sum over the whole batch is divided by.
    aux_loss: tf.Tensor = 0.0  # From layers' `add_loss`: a mean over the micro-batch's examples.
    terms: tf.Tensor = ()  # Any other figures of the last stage's, to add up over the batch.


class Trace(NamedTuple):
    """What is what in a graph of both passes."""

    forward: Sequence[tf.Operation]
    outputs: Outputs
    seeds: Tensors  # The gradients from which the backward pass starts, made by `seed_for`.
    downstream: Tensors  # The inputs' gradients.
    additions: Sequence[tf.Operation | None]  # Each adds a variable's gradient to its sum.


def seed_for(result: tf.Tensor) -> tf.Tensor:
    zeros = tf.zeros(tf.shape(result), result.dtype)
    return tf.raw_ops.PlaceholderWithDefault(input=zeros, shape=result.shape)


class _Backward(NamedTuple):
    now: Subgraph
    later: Subgraph | None
    downstream: Tensors
    used: list[bool]


class Passes:
    def __init__(self, function: tf.types.experimental.ConcreteFunction, trace: Trace) -> None:
        self._trace, self._cutter = trace, Cutter(function)
        given = {tensor.op for tensor in function.inputs}
        self._done = given | ancestors(trace.forward, given)
        # These are the additions, and any effects that a custom gradient has.
        self._effects = [op for op in self._cutter.places if op not in self._done and _acts(op)]
        ends = [*self._effects, *(x.op for x in trace.downstream if x is not None)]
        backward = ancestors(ends, self._done)
        # A tensor need not be kept for the sake of its shape.
        shapes = [op for op in backward if op.type in _SHAPES]
        self._done |= {op for op in shapes if all(x.op in self._done for x in op.inputs)}
        kept = self._cutter.feeds(backward - self._done)
        self._kept = [tensor.name for tensor in kept]
        outputs = [x for x in tf.nest.flatten(trace.outputs) if x is not None]
        self._forward = self._cutter.cut(self._done - given, [*outputs, *kept])
        self._backwards: dict[tuple[tuple[str, ...], bool], _Backward] = {}

    @functools.cached_property
    def unkeyed_draws(self) -> list[str]:
        return unkeyed_draws(self._forward.function)

    def forward(self, arguments: Sequence[tf.Tensor]) -> tuple[Outputs, Activations]:
        """Returns the outputs, and what the backward pass needs."""
        values = dict(zip(self._cutter.arguments, arguments))
        values.update(self._forward(values))
        return _look_up(self._trace.outputs, values), {name: values[name] for name in self._kept}

    def backward(
        self, values: Activations, seeds: Tensors, split: bool
    ) -> tuple[Tensors, Callable[[], object] | None, list[bool]]:
        """Returns the inputs' gradients, what `split` left to do, and which variables have one."""
        pairs = zip(self._trace.seeds, seeds)
        given = {x.name: seed for x, seed in pairs if x is not None and seed is not None}
        key = (tuple(given), split)
        if key not in self._backwards:
            self._backwards[key] = self._cut_backward(*key)
        now, later, downstream, used = self._backwards[key]
        values.update(given)
        values.update(now(values))
        rest = functools.partial(later, {n: values[n] for n in later.feeds}) if later else None
        return _look_up(downstream, values), rest, used

    def _cut_backward(self, given: Sequence[str], split: bool) -> _Backward:
        trace, cutter = self._trace, self._cutter
        seeds = {seed.op for seed in trace.seeds if seed is not None}
        fed = {seed for seed in seeds if seed.outputs[0].name in given}
        # What follows only from outputs that the next stage did not differentiate is no gradient.
        unreached = descendants(seeds - fed) - descendants(fed)
        downstream = [None if x is None or x.op in unreached else x for x in trace.downstream]
        used = [op is not None and op not in unreached for op in trace.additions]
        effects = [op for op in self._effects if op not in unreached]
        fetches, done = [x for x in downstream if x is not None], self._done | fed
        for_inputs = ancestors((x.op for x in fetches), done)
        if not split:
            for_weights, after = self._one_at_a_time(effects, done)
            whole = cutter.cut(for_inputs | for_weights, fetches, after, unreached)
            return _Backward(whole, None, downstream, used)
        for_weights, after = self._one_at_a_time(effects, done | for_inputs)
        now = cutter.cut(for_inputs, [*fetches, *cutter.feeds(for_weights)], None, unreached)
        return _Backward(now, cutter.cut(for_weights, [], after, unreached), downstream, used)

    def _one_at_a_time(
        self, effects: Sequence[tf.Operation], done: Operations
    ) -> tuple[Operations, dict[tf.Operation, list[tf.Operation]]]:
        """The operations that the effects need, and for some of them an effect to wait for.

        Each gradient is then added to its sum, and freed, before the next is computed.
        """
        places, seen = self._cutter.places, set(done)
        after: dict[tf.Operation, list[tf.Operation]] = {}
        ordered = sorted(effects, key=lambda op: max(_float_sources(op, places), default=0))
        for place, effect in enumerate(ordered):
            new = ancestors([effect], seen)
            seen |= new
            working = {op for op in new if op.inputs}
            first = (op for op in working if not any(x.op in working for x in op.inputs))
            after.update(dict.fromkeys(first, ordered[:place][-1:]))
        return seen - done, after


def _float_sources(operation: tf.Operation, places: dict[tf.Operation, int]) -> list[int]:
    return [places[tensor.op] for tensor in operation.inputs if tensor.dtype.is_floating]


def _acts(operation: tf.Operation) -> bool:
    is_read = operation.type in ("ReadVariableOp", "VariableShape")
    is_used = any(tensor.consumers() for tensor in operation.outputs)
    return operation.op_def.is_stateful and not is_read and not is_used


def _look_up(tensors: object, values: Activations) -> tf.Tensor:
    """Returns the same nesting, with the value of each tensor."""
    return tf.nest.map_structure(lambda x: None if x is None else values[x.name], tensors)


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
