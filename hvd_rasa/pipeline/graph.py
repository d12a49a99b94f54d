"""A model as a sequence of nodes, between any two of which a pipeline can cut it.

A node calls one layer. It reads and writes numbered values, and a value that a later node needs
travels through the stages in between.
"""

from __future__ import annotations

import functools
import itertools
from typing import Callable, Dict, Mapping, NamedTuple, Sequence

import numpy as np
import tensorflow as tf

from hvd_rasa.compat import keras
from hvd_rasa.compat.layers import (
    LayerCall,
    calls_of,
    functional_of,
    layers_of,
    make_call,
    mask_of,
    own_training,
    set_mask,
    settings_of,
)
from hvd_rasa.errors import HvdRasaError, invalid

Values = Dict[int, object]  # A value is a tensor or, in a list of layers, any nesting of them.


class Node(NamedTuple):
    layer: keras.layers.Layer | None  # None for a mere operation, such as `x + y` in Keras 3.
    inputs: Sequence[int]
    outputs: Sequence[int]
    function: Callable[..., Sequence[object]]  # Of the layer, the inputs and `training`.

    def run(self, values: Values, training: bool) -> None:
        results = self.function(self.layer, [values[number] for number in self.inputs], training)
        values.update(zip(self.outputs, results))

    @property
    def sublayers(self) -> list[keras.layers.Layer]:
        return [] if self.layer is None else layers_of(self.layer)


class Graph:
    def __init__(self, model: object, sizes: Sequence[int] | None = None) -> None:
        """If `sizes` count the layers of a list, those are not divided any further."""
        self.nodes: list[Node] = []
        self.containers: list[keras.Model] = []  # The models whose calls became nodes.
        self._numbers = itertools.count()
        is_functional = not isinstance(model, keras.Sequential) and functional_of(model) is model
        self.model: keras.Model | None = model if is_functional else None
        if self.model is None:
            self._add_list(_listed(model), sizes)
        else:
            self._add_model(self.model)
        # For snapshots. It is taken now, since building a layer adds to its settings.
        self.description = [
            (node.inputs, [settings_of(layer) for layer in node.sublayers]) for node in self.nodes
        ]
        born = {n: place for place, node in enumerate(self.nodes) for n in node.outputs}
        last_use = {n: place for place, node in enumerate(self.nodes) for n in node.inputs}
        last_use.update(dict.fromkeys(self.outputs, len(self.nodes)))
        self._lives = {n: (born.get(n, -1), end) for n, end in sorted(last_use.items())}

    def crossing(self, cut: int) -> list[int]:
        """The values that go from the first `cut` nodes to the others, or in or out at the ends."""
        if cut in (0, len(self.nodes)):
            return self.outputs if cut else self.inputs
        return [number for number, (born, end) in self._lives.items() if born < cut <= end]

    def arrange(self, x: object) -> list[object]:
        """The user's arrays as the input values, with the types and ranks that the model wants."""
        if self.model is None:
            return [x]
        ports = _input_ports(self.model)
        arrays: list[object] = []
        declared = tf.nest.flatten(self.model.input)
        for name, wanted, given in zip(ports.names, declared, ports.match("x", x)):
            if given is None:
                raise ports.mismatch("x", f"nothing for {name}")
            array, shape = _with_rank(given, len(wanted.shape)), [None, *wanted.shape[1:]]
            if not tf.TensorShape(shape).is_compatible_with(array.shape):
                raise ports.mismatch("x", f"shape {given.shape} for {name}, and not {tuple(shape)}")
            arrays.append(np.asarray(array, tf.as_dtype(wanted.dtype).as_numpy_dtype))
        return arrays

    @functools.cached_property
    def ties(self) -> dict[int, list[int]]:
        """For a listed layer's node, the others that share a sublayer, and so weights, with it."""
        places = [place for place, node in enumerate(self.nodes) if node.function is _call_listed]
        parts = {place: set(map(id, self.nodes[place].sublayers)) for place in places}
        return {a: [b for b in places if a != b and parts[a] & parts[b]] for a in places}

    def _add_list(self, layers: list[keras.layers.Layer], sizes: Sequence[int] | None) -> None:
        self.holders = layers  # Weights are named by the first of these that holds them.
        self.inputs = self.outputs = [next(self._numbers)]
        self.ports = Ports("output", 0, ["output"])
        for layer in layers:
            # Whether a Sequential has a graph depends on whether this rank has built it.
            divides = sum(sizes or ()) != len(layers) and not isinstance(layer, keras.Sequential)
            inner = _graph_within(layer) if divides else None
            if inner and len(inner.inputs) == len(inner.outputs) == 1:
                entered = self._add(None, self.outputs, 1, _conforming(inner.inputs[0]))
                self.outputs = self._add_calls(inner, entered, None)
            else:
                self.outputs = self._add(layer, self.outputs, 1, _call_listed)

    def _add_model(self, model: keras.Model) -> None:
        for method in ("train_step", "compute_loss"):
            if getattr(type(model), method) is not getattr(keras.Model, method):
                raise HvdRasaError(f"A pipeline would ignore this model's own {method}.")
        self.holders = [*model.layers, model]
        declared, results = tf.nest.flatten(model.input), tf.nest.flatten(model.output)
        self.inputs = [next(self._numbers) for _ in declared]
        numbers = dict(zip(map(id, declared), self.inputs))
        outputs = self._add_calls(model, [numbers[id(x)] for x in model.inputs], None)
        places = [[id(x) for x in model.outputs].index(id(result)) for result in results]
        self.outputs = [outputs[place] for place in places]
        self.ports = Ports("outputs", model.output, [model.output_names[n] for n in places])

    def _add_calls(self, model: keras.Model, inputs: Sequence[int], training: object) -> list[int]:
        """Returns the outputs. Unless `training` is None, it holds whatever the step's is."""
        self.containers.append(model)
        numbers = dict(zip(map(id, model.inputs), inputs))
        for call in calls_of(model):
            inner = _graph_within(call.operation)
            if inner and (given := _inputs_for(inner, call)):
                entered = [
                    self._conformed(numbers[id(x)], x, wanted)
                    for x, wanted in zip(given, inner.inputs)
                ]
                own = own_training(call)
                outputs = self._add_calls(inner, entered, training if own is None else own)
            else:
                layer = call.operation if isinstance(call.operation, keras.layers.Layer) else None
                function = functools.partial(_make_call, call, training)
                sources = [numbers[id(x)] for x in call.inputs]
                outputs = self._add(layer, sources, len(call.outputs), function)
            numbers.update(zip(map(id, call.outputs), outputs))
        return [numbers[id(x)] for x in model.outputs]

    def _conformed(self, number: int, given: tf.Tensor, wanted: tf.Tensor) -> int:
        if given.dtype == wanted.dtype and len(given.shape) == len(wanted.shape):
            return number
        return self._add(None, [number], 1, _conforming(wanted))[0]

    def _add(
        self,
        layer: keras.layers.Layer | None,
        inputs: Sequence[int],
        count: int,
        function: Callable[..., Sequence[object]],
    ) -> list[int]:
        outputs = list(itertools.islice(self._numbers, count))
        self.nodes.append(Node(layer, inputs, outputs, function))
        return outputs


def _listed(model: object) -> list[keras.layers.Layer]:
    layers = model.layers if isinstance(model, keras.Sequential) else model
    if not isinstance(layers, (list, tuple)) or not all(
        isinstance(layer, keras.layers.Layer) for layer in layers
    ):
        raise invalid("model", model, "a functional model, a keras.Sequential or a list of layers")
    return [layer for layer in layers if not isinstance(layer, keras.layers.InputLayer)]


def _graph_within(layer: keras.layers.Layer) -> keras.Model | None:
    """A nested model, unless it does more than its layers do."""
    return None if getattr(layer, "activity_regularizer", None) else functional_of(layer)


def _input_ports(model: keras.Model) -> Ports:
    return Ports("inputs", model.input, [x.name for x in tf.nest.flatten(model.input)])


def _inputs_for(inner: keras.Model, call: LayerCall) -> list[tf.Tensor] | None:
    """What a nested model's call gives each of its inputs, if it gives nothing else."""
    arguments, options = call.arguments(call.inputs)
    if len(arguments) != 1 or not set(options) <= {"training", "mask"}:
        return None
    masks = [x for x in tf.nest.flatten(options.get("mask")) if x is not None]
    if not set(map(id, masks)) <= {id(mask_of(x)) for x in tf.nest.flatten(arguments[0])}:
        return None
    given = _input_ports(inner).match(inner.name, arguments[0])
    symbolic = set(map(id, call.inputs))
    if id(options.get("training")) in symbolic or not set(map(id, given)) <= symbolic:
        return None
    by_input = dict(zip(map(id, tf.nest.flatten(inner.input)), given))
    return [by_input[id(x)] for x in inner.inputs]


def _call_listed(layer: keras.layers.Layer, inputs: list[object], training: bool) -> list[object]:
    return [layer(inputs[0], training=training)]


def _make_call(
    call: LayerCall, fixed: object, layer: object, inputs: list[object], training: bool
) -> list[tf.Tensor]:
    return make_call(call, inputs, training if fixed is None else fixed)


def _conforming(wanted: tf.Tensor) -> Callable[..., list[tf.Tensor]]:
    """A node's function that does what Keras does to the input of a model."""

    def conform(layer: None, inputs: list[object], training: bool) -> list[tf.Tensor]:
        (given,) = tf.nest.flatten(inputs)
        result = tf.cast(_with_rank(given, len(wanted.shape)), wanted.dtype)
        if mask_of(given) is not None:
            set_mask(result, mask_of(given))
        return [result]

    return conform


def _with_rank(value: tf.Tensor, rank: int) -> tf.Tensor:
    """Adds or removes a last axis of length 1."""
    if len(value.shape) == rank + 1 and value.shape[-1] == 1:
        return value[..., 0]
    return value[..., None] if len(value.shape) == rank - 1 else value


class Ports:
    """A model's inputs, or its outputs, in the order of `tf.nest.flatten`."""

    def __init__(self, kind: str, nested: object, layer_names: Sequence[str]) -> None:
        self._kind, self.layer_names = kind, list(layer_names)
        self.structure = tf.nest.map_structure(lambda _: 0, nested)
        members = self.structure.values() if isinstance(self.structure, dict) else ()
        self._is_deep = any(map(tf.nest.is_nested, members))
        has_keys = members and not self._is_deep
        self.names: list[str] = sorted(self.structure) if has_keys else self.layer_names

    def match(self, what: str, given: object, is_setting: bool = False) -> list[tf.Tensor]:
        """A value for each, or None where a dict has none.

        One value of a setting, such as the loss, holds for all. Data may have more keys than these.
        """
        if isinstance(given, Mapping) and not self._is_deep:
            if is_setting and not set(given) <= {*self.names, *self.layer_names}:
                raise self.mismatch(what, f"the keys {', '.join(map(str, given))}")
            pairs = zip(self.names, self.layer_names)
            return [given.get(name, given.get(layer_name)) for name, layer_name in pairs]
        if given is None or (is_setting and not tf.nest.is_nested(given)):
            return [given] * len(self.names)
        if len(values := tf.nest.flatten(given)) != len(self.names):
            raise self.mismatch(what, f"{len(values)}")
        return values

    def pack(self, values: Sequence[object]) -> object:
        """As Keras gives a model's outputs: a list of one is that one."""
        is_single = isinstance(self.structure, (list, tuple)) and len(values) == 1
        return tf.nest.pack_sequence_as(0 if is_single else self.structure, list(values))

    def mismatch(self, what: str, found: str) -> HvdRasaError:
        return HvdRasaError(
            f"`{what}` must match the model's {self._kind} ({', '.join(self.names)}), but it has "
            f"{found}."
        )
