"""A pipeline's loss and metrics. The last stage of each replica counts its own examples."""

from __future__ import annotations

from typing import Any, Mapping

import numpy as np
import tensorflow as tf

from hvd_rasa.callbacks.metrics import MetricState, metric_variables
from hvd_rasa.cluster.ranks import world
from hvd_rasa.compat.layers import reattached
from hvd_rasa.compat.version import keras
from hvd_rasa.data_parallel.separability import is_stock_function
from hvd_rasa.pipeline.engine.stage import AnyShape, Tensors, convert_each
from hvd_rasa.pipeline.graph import Ports
from hvd_rasa.util.patching import attach


class _Head(keras.Model):
    """Holds the metrics, so that Keras resolves a name such as "accuracy" for the targets."""


class Metrics:
    def __init__(self, metrics: object, ports: Ports) -> None:
        self._head, self._update, self._wanted = _Head(), AnyShape(self._count), bool(metrics)
        attach(self._head, "output_names", ports.layer_names)
        self._head.compile(optimizer="sgd", metrics=metrics)
        self._ports, self._built = ports, False
        # Any other metric may be no sum, so the last rank alone counts it, on whole batches.
        given = [x for x in tf.nest.flatten(metrics) if x is not None and not isinstance(x, str)]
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
                whole = [x[0] if x[0] is None else tf.concat(x, 0) for x in zip(*parts)]
                self._add(whole[: len(self._ports.names)], whole[len(self._ports.names) :])
        self._losses = {name: self._losses.get(name, 0) + x * rows for name, x in means.items()}
        self._rows += rows

    def observe(self, targets: Tensors, tensors: Tensors) -> None:
        targets = targets[: len(self._ports.names)]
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
        outputs = reattached([0] * len(targets), tensors)
        self._head.compute_metrics(None, *map(self._ports.pack, (targets, outputs)), None)
