"""The links after the reduction, as one function that needs nothing from the host."""

from __future__ import annotations

import functools
from typing import Callable, NamedTuple, Sequence

import tensorflow as tf

from hvd_rasa.compat.graphs import replacing_cond, written_by
from hvd_rasa.data_parallel.update.chain import Gradient, IfFinite, Reduced, is_not_finite
from hvd_rasa.data_parallel.update.layout import Layout
from hvd_rasa.data_parallel.update.reduction import Sums
from hvd_rasa.util.patching import installed


class Packed(NamedTuple):
    """A gradient with its zeros left out, which are the same on all ranks."""

    vector: tf.Tensor
    # Takes the sum of the vectors and the `arguments`, and gives a gradient for each variable.
    unpack: Callable[..., Sequence[tf.Tensor]]
    arguments: Sequence[tf.Tensor]


class Compiled:
    """Each function takes a gradient that is summed over ranks, and runs `guard` on it."""

    def __init__(
        self, guard: IfFinite, layout: Layout, checks: Callable[[], bool], jit_compile: bool
    ) -> None:
        """`checks` says whether a gradient that is not finite is for `guard` to skip."""

        def update(gradient: object, checked: Sequence[tf.Tensor], weight: object = 1) -> None:
            # A GPU would have to send a predicate to the host, so no `tf.cond` may stay a branch.
            with installed([replacing_cond(_select)]):
                guard.counting(Reduced(gradient, checks() and is_not_finite(checked), weight))

        def of_sums(buckets: Sequence[tf.Tensor], weight: tf.Tensor, uses: tf.Tensor) -> None:
            update(Sums(buckets, weight, uses), buckets, weight)

        def of_mean(vector: tf.Tensor) -> None:
            update(Gradient(layout.split(vector), layout.variables), [vector])

        def of_packed(unpack: Callable[..., Sequence[tf.Tensor]]) -> Callable[..., None]:
            def run(vector: tf.Tensor, *arguments: tf.Tensor) -> None:
                values = layout.split(layout.join(unpack(vector, *arguments)))
                update(Gradient(values, layout.variables), [vector])

            return compiled(run)

        compiled = functools.partial(tf.function, autograph=False, jit_compile=jit_compile)
        self.of_sums, self.of_packed = compiled(of_sums), functools.lru_cache(None)(of_packed)
        self.of_mean = compiled(of_mean, [tf.TensorSpec([layout.length], layout.dtype)])


def _select(
    predicate: tf.Tensor, if_true: Callable[[], object], if_false: Callable[[], object]
) -> object:
    """Runs both branches of a `tf.cond`, and keeps the effects of one."""
    first, second = _traced(if_true), _traced(if_false)
    written = {
        id(handle): (handle, dtype)
        for branch in (first, second)
        for handle, dtype in written_by(branch)
    }.values()

    def read() -> list[tf.Tensor]:
        return [tf.raw_ops.ReadVariableOp(resource=x, dtype=dtype) for x, dtype in written]

    def write(values: list[tf.Tensor]) -> None:
        for (handle, _), value in zip(written, values):
            tf.raw_ops.AssignVariableOp(resource=handle, value=value)

    def chosen(one: tf.Tensor | None, other: tf.Tensor | None) -> tf.Tensor | None:
        return None if one is None else tf.where(predicate, one, other)

    before = read()
    first_results, first_values = first(), read()
    write(before)
    second_results = second()
    write(list(map(chosen, first_values, read())))
    if first.structured_outputs is None:
        return None
    return tf.nest.map_structure(chosen, first_results, second_results)


def _traced(branch: Callable[[], object]) -> tf.types.experimental.ConcreteFunction:
    def as_tensors() -> object:
        """A branch may return an operation, which a function may not."""
        return tf.nest.map_structure(
            lambda x: tf.constant(True) if isinstance(x, tf.Operation) else x, branch()
        )

    return tf.function(as_tensors, autograph=False).get_concrete_function()
