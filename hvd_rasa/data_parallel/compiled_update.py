"""All that follows the allreduce, as one function that needs nothing from the host."""

from __future__ import annotations

import functools
from typing import Callable, Mapping, NamedTuple, Sequence

import tensorflow as tf

from hvd_rasa.data_parallel.branchless import branchless
from hvd_rasa.data_parallel.layout import Layout
from hvd_rasa.data_parallel.skips import SkipCounter
from hvd_rasa.data_parallel.update import PlainUpdate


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
