"""One rank's stage of the model: a function of tensors, its variables, and their gradients."""

from __future__ import annotations

import functools
from typing import Any, Callable, Generic, Iterable, Optional, Sequence, TypeVar

import tensorflow as tf

from hvd_rasa.data_parallel.randomness import Draws
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.pipeline.engine.passes import Outputs, Passes, Tensors, Trace, seed_for

# Takes the inputs, the targets (only on the last stage), and whether this is training.
Function = Callable[[Tensors, Tensors, bool], Outputs]
# Takes the gradients of `loss`, `aux_loss` and `tensors`, and whether to put off the weights'.
# Returns the inputs' gradients, and a function that does what was put off.
Backward = Callable[[Tensors, bool], "tuple[Tensors, Callable[[], object] | None]"]
T = TypeVar("T")
Spec = Optional[tf.TensorSpec]


class Stage:
    def __init__(
        self,
        function: Function,
        variables: Sequence[tf.Variable],
        state: Sequence[tf.Variable],
        is_first: bool = False,
    ) -> None:
        """`state` is what a forward pass may change, such as batch norm's statistics."""
        self._function, self.variables, self._state = function, list(variables), list(state)
        self._is_first = is_first
        self.sums = [tf.Variable(tf.zeros_like(v), trainable=False) for v in self.variables]
        self.used = [False] * len(self.variables)
        self._draws = Draws()
        self.infer = AnyShape(functools.partial(self._call, training=False))
        self._training = AnyShape(self._trace_both_passes)
        self._traces: dict[tf.Graph, Trace] = {}
        self._passes: dict[tf.Graph, Passes] = {}

    @property
    def traces(self) -> int:
        """The largest number of times that any one of its functions has been traced."""
        return max(self._training.traces, self.infer.traces)

    def forward(
        self, inputs: Tensors, targets: Tensors, key: tf.Tensor, keep: bool
    ) -> tuple[Outputs, Backward]:
        """Unless `keep`, the backward pass holds only the inputs, and recomputes activations."""
        passes = self._passes_for(inputs, targets, key)
        arguments = [x for x in (*inputs, *targets, key) if x is not None]
        outputs, activations = passes.forward(arguments)
        if not keep:
            activations.clear()

        def backward(seeds: Tensors, split: bool) -> tuple[Tensors, Callable[[], object] | None]:
            if not keep:
                self.require_repeatable()
                restore = self.saved_state()
                activations.update(passes.forward(arguments)[1])
                restore()
            downstream, rest, used = passes.backward(activations, seeds, split)
            self.used[:] = [before or now for before, now in zip(self.used, used)]
            return downstream, rest

        return outputs, backward

    def require_repeatable(self) -> None:
        """For a forward pass that has run once, and must now give the same again."""
        if draws := [draw for passes in self._passes.values() for draw in passes.unkeyed_draws]:
            raise HvdRasaError(
                f"A layer draws random numbers with {draws[0]}, which would give others when "
                "activations are recomputed, as with recompute=True or a loss that is no mean. Use "
                "tf.random.uniform."
            )

    def saved_state(self) -> Callable[[], None]:
        """Returns a function that undoes what forward passes have changed since."""
        values = [variable.read_value() for variable in self._state]

        def restore() -> None:
            for variable, value in zip(self._state, values):
                variable.assign(value, read_value=False)

        return restore

    @tf.function(autograph=False)
    def scale(self, factor: tf.Tensor) -> None:
        self._rewrite_sums(lambda total: total * tf.cast(factor, total.dtype))

    def clear(self) -> None:
        self._fill(tf.zeros([]))  # A constant would keep a second copy of the sums in the graph.

    @tf.function(autograph=False)
    def _fill(self, value: tf.Tensor) -> None:
        self._rewrite_sums(lambda total: tf.fill(total.shape, tf.cast(value, total.dtype)))

    def _rewrite_sums(self, change: Callable[[tf.Variable], tf.Tensor]) -> None:
        """Changes one sum at a time, since all at once would hold a second copy of them."""
        before: list[tf.Operation] = []
        for total in self.sums:
            with tf.control_dependencies(before):
                before = [total.assign(change(total), read_value=False)]

    def _passes_for(self, *arguments: object) -> Passes:
        function = self._training.traced_for(*arguments)
        if function.graph not in self._passes:
            self._passes[function.graph] = Passes(function, self._traces[function.graph])
            self._traces.clear()
        return self._passes[function.graph]

    def _call(self, inputs: Tensors, targets: Tensors, key: tf.Tensor, training: bool) -> Outputs:
        with self._draws.keyed(key):
            tensors, *numbers = self._function(inputs, targets, training)
        # Each output is copied, since a tensor that appears twice would get its gradient twice.
        tensors = [None if x is None else tf.identity(x) for x in tensors]
        return Outputs(tensors, *(tf.identity(tf.cast(x, tf.float32)) for x in numbers))

    def _trace_both_passes(self, inputs: Tensors, targets: Tensors, key: tf.Tensor) -> None:
        """This graph never runs as a whole: `Passes` cuts it up."""
        graph = tf.compat.v1.get_default_graph()
        sources = [x if is_floating(x) and not self._is_first else None for x in inputs]
        watched = [x for x in (*sources, *self.variables) if x is not None]
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(watched)
            outputs = self._call(inputs, targets, key, True)
        forward = graph.get_operations()
        results = [outputs.loss, outputs.aux_loss, *(() if targets else outputs.tensors)]
        seeds = [seed_for(x) if is_floating(x) else None for x in results]
        given = [seed for seed in seeds if seed is not None]
        gradients = iter(tape.gradient([x for x in results if is_floating(x)], watched, given))
        by_input = [None if x is None else next(gradients) for x in sources]
        downstream = convert_each(lambda x: tf.identity(tf.convert_to_tensor(x)), by_input)
        additions = [_add(total, gradient) for total, gradient in zip(self.sums, gradients)]
        self._traces[graph] = Trace(forward, outputs, seeds, downstream, additions)


def convert_each(convert: Callable[[Any], tf.Tensor], values: Iterable[object]) -> Tensors:
    return [None if value is None else convert(value) for value in values]


def is_floating(tensor: tf.Tensor) -> bool:
    return tensor is not None and tensor.dtype.is_floating


def _add(total: tf.Variable, gradient: tf.Tensor | tf.IndexedSlices | None) -> tf.Operation | None:
    if isinstance(gradient, tf.IndexedSlices):
        rows = {"indices": gradient.indices, "updates": gradient.values}
        return tf.raw_ops.ResourceScatterAdd(resource=total.handle, **rows)
    return None if gradient is None else total.assign_add(gradient, read_value=False)


class AnyShape(Generic[T]):
    """Like `tf.function` with the loosest shapes that trace. It takes nested tensors and None."""

    def __init__(self, function: Callable[..., T]) -> None:
        self._function = function
        self._known: list[tuple[list[Spec], tf.types.experimental.ConcreteFunction]] = []

    @property
    def traces(self) -> int:
        return len(self._known)

    def __call__(self, *arguments: object) -> T:
        return self.traced_for(*arguments)(*tf.nest.flatten(arguments))

    def traced_for(self, *arguments: object) -> tf.types.experimental.ConcreteFunction:
        """The trace that suits these arguments. It takes them flattened."""
        tensors = tf.nest.flatten(arguments)
        for specs, traced in self._known:
            if len(specs) == len(tensors) and all(map(_fits, specs, tensors)):
                return traced
        # Only a layer can tell which lengths it must know, so the loosest shapes are tried first.
        *loose, exact = (self._specs(tensors, level) for level in range(3))
        for specs in loose:
            try:
                return self._trace(arguments, specs)
            except HvdRasaError:
                raise
            except Exception:
                continue
        return self._trace(arguments, exact)

    def _specs(self, tensors: Sequence[tf.Tensor | None], level: int) -> list[Spec]:
        """Level 0 fixes only the width of float tensors, 1 all but the batch size, and 2 all."""
        earlier = self._known[0][0] if self._known else []
        specs: list[Spec] = []
        for index, tensor in enumerate(tensors):
            if tensor is None:
                specs.append(None)
                continue
            shape = tensor.shape.as_list()
            if level == 0:
                widths = [x.shape[-1:] for x in earlier[index : index + 1] if x and x.shape.rank]
                same = all(tensor.shape[-1:].is_compatible_with(width) for width in widths)
                keeps_width = tensor.dtype.is_floating and len(shape) > 1 and same
                unknown = len(shape) - 1 if keeps_width else len(shape)
                shape[:unknown] = [None] * unknown
            elif level == 1 and shape:
                shape[0] = None
            specs.append(tf.TensorSpec(shape, tensor.dtype))
        return specs

    def _trace(
        self, arguments: object, specs: Sequence[Spec]
    ) -> tf.types.experimental.ConcreteFunction:
        structure = tf.nest.map_structure(lambda _: None, arguments)

        def flat(*tensors: tf.Tensor | None) -> T:
            return self._function(*tf.nest.pack_sequence_as(structure, list(tensors)))

        concrete = tf.function(flat).get_concrete_function(*specs)
        self._known.append((list(specs), concrete))
        return concrete


def _fits(spec: Spec, tensor: tf.Tensor | None) -> bool:
    if spec is None or tensor is None:
        return spec is tensor
    return spec.dtype == tensor.dtype and spec.shape.is_compatible_with(tensor.shape)
