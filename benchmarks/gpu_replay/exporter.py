"""Collects compiled functions in a bundle, with their inputs and their results on this CPU."""

from __future__ import annotations

from typing import Sequence

import numpy as np
import tensorflow as tf
from tensorflow.compiler.xla.service.hlo_pb2 import HloModuleProto

from benchmarks.gpu_replay.bundle import Bundle, Signature, digest

GRADIENT = "gradient"


class Exporter:
    def __init__(self, title: str, weights: Sequence[tf.Variable]) -> None:
        self.bundle = Bundle(title)
        self._names: dict[int, tuple[str, tf.Tensor]] = {}  # It holds them, so no id is reused.
        for place, weight in enumerate(weights):
            if spread := float(np.std(weight)):
                weight.assign(self.seed(f"weight {place}", weight.shape.as_list(), spread))
                self._names[id(weight.handle)] = f"weight {place}", weight.handle

    def seed(self, name: str, shape: list[int], spread: float) -> tf.Tensor:
        self.bundle.seeded[name] = shape, spread
        tensor = tf.constant(self.bundle.array(name))
        self._names[id(tensor)] = name, tensor
        return tensor

    def add(
        self,
        name: str,
        function: tf.types.experimental.GenericFunction,
        arguments: Sequence[tf.Tensor],
        result: str | None = None,
        hidden: Sequence[tf.Variable] = (),
    ) -> None:
        """`result` names the first one. If there is none, the variables are what is checked.

        `hidden` has the variables that the function knows only by their handles.
        """
        traced = function.get_concrete_function(*arguments)
        variables = {id(x.handle): x for x in (*traced.variables, *hidden)}
        hlo = function.experimental_get_compiler_ir(*arguments)(stage="hlo_serialized")
        module = HloModuleProto.FromString(hlo)
        shape, offered = module.host_program_shape, iter([*arguments, *traced.captured_inputs])
        # An input that XLA needs while compiling is no parameter.
        inputs = [
            next(x for x in offered if variables.get(id(x), x).shape == list(each.dimensions))
            for each in shape.parameters
        ]
        names = [self._name(x, variables.get(id(x), x)) for x in inputs]
        outputs: list[str | None] = [result, *[None] * (len(shape.result.tuple_shapes) - 1)]
        written = {
            entry.output_shape_index[0]: entry.parameter_number
            for entry in module.input_output_alias.entries
        }
        for output, parameter in written.items():
            outputs[output] = names[parameter]
        uploads = [self._name(x, x) for x in arguments if self._name(x, x) != GRADIENT]
        self.bundle.programs[name] = Signature(names, outputs, uploads)
        self.bundle.stored[f"hlo/{name}"] = np.frombuffer(hlo, np.uint8)

        before = [variable.read_value() for variable in variables.values()]
        found = {0: tf.nest.flatten(function(*arguments))[0]}
        if not result:
            found = {output: variables[id(inputs[at])] for output, at in written.items()}
        for output, value in found.items():
            self.bundle.stored[f"expected/{name}/{output}"] = digest(value.numpy())
        for variable, value in zip(variables.values(), before):
            variable.assign(value)

    def _name(self, given: tf.Tensor, value: tf.Tensor | tf.Variable) -> str:
        if id(given) not in self._names:
            name = str(len(self._names))
            self._names[id(given)], self.bundle.stored[f"input/{name}"] = (
                (name, given),
                value.numpy(),
            )
        return self._names[id(given)][0]
