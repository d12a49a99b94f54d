"""Proves, from its graph, that a function gives the same on the parts of a batch as on the whole.

Dividing a batch is right for a layer that takes each example by itself, a loss that is a mean over
examples and a metric that adds up. Anything else would train wrongly, and nothing would report it.

So the function is traced, and never run, on a batch whose size is a large prime. That size shows in
the shape of every tensor that has a row for each example, and each operation is then judged by what
it does to those rows. Keras's own layers, losses and metrics are known by their class. Whatever is
not understood counts as not separable, so a gap here costs speed and never a right result.
"""

from __future__ import annotations

import enum
import inspect
from typing import Any, Callable, Iterable, Sequence

import numpy as np
import tensorflow as tf

from hvd_rasa.compat import KERAS_3, keras
from hvd_rasa.compat.fitting import (
    LossValues,
    compiled_metrics,
    function_behind,
    given_metrics,
    loss_trackers,
    watching_reductions,
)
from hvd_rasa.compat.graphs import graphs_called_by, passing_on, tracing_afresh
from hvd_rasa.compat.layers import (
    keeping_losses,
    layers_of,
    looks_at_batch,
    random_states,
    tf_variable,
    with_attachments,
)
from hvd_rasa.util.patching import Patch, installed

MEANS = ("auto", "mean", "sum_over_batch_size", "mean_with_sample_weight")
_ROWS = 7919
_COMPARING_LOSSES = ("circle", "dice", "tversky")
# Keras's own layers that run the user's code, mix examples or change their weights in a call.
_OPEN_LAYERS = (
    *("Lambda", "Instance", "ClassMethod", "TensorFlowOp", "AddLoss", "AddMetric", "TFSM"),
    *("Torch", "Jax", "Flax", "MixUp", "CutMix", "Spectral"),
)
# For an operation that works along axes, the input that names them.
_AXES_AT = {
    **dict.fromkeys(["Sum", "Mean", "Max", "Min", "Prod", "All", "Any", "EuclideanNorm"], 1),
    **dict.fromkeys(["ArgMax", "ArgMin", "Cumsum", "Cumprod", "CumulativeLogsumexp"], 1),
    "ReverseV2": 1,
    "Roll": 2,
    "GatherV2": 2,
    "ConcatV2": -1,
    "Split": 0,
    "SplitV": 2,
}
_ALONG_LAST_AXIS = ("Softmax", "LogSoftmax", "TopKV2", "NthElement")
_ACROSS_ROWS = ("FusedBatchNorm", "RandomShuffle", "StatelessShuffle")
_OPAQUE = (
    *("PyFunc", "Segment", "Scatter", "Unique", "Where", "Dynamic", "Ragged", "TensorList"),
    *("Call", "While", "If", "Case"),
)
_OF_SHAPES = ("Shape", "ShapeN", "Rank", "Size", "ZerosLike", "OnesLike")
_LINEAR = ("Identity", "Cast", "Neg", "Reshape", "Squeeze", "ExpandDims", "Sum", "Mean")
_WRITES = ("Assign", "ResourceScatter", "ResourceStridedSlice", "ResourceApply")
# Those that `keyed_draws` makes repeatable.
_KEYED = ("RandomUniform", "RandomUniformInt", "RandomStandardNormal", "TruncatedNormal")


class Kind(enum.IntEnum):
    """How a tensor depends on the batch."""

    FREE = enum.auto()  # Not at all.
    SIZE = enum.auto()  # Integers that hold its size, as a shape does.
    ROWS = enum.auto()  # Each row depends only on its own example.
    COUNT = enum.auto()  # A multiple of the number of examples.
    SUM = enum.auto()
    MEAN = enum.auto()
    QUOTIENT = enum.auto()  # One of Keras's losses, with a denominator of its own.
    TOTAL = enum.auto()  # A metric's variable, and what has been added to it.
    UNKNOWN = enum.auto()
    MIXED = enum.auto()  # It certainly brings examples together in some other way.


class Analysis:
    """`results` has the kind of each result. `effects` is FREE if all changes of state add up."""

    def __init__(
        self,
        function: Callable[[list[object]], Sequence[object]],
        tensors: Sequence[object],
        model: keras.layers.Layer,
        trusts_layers: bool = False,
        batched: Sequence[bool] | None = None,
    ) -> None:
        """`function` takes a list like `tensors`, which may be specs, and returns a list."""
        self._trusts_layers = trusts_layers
        # For a result of Keras's own code: its kind, if the tensors beside it hold only rows.
        self._known: dict[int, tuple[Kind, list[tf.Tensor]]] = {}
        self._kinds: dict[int, Kind] = {}
        self._reductions: list[LossValues] = []
        self.results, self.effects = [Kind.UNKNOWN], Kind.FREE
        self.outputs: Sequence[tf.Tensor | None] = []
        specs = list(map(_spec_of, tensors, batched or [True] * len(tensors)))
        patches = [
            Patch(keras.layers.Layer, "__call__", self._call_layer),
            Patch(keras.losses.Loss, "__call__", self._call_loss),
            watching_reductions(self._reductions.append),
        ]

        def traced(given: list[object]) -> list[object]:
            with tracing_afresh():
                return list(function(given))

        try:
            with installed(patches), keeping_losses(model):
                concrete = tf.function(passing_on(traced)).get_concrete_function(specs)
        except Exception:  # It may need eager tensors, or a batch of one size.
            return
        graph = concrete.graph
        self.outputs, self.variables = graph.structured_outputs, list(concrete.variables)
        self._exempt, totals = _state_of(model)
        for outer, inner in graph.captures:
            is_computed = outer.dtype.is_floating and not hasattr(outer, "numpy")
            self._kinds[id(inner)] = Kind.UNKNOWN if is_computed else Kind.FREE
            if id(outer) in totals:
                self._kinds[id(inner)] = Kind.TOTAL
            if id(outer) in self._exempt:
                self._exempt.add(id(inner))
        for argument in graph.inputs:
            self._kinds.setdefault(id(argument), Kind.ROWS if _has_rows(argument) else Kind.FREE)
        self._follow(graph)
        self.results = [self._worst([output]) for output in self.outputs]

    @property
    def gives_rows(self) -> bool:
        """Whether each result is numbers, of which each example decides its own row."""
        return (
            self.effects is Kind.FREE
            and Kind.ROWS in self.results
            and all(
                x is None or (kind is Kind.ROWS and _is_numbers(x) and x.shape[0] in (_ROWS, None))
                for x, kind in zip(self.outputs, self.results)
            )
        )

    def _call_layer(
        self, stock: Callable[..., object], layer: keras.layers.Layer, *args: object, **kw: object
    ) -> object:
        outputs = stock(layer, *args, **kw)
        # Keras 3 pads a ragged input to the longest of the rows that it is given.
        pads = KERAS_3 and any(isinstance(x, tf.RaggedTensor) for x in tf.nest.flatten(args))
        if self._trusts_layers or (is_stock_layer(layer) and not pads):
            self._note(Kind.ROWS, with_attachments(outputs), with_attachments([args, kw]))
        return outputs

    def _call_loss(
        self, stock: Callable[..., tf.Tensor], loss: keras.losses.Loss, *args: object, **kw: object
    ) -> tf.Tensor:
        before, value = len(self._reductions), stock(loss, *args, **kw)
        if loss.reduction in MEANS and len(self._reductions) > before:
            last = self._reductions[-1]
            if is_stock_function(loss):
                self._note(Kind.ROWS, [last.values, last.mask], [args, kw])
            kind = Kind.QUOTIENT if last.has_own_denominator else Kind.MEAN
            if last.values.shape.rank:
                self._note(kind, [value], [last.values, last.mask, args, kw])
        return value

    def _note(self, kind: Kind, outputs: object, inputs: object) -> None:
        """A layer that is given `axis=0` takes the rows away, and so is judged like other code."""
        for output in _tensors_in(outputs):
            if kind is not Kind.ROWS or _has_rows(output):
                self._known[id(output)] = (kind, _tensors_in(inputs))

    def _worst(self, tensors: object) -> Kind:
        kinds = (self._kinds.get(id(x), Kind.UNKNOWN) for x in _tensors_in(tensors))
        return max(kinds, default=Kind.FREE)

    def _follow(self, graph: tf.Graph) -> None:
        # TensorFlow 2.12 keeps a loop within a function as a stub that has no inputs.
        for op in (x for x in graph.get_operations() if type(x) is tf.Operation):
            kinds = [self._kinds.get(id(x), Kind.UNKNOWN) for x in op.inputs]
            if op.type.startswith(_WRITES):
                self._note_write(op, kinds)
            elif op.type.startswith(("Random", "Multinomial")) and op.type not in _KEYED:
                self.effects = max(self.effects, Kind.UNKNOWN)
            inner = self._through_functions(op, kinds)
            for place, output in enumerate(op.outputs):
                if op.type == "Placeholder":
                    self._kinds.setdefault(id(output), Kind.UNKNOWN)
                    continue
                self._kinds[id(output)] = inner[place] if inner else _kind_of(op, kinds, place)
                kind, inputs = self._known.get(id(output), (None, []))
                if kind and self._worst(inputs) is Kind.ROWS:
                    self._kinds[id(output)] = kind
                if (
                    _takes_apart(op, kinds)
                    and self._worst([op.inputs[0].op.inputs[0]]) is Kind.ROWS
                ):
                    self._kinds[id(output)] = Kind.ROWS

    def _through_functions(self, op: tf.Operation, kinds: list[Kind]) -> list[Kind]:
        """For a call or a conditional, the kinds of its outputs. A loop's are not followed."""
        by_graph = []
        for graph in graphs_called_by(op):
            first = len(kinds) - len(graph.inputs)
            for outer, inner, kind in zip(list(op.inputs)[first:], graph.inputs, kinds[first:]):
                self._kinds[id(inner)] = kind
                if id(outer) in self._exempt:
                    self._exempt.add(id(inner))
            self._follow(graph)
            by_graph.append([self._worst([x]) for x in graph.outputs])
        is_plain = "While" not in op.type and all(len(x) == len(op.outputs) for x in by_graph)
        if not (by_graph and is_plain) or (by_graph[1:] and kinds[0] > Kind.SIZE):
            return []
        return [max(each) for each in zip(*by_graph)]

    def _note_write(self, op: tf.Operation, kinds: list[Kind]) -> None:
        adds = {"AssignAddVariableOp": (Kind.COUNT, Kind.SUM), "AssignVariableOp": (Kind.TOTAL,)}
        adds_up = kinds[0] is Kind.TOTAL and kinds[-1] in adds.get(op.type, ())
        if not (adds_up or id(op.inputs[0]) in self._exempt):
            is_opaque = Kind.UNKNOWN in kinds or max(kinds) <= Kind.SIZE
            self.effects = max(self.effects, Kind.UNKNOWN if is_opaque else Kind.MIXED)


def _takes_apart(op: tf.Operation, kinds: list[Kind]) -> bool:
    """Whether it drops a first axis that a transpose has just put before the examples.

    That is how attention commonly takes its queries, keys and values from one product.
    """
    if op.type == "StridedSlice":
        is_one_index = op.get_attr("shrink_axis_mask") == 1 and op.inputs[1].shape == [1]
        drops_first = is_one_index and max(kinds[1:]) is Kind.FREE
    else:
        drops_first = op.type == "Unpack" and op.get_attr("axis") == 0
    if not drops_first or op.inputs[0].op.type != "Transpose":
        return False
    order = tf.get_static_value(op.inputs[0].op.inputs[1])
    return order is not None and list(order[1:2]) == [0]


def _kind_of(op: tf.Operation, kinds: list[Kind], place: int) -> Kind:
    output = op.outputs[place]
    if op.type == "IdentityN":
        return kinds[place]
    if sum(map(_is_of_batch, output.shape or ())) > 1:
        return Kind.MIXED
    if max(kinds, default=Kind.FREE) >= Kind.UNKNOWN:
        return max(kinds)
    if op.type in _OF_SHAPES or max(kinds, default=Kind.FREE) <= Kind.SIZE:
        return _of_no_example(op, kinds, output)
    kinds = [Kind.FREE if kind is Kind.SIZE else kind for kind in kinds]
    if max(kinds) is Kind.ROWS:
        return _of_rows(op, kinds, output)
    return Kind.MIXED if Kind.ROWS in kinds else _of_totals(op, kinds)


def _of_no_example(op: tf.Operation, kinds: list[Kind], output: tf.Tensor) -> Kind:
    """Such a tensor may still depend on the size of the batch, or on an example's place in it."""
    name, is_float = op.type, output.dtype.is_floating
    if any(map(_is_of_batch, output.shape or ())):
        return Kind.ROWS if _has_rows(output) and name != "Range" else Kind.UNKNOWN
    if name == "Const":
        is_small = output.shape.rank < 2 and output.shape.num_elements() < 9
        values = np.ravel(tf.get_static_value(output)) if is_small else np.zeros(0)
        if values.dtype.kind in "if" and any(map(_is_of_batch, values.tolist())):
            return Kind.COUNT if is_float else Kind.SIZE
        return Kind.FREE
    if name in ("Shape", "ShapeN", "Size"):
        return Kind.SIZE if Kind.ROWS in kinds else Kind.FREE
    if Kind.SIZE not in kinds:
        return Kind.FREE
    if name == "Cast" and is_float:
        source = op.inputs[0].op
        is_ragged = source.type == "Size" and not source.inputs[0].shape[:1].is_fully_defined()
        is_size = source.type in ("Const", "StridedSlice", "Size") and not is_ragged
        return Kind.COUNT if is_size else Kind.UNKNOWN
    takes_others = name == "StridedSlice" and np.ravel(tf.get_static_value(op.inputs[1]))[0]
    if is_float or takes_others or (name == "Unpack" and output.value_index):
        return Kind.FREE
    return Kind.SIZE


def _of_rows(op: tf.Operation, kinds: list[Kind], output: tf.Tensor) -> Kind:
    name, shape = op.type, output.shape
    rows = next(x for x, kind in zip(op.inputs, kinds) if kind is Kind.ROWS)
    if any(part in name for part in _OPAQUE) or None in (shape.rank, rows.shape.rank):
        return Kind.UNKNOWN
    if name in _AXES_AT and (name != "GatherV2" or kinds[0] is Kind.ROWS):
        axes = tf.get_static_value(op.inputs[_AXES_AT[name]])
        if axes is None:
            return Kind.UNKNOWN
        if (np.ravel(axes) % rows.shape.rank == 0).any():
            # Rows may be joined only to be split again, and a ragged tensor's are no examples.
            if name.startswith(("Concat", "Split", "Gather")) or not rows.shape[0]:
                return Kind.UNKNOWN
            return {"Sum": Kind.SUM, "Mean": Kind.MEAN}.get(name, Kind.MIXED)
    if name == "L2Loss" and rows.shape[0]:
        return Kind.SUM
    if name == "MatMul" and kinds[1] is Kind.ROWS:
        return Kind.MIXED
    if name.startswith(_ACROSS_ROWS) or (name in _ALONG_LAST_AXIS and rows.shape.rank == 1):
        return Kind.UNKNOWN if "Norm" in name else Kind.MIXED
    if name == "StridedSlice" and np.ravel(tf.get_static_value(op.inputs[3]))[0] != 1:
        return Kind.UNKNOWN
    if name in ("GatherNd", "Einsum", "Transpose", "StridedSlice") and not (
        shape.rank and shape[0]
    ):
        return Kind.UNKNOWN
    is_moved = name == "GatherNd" and kinds[0] is Kind.ROWS
    return Kind.ROWS if _has_rows(output) and not is_moved else Kind.UNKNOWN


def _of_totals(op: tf.Operation, kinds: list[Kind]) -> Kind:
    """Of sums and means over the batch. Only what is linear in them can be computed in parts."""
    name, taken = op.type, [kind for kind in kinds if kind is not Kind.FREE]
    if name in ("Add", "AddV2", "AddN", "Sub", "Pack"):
        adds_up = all(kind in (Kind.COUNT, Kind.SUM) for kind in kinds if kind is not Kind.TOTAL)
        if adds_up and kinds.count(Kind.TOTAL) <= (name != "Sub"):
            return max(kinds)
        if set(taken) == {Kind.MEAN} or taken == [Kind.QUOTIENT]:
            return taken[0]
    elif taken == [Kind.TOTAL]:
        return Kind.TOTAL if name in ("ReadVariableOp", "Identity") else Kind.MIXED
    elif name in ("RealDiv", "DivNoNan") and kinds[1] is not Kind.FREE:
        return Kind.MEAN if kinds == [Kind.SUM, Kind.COUNT] else Kind.MIXED
    elif len(taken) == 1 and name in (*_LINEAR, "Mul", "RealDiv", "DivNoNan"):
        return taken[0] if op.outputs[0].dtype.is_floating else Kind.MIXED
    return Kind.MIXED


def _is_of_batch(length: float | None) -> bool:
    return length is not None and length != 0 and length % _ROWS == 0


def _has_rows(tensor: tf.Tensor) -> bool:
    """A reshape, or a ragged tensor, may hide the size of the batch."""
    if not tensor.shape.rank or any(map(_is_of_batch, tensor.shape[1:])):
        return False
    return tensor.shape[0] in (None, _ROWS + 1) or _is_of_batch(tensor.shape[0])


def _is_numbers(tensor: tf.Tensor) -> bool:
    return isinstance(tensor, tf.Tensor) and tensor.dtype != tf.string


def _spec_of(tensor: Any, is_batched: bool) -> tf.TypeSpec | None:
    if not hasattr(tensor, "shape"):
        return None
    spec = tensor if isinstance(tensor, tf.TypeSpec) else tf.type_spec_from_value(tensor)
    if not (is_batched and tensor.shape.rank):
        return spec
    shape = [_ROWS, *tensor.shape[1:]]
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensorSpec(shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
    return type(spec)(shape, spec.dtype)


def _tensors_in(things: object) -> list[tf.Tensor]:
    """The values of a ragged or a sparse tensor stand for it."""
    flat = tf.nest.flatten(things)
    flat = [x.values if isinstance(x, tf.SparseTensor) else x for x in flat]
    flat = [x.flat_values if isinstance(x, tf.RaggedTensor) else x for x in flat]
    return [x for x in flat if isinstance(x, tf.Tensor)]


def _is_kerass(thing: object) -> bool:
    return getattr(thing, "__module__", "").startswith(("keras.", "tensorflow."))


def is_stock_function(thing: object) -> bool:
    """Of a loss or a metric: Keras's own, and with a value for each example."""
    if inspect.isfunction(thing):
        return _is_kerass(thing) and thing.__name__ not in _COMPARING_LOSSES
    function = function_behind(thing)
    is_plain = function is None or (inspect.isfunction(function) and is_stock_function(function))
    return _is_kerass(type(thing)) and is_plain


def is_all_stock(model: keras.Model) -> bool:
    """Whether it has one output, and Keras's own layers, mean and metrics. It needs no trace."""
    if not (is_stock_layer(model) and len(getattr(model, "outputs", None) or ()) == 1):
        return False
    losses = [keras.losses.get(x) for x in tf.nest.flatten(model.loss) if x is not None]
    metrics = [x for x in given_metrics(model) if not isinstance(x, str)]
    is_mean = len(losses) == 1 and getattr(losses[0], "reduction", "auto") in MEANS
    return is_mean and all(map(is_stock_function, [*losses, *metrics]))


def is_stock_layer(layer: keras.layers.Layer) -> bool:
    def is_stock(part: keras.layers.Layer) -> bool:
        activations = [getattr(part, x, None) for x in ("activation", "recurrent_activation")]
        return (
            _is_kerass(type(part))
            and not any(name in type(part).__name__ for name in _OPEN_LAYERS)
            and all(_is_kerass(x) for x in activations if x is not None)
            and 0 not in tf.nest.flatten(getattr(part, "axis", None))
            and not looks_at_batch(part)
        )

    return all(is_stock(x) for x in layers_of(layer) if not isinstance(x, keras.metrics.Metric))


def _state_of(model: keras.layers.Layer) -> tuple[set[int], set[int]]:
    """The handles of the variables that may change in any way, and of those that must add up."""

    def handles(variables: Iterable[tf.Variable]) -> set[int]:
        return {id(tf_variable(variable).handle) for variable in variables}

    def of(metrics: Iterable[keras.metrics.Metric]) -> set[int]:
        return handles(variable for metric in metrics for variable in metric.variables)

    norms = [x for x in layers_of(model) if type(x) is keras.layers.BatchNormalization]
    compiled = compiled_metrics(model)
    exempt = handles(variable for layer in norms for variable in layer.weights)
    exempt |= handles(random_states(model))
    exempt |= of([*loss_trackers(model), *filter(is_stock_function, compiled)])
    return exempt, of(compiled)
