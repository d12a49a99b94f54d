"""A pipeline's losses and metrics. They are Keras's own, and computed in the two ways of `fit`.

What adds up is computed on each micro-batch. Any other loss gets the whole batch's outputs from a
forward pass beforehand, and the micro-batches then get its slopes along with their targets.
"""

from __future__ import annotations

import numbers
from typing import Any, Mapping, Sequence

import numpy as np
import tensorflow as tf

from hvd_rasa.callbacks.metrics import MetricState, metric_variables
from hvd_rasa.cluster.ranks import world
from hvd_rasa.compat import keras
from hvd_rasa.compat.fitting import (
    LossValues,
    given_metrics,
    loss_container_of,
    watching_reductions,
)
from hvd_rasa.compat.graphs import passing_on
from hvd_rasa.compat.layers import reattached, variable_key, with_attachments
from hvd_rasa.data_parallel.separability import MEANS, Analysis, Kind, is_stock_function
from hvd_rasa.errors import HvdRasaError, invalid
from hvd_rasa.pipeline.engine.stage import AnyShape, Tensors, convert_each, is_floating
from hvd_rasa.pipeline.graph import Ports
from hvd_rasa.util.patching import attach, installed


class Head(keras.Model):
    """Has no layers, and holds what Keras makes of losses or of metrics."""

    def __init__(self, output_names: Sequence[str], **options: object) -> None:
        super().__init__()
        attach(self, "output_names", list(output_names))
        self.compile(optimizer="sgd", **options)


def whole_batch(parts: Sequence[Tensors]) -> Tensors:
    """Of the same arrays of each micro-batch."""
    return [None if x[0] is None else tf.concat(x, 0) for x in zip(*parts)]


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
        # Whether each loss is a mean. It is None until a batch has shown that.
        self.adds_up: bool | None = all(term.is_stock_mean for term in self._terms.values()) or None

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

    @passing_on
    def of_micro_batch(self, targets: Tensors, tensors: Tensors) -> tuple[tf.Tensor, ...]:
        """The sum to differentiate, what to divide it by, and each loss's own sum and count.

        `tensors` are the outputs with their attachments. A slope for each may follow the `targets`.
        """
        if slopes := targets[2 * len(self._ports.names) :]:
            pairs = [(x, slope) for x, slope in zip(tensors, slopes) if slope is not None]
            return sum(tf.reduce_sum(tf.cast(x, slope.dtype) * slope) for x, slope in pairs), 0, ()
        pairs = [term.sum_and_count(*given) for term, *given in self._each(targets, tensors)]
        loss = tf.reduce_sum(tf.stack([pair[0] for pair in pairs]) * self._factors)
        rows = tf.shape(targets[min(self._terms)])[0]
        return loss, rows if self.has_several else pairs[0][1], tf.stack(tf.nest.flatten(pairs))

    def of_whole_batch(
        self, targets: Tensors, tensors: Tensors, scale: float
    ) -> tuple[list[float], Tensors, dict[str, tf.Tensor]]:
        """Each loss with a count of 1, and the slopes of `scale` times their weighted sum.

        Those are for each of `tensors`, and by its key for each variable that a loss reads itself.
        """
        if self.adds_up is None:
            self.adds_up = all(
                term.is_mean(*given) for term, *given in self._each(targets, tensors)
            )
        sources = [x if is_floating(x) else tf.zeros([]) for x in tensors]
        with tf.GradientTape() as tape:
            tape.watch(sources)
            losses = [term.value(*given) for term, *given in self._each(targets, tensors)]
            total = scale * sum(w * tf.reduce_sum(x) for w, x in zip(self._weights, losses))
        keys = list(map(variable_key, tape.watched_variables()))
        found = tape.gradient(total, [*sources, *tape.watched_variables()])
        slopes = convert_each(lambda x: tf.cast(tf.convert_to_tensor(x), tf.float32), found)
        own = {key: x for key, x in zip(keys, slopes[len(sources) :]) if x is not None}
        terms = [x for loss in losses for x in (float(tf.reduce_mean(loss)), 1)]
        return terms, slopes[: len(sources)], own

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

    def _each(self, targets: Tensors, tensors: Tensors) -> list[tuple[_Term, Any, Any, Any]]:
        """Each loss with its targets, its output and its sample weights."""
        count = len(self._ports.names)
        if len(tensors) != 3 * count:
            raise HvdRasaError("A pipeline's last layer must give one tensor.")
        outputs = reattached([0] * count, tensors)
        return [(x, targets[at], outputs[at], targets[count + at]) for at, x in self._terms.items()]


class _Term:
    def __init__(self, loss: object) -> None:
        try:
            resolved = keras.losses.get(loss) if isinstance(loss, str) else loss
        except ValueError:
            resolved = None
        if not callable(resolved):
            raise invalid("loss", loss, "a Keras loss, its name, or a function")
        self._head, reduction = Head(["output"], loss=resolved), getattr(loss, "reduction", "auto")
        self.is_stock_mean = is_stock_function(resolved) and reduction in MEANS
        self.counts_rows = reduction != "mean_with_sample_weight"

    @passing_on
    def value(self, y: tf.Tensor, output: tf.Tensor, weights: tf.Tensor | None) -> tf.Tensor:
        return tf.cast(loss_container_of(self._head)(y, output, weights), tf.float32)

    @passing_on
    def sum_and_count(
        self, y: tf.Tensor, output: tf.Tensor, weights: tf.Tensor | None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Both are divided by a row's positions, so that their size does not depend on length."""
        reductions: list[LossValues] = []
        with installed([watching_reductions(reductions.append)]):
            mean = self.value(y, output, weights)
        last, sizes = reductions[-1], tf.cast(tf.shape(y), tf.float32)
        count = sizes[0]
        if last.has_own_denominator:
            self.counts_rows = False
            positions = tf.reduce_prod(sizes[1 : last.values.shape.rank])
            count = last.denominator() / tf.maximum(positions, 1)
        return mean * count, count

    def is_mean(self, y: tf.Tensor, output: tf.Tensor, weights: tf.Tensor | None) -> bool:
        """A loss that is one number does not count, since sample weights multiply it whole."""
        reductions: list[LossValues] = []

        def loss(given: list[Any]) -> list[tf.Tensor]:
            with installed([watching_reductions(reductions.append)]):
                return [self.value(given[0], reattached([0], given[2:])[0], given[1])]

        analysis = Analysis(loss, [y, weights, *with_attachments(output)], self._head)
        kind = analysis.results[0] if analysis.effects is Kind.FREE else Kind.UNKNOWN
        return kind in (Kind.MEAN, Kind.QUOTIENT) and bool(reductions[-1].values.shape.rank)


class Metrics:
    """The last stage of each replica counts its own examples."""

    def __init__(self, metrics: object, weighted_metrics: object, ports: Ports) -> None:
        self._head = Head(ports.layer_names, metrics=metrics, weighted_metrics=weighted_metrics)
        self._update, self._wanted = AnyShape(self._count), bool(metrics or weighted_metrics)
        self._ports, self._built, self._is_weighted = ports, False, bool(weighted_metrics)
        # Any other metric may be no sum, so the last rank alone counts it, on whole batches.
        given = [x for x in given_metrics(self._head) if not isinstance(x, str)]
        self._adds_up = all(map(is_stock_function, given))
        self._waiting: list[Tensors] = []
        self.reset()

    def reset(self) -> None:
        self._head.reset_metrics()
        self._losses: dict[str, float] = {}  # Each is a sum over the rows.
        self._rows = 0
        # The metrics' variables and results as of a snapshot.
        self._earlier: list[np.ndarray] = []
        self._earlier_results: dict[str, np.ndarray] = {}

    def end_batch(self, means: Mapping[str, float], rows: int) -> None:
        """A collective, with the batch's losses. Keras weighs a batch by its rows."""
        if not self._adds_up:
            ranks, mine, self._waiting = world(), self._waiting, []
            parts = [x for theirs in ranks.allgather("gathering outputs", mine) for x in theirs]
            if ranks.rank == ranks.size - 1:
                whole, count = whole_batch(parts), 2 * len(self._ports.names)
                self._add(whole[:count], whole[count:])
        self._losses = {name: self._losses.get(name, 0) + x * rows for name, x in means.items()}
        self._rows += rows

    def observe(self, targets: Tensors, tensors: Tensors) -> None:
        targets = targets[: 2 * len(self._ports.names)]
        if not self._adds_up:
            self._waiting.append(convert_each(np.asarray, [*targets, *tensors]))
        elif self._wanted:
            self._add(targets, tensors)

    def _add(self, targets: Tensors, tensors: Tensors) -> None:
        if self._earlier and world().rank == world().size - 1:
            self._count(targets, tensors)  # Keras makes the variables only now.
            for variable, value in zip(metric_variables(self._head), self._earlier):
                variable.assign(value)
            self._earlier = []
        (self._update if self._built else self._count)(targets, tensors)
        self._built = True

    def logs(self) -> dict[str, Any]:
        """A collective."""
        losses = {name: total / self._rows for name, total in self._losses.items()}
        results = self._totals()[1]
        return {"loss": 0.0, **losses, **{n: x if x.ndim else float(x) for n, x in results.items()}}

    def capture(self) -> dict[str, np.ndarray]:
        """A collective. Returns all that has been counted since `reset`."""
        values, results = self._totals()
        return {
            "rows": np.array(self._rows),
            **{f"losses/{name}": np.array(total) for name, total in self._losses.items()},
            **{f"values/{place}": value for place, value in enumerate(values)},
            **{f"results/{name}": result for name, result in results.items()},
        }

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        def of(kind: str) -> dict[str, np.ndarray]:
            return {n[len(kind) :]: x for n, x in arrays.items() if n.startswith(kind)}

        self._losses = {name: float(total) for name, total in of("losses/").items()}
        self._rows = int(arrays["rows"])
        self._earlier, self._earlier_results = list(of("values/").values()), of("results/")

    def _totals(self) -> tuple[list[np.ndarray], dict[str, np.ndarray]]:
        """The metrics' variables, added up over the replicas, and the results of those."""
        if not self._wanted:
            return [], {}
        ranks, values, results = world(), self._earlier, self._earlier_results
        state = MetricState(self._head)
        everyones = ranks.allgather("adding up metrics", state.values if self._built else None)
        if ranks.rank == ranks.size - 1 and self._built:  # It gets an example of every batch.
            values = [np.sum(x, axis=0) for x in zip(*filter(None, [*everyones, values]))]
            results = state.results(values)
            results.pop("loss", None)
        return ranks.broadcast("sharing metrics", (values, results), ranks.size - 1)

    def _count(self, targets: Tensors, tensors: Tensors) -> None:
        count, pack = len(self._ports.names), self._ports.pack
        y, weights, outputs = targets[:count], targets[count:], reattached([0] * count, tensors)
        has_weights = self._is_weighted and any(x is not None for x in weights)
        self._head.compute_metrics(
            None, pack(y), pack(outputs), pack(weights) if has_weights else None
        )
