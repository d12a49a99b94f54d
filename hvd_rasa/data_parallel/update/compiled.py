"""All that follows the allreduce, as one function that needs nothing from the host."""

from __future__ import annotations

import functools
from typing import Callable, ContextManager, Mapping, NamedTuple, Sequence

import tensorflow as tf

from hvd_rasa.compat.graphs import replacing_cond, written_by
from hvd_rasa.data_parallel.update.layout import Layout
from hvd_rasa.data_parallel.update.plain import PlainUpdate
from hvd_rasa.data_parallel.update.skips import SkipCounter
from hvd_rasa.util.patching import installed


class Packed(NamedTuple):
    """A gradient with its zeros left out, which are the same on all ranks."""

    vector: tf.Tensor
    # Takes the sum of the vectors and the `arguments`, and gives a gradient for each variable.
    unpack: Callable[..., Sequence[tf.Tensor]]
    arguments: Sequence[tf.Tensor]


class CompiledUpdate:
    def __init__(
        self,
        plain: PlainUpdate,
        layout: Layout,
        jit_compile: bool,
        at_end: Callable[[tf.Tensor], None],
    ) -> None:
        """`at_end` is traced after the update, and is told whether that was applied."""
        self._plain, self._layout, self._at_end = plain, layout, at_end
        self.skipped = SkipCounter()

        def compiled(function: Callable[..., None], *shapes: list[int]) -> Callable[..., None]:
            signature = [tf.TensorSpec(shape, layout.dtype) for shape in shapes]
            return tf.function(function, signature, autograph=False, jit_compile=jit_compile)

        def from_packed(unpack: Callable[..., Sequence[tf.Tensor]]) -> Callable[..., None]:
            def update(vector: tf.Tensor, *arguments: tf.Tensor) -> None:
                mean = layout.join(unpack(vector, *arguments))
                self._update(mean, tf.constant(True), {}, checked=vector)

            return tf.function(update, autograph=False, jit_compile=jit_compile)

        self.from_packed = functools.lru_cache(None)(from_packed)
        self.from_mean = compiled(self._from_mean, [layout.length])
        self.from_sums = compiled(self._from_sums, [layout.length], [], [len(layout.variables)])

    def _from_mean(self, gradient: tf.Tensor) -> None:
        self._update(gradient, tf.constant(True), {})

    def _from_sums(self, gradient: tf.Tensor, weight: tf.Tensor, uses: tf.Tensor) -> None:
        """The arguments are those of `Sums`."""
        self._update(gradient / weight, weight > 0, dict(enumerate(tf.unstack(uses > 0))))

    def _update(
        self,
        mean: tf.Tensor,
        is_due: tf.Tensor,
        used: Mapping[int, tf.Tensor],
        checked: tf.Tensor | None = None,
    ) -> None:
        """`checked` is a shorter vector with the same numbers as `mean`, apart from zeros."""
        finite = tf.reduce_all(tf.math.is_finite(mean if checked is None else checked))
        accepted = tf.constant(True) if self._plain.scales_loss else finite

        def apply() -> None:
            self._plain.apply(self._layout.split(mean), self._layout.variables, used)

        with branchless():
            tf.cond(is_due & accepted, apply, lambda: None)
            self.skipped.count(applied=is_due & accepted, skipped=is_due & ~accepted)
            self._at_end(is_due & finite)


def branchless() -> ContextManager[None]:
    """Meanwhile, a traced `tf.cond` runs both of its branches, and keeps the effects of one.

    A GPU would have to send the predicate to the host.
    """
    return installed([replacing_cond(_select)])


def _select(
    predicate: tf.Tensor, if_true: Callable[[], object], if_false: Callable[[], object]
) -> object:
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
