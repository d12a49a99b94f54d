"""Keras losses as sums and counts, so that micro-batches add up to the whole batch's mean."""

from __future__ import annotations

import numbers
from typing import Sequence

import numpy as np
import tensorflow as tf

from hvd_rasa.compat.graphs import unconverted
from hvd_rasa.compat.layers import mask_of
from hvd_rasa.compat.version import keras
from hvd_rasa.data_parallel.separability import Analysis, Kind, is_stock_function
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.pipeline.engine.stage import Tensors
from hvd_rasa.pipeline.graph import Ports
from hvd_rasa.util.arguments import invalid

_MEANS = ("auto", "mean", "sum_over_batch_size")


class Objective:
    """The weighted losses of a model's outputs. Each is a mean over its own count of positions."""

    def __init__(self, ports: Ports, loss: object, loss_weights: object = None) -> None:
        self._ports, self.given = ports, (loss, loss_weights)
        losses = ports.match("loss", loss, is_setting=True)
        self._terms = {place: _Term(x) for place, x in enumerate(losses) if x is not None}
        if not self._terms:
            raise invalid("loss", loss, "a loss for at least one output")
        weights = ports.match("loss_weights", loss_weights, is_setting=True)
        if not all(x is None or isinstance(x, numbers.Real) for x in weights):
            raise invalid("loss_weights", loss_weights, "a number for each output")
        self._weights = [
            1.0 if x is None else float(x) for x in map(weights.__getitem__, self._terms)
        ]
        self.has_several = len(self._terms) > 1
        self._factors = tf.Variable(self._weights, trainable=False)

    @property
    def counts_rows(self) -> bool:
        """Whether each count is the number of rows, whatever the data. Only a trace can tell."""
        return all(term.counts_rows for term in self._terms.values())

    def arrange(self, y: object, sample_weight: object) -> list[np.ndarray]:
        """The targets of all outputs, and then their sample weights. Some may be None."""
        targets = self._ports.match("y", y)
        for place in self._terms:
            if targets[place] is None:
                raise self._ports.mismatch("y", f"nothing for {self._ports.names[place]}")
        return [*targets, *self._ports.match("sample_weight", sample_weight, is_setting=True)]

    def __call__(self, targets: Tensors, outputs: Tensors) -> tuple[tf.Tensor, ...]:
        """The sum to differentiate, what to divide it by, and each loss's own sum and count."""
        pairs = [
            term(targets[place], outputs[place], targets[len(outputs) + place])
            for place, term in self._terms.items()
        ]
        loss = tf.reduce_sum(tf.stack([pair[0] for pair in pairs]) * self._factors)
        rows = tf.shape(targets[min(self._terms)])[0]
        return loss, rows if self.has_several else pairs[0][1], tf.stack(tf.nest.flatten(pairs))

    def expect(self, terms: Sequence[float], rows: int) -> None:
        """Several losses are divided by the rows, so each must make up for its own count."""
        if self.has_several:
            pairs = zip(self._weights, terms[1::2])
            self._factors.assign([weight * rows / (count or rows) for weight, count in pairs])

    def logs(self, terms: Sequence[float]) -> dict[str, float]:
        means = [total / count if count else 0.0 for total, count in zip(terms[::2], terms[1::2])]
        names = [f"{self._ports.names[place]}_loss" for place in self._terms]
        each = dict(zip(names, means)) if len(self._ports.names) > 1 else {}
        return {"loss": float(np.dot(self._weights, means)), **each}


class _Term:
    def __init__(self, loss: object) -> None:
        try:
            resolved = keras.losses.get(loss) if isinstance(loss, str) else loss
        except ValueError:
            resolved = None
        if not callable(resolved):
            raise invalid("loss", loss, "a Keras loss, its name, or a function")
        reduction = getattr(resolved, "reduction", "auto")
        if reduction not in _MEANS:
            raise invalid("reduction", reduction, "the default, since a pipeline takes the mean")
        self._values = resolved.call if isinstance(resolved, keras.losses.Loss) else resolved
        # A user's function may give any number of values, as when it leaves out the padding.
        self._is_stock = getattr(resolved, "fn", resolved).__module__.startswith("keras.")
        self._may_compare, self.counts_rows = not is_stock_function(resolved), True

    def __call__(
        self, y: tf.Tensor, predictions: tf.Tensor, weights: tf.Tensor | None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """As in Keras, the count leaves out masked positions, but not those of weight zero.

        Both are divided by the positions in a row, so that their size does not depend on length.
        """
        if not tf.is_tensor(predictions):
            raise HvdRasaError("A pipeline's last layer must give one tensor.")
        y = tf.cast(y, tf.float32)
        if y.shape.rank == 1 < predictions.shape.rank:
            y = y[:, None]
        predictions_32 = tf.cast(predictions, tf.float32)
        values = self._values(y, predictions_32)
        if values.shape.rank == 0:
            raise HvdRasaError(
                "The loss gives one number for a batch, so micro-batches cannot be weighed. "
                "Return one for each example or position."
            )
        if self._may_compare:
            self._refuse_pairwise(y, predictions_32)
        counted = tf.ones_like(values)
        self.counts_rows &= self._is_stock
        for masked in (predictions, values):
            mask = mask_of(masked)  # AutoGraph cannot convert `:=`.
            if mask is not None:
                counted *= _broadcastable_to(values, mask)
                self.counts_rows = False
        scale = counted if weights is None else counted * _broadcastable_to(values, weights)
        row = tf.shape(values if self._is_stock else y)[1 : values.shape.rank]
        positions = tf.maximum(tf.reduce_prod(tf.cast(row, tf.float32)), 1.0)
        total, count = (tf.cast(tf.reduce_sum(x), tf.float32) for x in (values * scale, counted))
        return total / positions, count / positions

    @unconverted
    def _refuse_pairwise(self, y: tf.Tensor, predictions: tf.Tensor) -> None:
        analysis = Analysis(
            lambda pair: [self._values(*pair)], [y, predictions], keras.layers.Layer()
        )
        if Kind.MIXED in analysis.results:
            raise HvdRasaError(
                "The loss compares the examples of a batch, or divides by a sum over them, so "
                "micro-batches cannot compute it. A pipeline takes no pairwise loss."
            )


def _broadcastable_to(values: tf.Tensor, factors: tf.Tensor) -> tf.Tensor:
    factors = tf.cast(factors, values.dtype)
    if factors.shape.rank == values.shape.rank + 1:
        return tf.squeeze(factors, -1)
    return factors[(...,) + (None,) * (values.shape.rank - factors.shape.rank)]
