"""One micro-batch's forward and backward pass, traced as one graph and cut where ranks must meet.

The losses need the rows of the whole batch, but a collective cannot be compiled. So the first part
puts this micro-batch's rows into their slots of a buffer of zeros, and keeps its activations. The
second part takes the sum of all those buffers, and gives the gradient of this micro-batch's rows.
"""

from __future__ import annotations

import warnings
from typing import Any, Callable, Dict, Mapping, NamedTuple, Sequence

import numpy as np
import tensorflow as tf

from hvd_rasa.compat.graphs import call_on_tensors, trace_once
from hvd_rasa.data_parallel.randomness import unkeyed_draws
from hvd_rasa.frameworks.rasa.engines.device_crf import Tagging
from hvd_rasa.frameworks.rasa.engines.device_ops import Size, add_up, size_of, take
from hvd_rasa.frameworks.rasa.engines.figures import FigureSums
from hvd_rasa.pipeline.engine.passes import Cutter, Subgraph, ancestors, descendants

Values = Dict[str, tf.Tensor]  # By the name that each has in the traced graph.
# XLA writes the inputs and results of these to memory anyway. It fuses all others, so they are
# cheaper to compute again than to keep.
_UNFUSED = (
    "MatMul",
    "BatchMatMulV2",
    "Sum",
    "Max",
    "Min",
    "Pack",
    "Softmax",
    "UnsortedSegmentSum",
    "TensorListStack",
)


class Exchange:
    def __init__(self, summed: tf.Tensor | None) -> None:
        """With no `summed` buffer, this micro-batch's rows are all that there is."""
        self._summed = summed
        self.own: list[tf.Tensor] = []
        self._start: Size = 0

    def whole(
        self, rows: tf.Tensor, slots: tf.Tensor, height: Size, slope: object = 1.0
    ) -> tf.Tensor:
        """The whole batch's rows. The gradient of this micro-batch's is multiplied by `slope`."""
        own = add_up(rows, slots, height)
        if self._summed is None:
            return own
        self.own.append(flat := tf.reshape(own, [-1]))
        start, self._start = self._start, self._start + size_of(flat)
        whole = tf.ensure_shape(
            tf.reshape(self._summed[start : self._start], tf.shape(own)), own.shape
        )

        @tf.custom_gradient
        def joined(rows: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
            return tf.identity(whole), lambda dy: take(tf.convert_to_tensor(dy), slots) * slope

        return joined(rows)


class Traced(NamedTuple):
    gradient: tf.Tensor  # As one vector, whose sum over micro-batches is the batch's.
    figures: Mapping[str, tf.Tensor]
    taggings: dict[str, Tagging]
    # If the gradient has only some rows of the large tables: where each row starts in it.
    row_starts: Sequence[tf.Tensor] = ()


class Program:
    def __init__(
        self,
        trace: Callable[[Exchange, Sequence[tf.Tensor]], Traced],
        specs: Sequence[tf.TensorSpec],
        exchanged: int | None,
        is_alone: bool,
        is_compiled: bool,
    ) -> None:
        """`exchanged` is the length of the buffer, if that is fixed. A micro-batch that `is_alone`
        is the whole batch, and has no first part."""
        self._is_compiled, self.is_whole_update = is_compiled, is_compiled and is_alone
        self._sizes: dict[str, int] = {}
        found: list[Any] = []

        def both(summed: tf.Tensor, *arguments: tf.Tensor) -> list[tf.Tensor]:
            exchange = Exchange(None if is_alone else summed)
            traced = trace(exchange, arguments)
            counted = self._count(traced.figures)
            found.extend(
                [tf.concat([*exchange.own, [0.0]], 0), traced._replace(figures={}), counted]
            )
            return []

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Converting sparse IndexedSlices")
            summed = tf.TensorSpec([None if exchanged is None else exchanged + 1])
            function = trace_once(both, [summed, *specs], autograph=False)
        self.unkeyed_draws = unkeyed_draws(function)
        own, self._results, counted = found
        cutter, given = Cutter(function), {x.op for x in function.inputs}
        self._summed, *self._arguments = cutter.arguments
        self._own, results = own.name, tf.nest.flatten(self._results)
        first = set() if is_alone else ancestors([own.op], given)
        if any(x.name == self._summed for x in cutter.feeds(first)):
            raise ValueError("one of its losses over the whole batch is an input of another")
        ends = [counted, *(x.op for x in results), *function.graph.control_outputs]
        second = ancestors(ends, given | self._kept(first, function))
        passed = [x for x in cutter.feeds(second) if x.op in first]
        passed += [x for x in results if x.op not in second]
        self.parts: list[tf.types.experimental.ConcreteFunction] = []
        self._first = None if is_alone else self._callable(cutter.cut(first, [own, *passed]))
        self._second = self._callable(cutter.cut(second, [x for x in results if x.op in second]))

    def forward(self, arguments: Sequence[tf.Tensor]) -> tuple[tf.Tensor | None, Values]:
        """Returns this micro-batch's buffer, and what `backward` needs."""
        values = dict(zip(self._arguments, map(_tensor, arguments)))
        values.update(self._first(values) if self._first else {})
        return values.get(self._own), values

    def backward(self, values: Values, summed: tf.Tensor | None) -> Traced:
        values = {**values, **self._second({**values, self._summed: summed})}
        return tf.nest.map_structure(lambda x: values[x.name], self._results)

    def take_sums(self) -> FigureSums:
        """The figures since the last call, which have been added up on the device."""
        numbers = np.split(self.sums.numpy(), np.cumsum(list(self._sizes.values())))
        self.sums.assign(tf.zeros_like(self.sums))
        return dict(zip(self._sizes, numbers))

    def _count(self, figures: Mapping[str, tf.Tensor]) -> tf.Operation:
        self._sizes = {name: x.shape[0] for name, x in figures.items()}
        numbers = tf.concat(list(figures.values()), 0)
        with tf.init_scope():
            self.sums = tf.Variable(tf.zeros(numbers.shape), trainable=False)
        # Such a step is skipped, and must not spoil the figures of the others.
        is_finite = tf.reduce_all(tf.math.is_finite(numbers))
        return self.sums.assign_add(tf.where(is_finite, numbers, 0.0), read_value=False)

    def _kept(
        self, first: set[tf.Operation], function: tf.types.experimental.ConcreteFunction
    ) -> set[tf.Operation]:
        """The operations of the first part that the second does not repeat."""
        if not self._is_compiled:
            # A shape that was cast on the host is needed there, and not on the device.
            shapes = {x for x in first if x.type == "Cast" and x.device}
            return {x for x in first - shapes if x.type not in ("Const", "ReadVariableOp")}
        learnt = descendants(x.op for x in function.inputs if x.dtype == tf.resource) & first
        unfused = {x for x in learnt if x.type in _UNFUSED}
        # What follows from the weights alone would be kept as a copy of them.
        of_batch = learnt & descendants(x.op for x in function.inputs if x.dtype != tf.resource)
        return unfused | {
            x.op for op in unfused for x in op.inputs if x.op in of_batch and x.dtype.is_floating
        }

    def _callable(self, part: Subgraph) -> Callable[[Values], Values]:
        if not self._is_compiled:
            self.parts.append(part.function)
            return part
        compiled = tf.function(
            lambda *fed: part(dict(zip(part.feeds, fed))), jit_compile=True, autograph=False
        )
        function = compiled.get_concrete_function(*part.function.structured_input_signature[0])
        self.parts.append(function)
        return lambda values: call_on_tensors(function, [values[name] for name in part.feeds])


class Call(NamedTuple):
    """A micro-batch that is ready to run."""

    program: Program
    arguments: Sequence[np.ndarray]


def _tensor(array: np.ndarray) -> tf.Tensor:
    """On the device, unless it is int32."""
    return tf.identity(array) if isinstance(array, np.ndarray) else array
