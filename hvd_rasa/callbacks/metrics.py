"""Metrics over the examples of all ranks."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from hvd_rasa.callbacks.base import Callback
from hvd_rasa.cluster.ranks import world
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.keras_compat import FINAL_LOGS, attach, detach, variable_key


class ExactMetrics(Callback):
    """Adds up each metric's state over ranks, so that AUC is as exact as a mean is.

    Logs that no metric backs are averaged over ranks.
    """

    def __init__(self) -> None:
        super().__init__()
        self._fitting = False
        self._states: dict[str, MetricState] = {}  # By the prefix of their logs.

    def on_train_begin(self, logs: Any = None) -> None:
        self._fitting = True

    def on_train_end(self, logs: Any = None) -> None:
        self._fitting = False

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._states = {}

    def on_test_begin(self, logs: Any = None) -> None:
        if world().size == 1:
            return
        if self._fitting:
            self._states.setdefault("", MetricState(self.model))
            return
        model: Any = self.model

        def final_logs(logs: Any) -> Any:
            """What a callback changes does not reach the result of `evaluate`, but this does."""
            detach(model, FINAL_LOGS)
            logs = dict(getattr(model, FINAL_LOGS)(logs))
            _combine(logs, {"": MetricState(model)})
            return logs

        attach(model, FINAL_LOGS, final_logs)

    def on_test_end(self, logs: Any = None) -> None:
        if self._fitting and world().size > 1:
            self._states["val_"] = MetricState(self.model)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if world().size > 1 and logs is not None:
            self._states.setdefault("", MetricState(self.model))
            _combine(logs, self._states)


class MetricState:
    """The model's metrics at one moment."""

    def __init__(self, model: Any) -> None:
        self._model = model
        variables = {variable_key(v): v for metric in model.metrics for v in metric.variables}
        self._variables = list(variables.values())
        self.values = [variable.numpy() for variable in self._variables]

    def results(self, values: list[Any]) -> dict[str, Any]:
        current = [variable.numpy() for variable in self._variables]
        for variable, value in zip(self._variables, values):
            variable.assign(value)
        results = {name: np.asarray(x) for name, x in self._model.get_metrics_result().items()}
        for variable, value in zip(self._variables, current):
            variable.assign(value)
        return results


def _combine(logs: dict[str, Any], states: dict[str, MetricState]) -> None:
    """Changes `logs` in place. A rank that did not validate gets the others' results."""
    ranks = world()
    everyones = ranks.allgather("adding up metrics", {p: s.values for p, s in states.items()})
    for prefix, state in states.items():
        parts = [theirs[prefix] for theirs in everyones if prefix in theirs]
        if len({tuple(np.shape(value) for value in part) for part in parts}) > 1:
            raise HvdRasaError("Ranks have different metrics, or one of them saw no batch.")
        alone = state.results(state.values)
        for name, result in state.results([sum(values) for values in zip(*parts)]).items():
            logged = _as_array(logs.get(prefix + name))
            # A custom step may log something else under a metric's name.
            if logged is not None and _same(logged, alone[name]):
                logs[prefix + name] = result if result.ndim else float(result)

    mine = {name: _as_array(value) for name, value in logs.items()}
    everyones = ranks.allgather("averaging logs", mine)
    for name in dict.fromkeys(name for theirs in everyones for name in theirs):
        values = [theirs[name] for theirs in everyones if theirs.get(name) is not None]
        if values:
            agreed = all(np.array_equal(value, values[0]) for value in values)
            mean = values[0] if agreed else np.mean(values, axis=0)
            logs[name] = mean if mean.ndim else float(mean)


def _as_array(value: Any) -> np.ndarray | None:
    value = value.numpy() if hasattr(value, "numpy") else value
    is_numeric = isinstance(value, (numbers.Real, np.ndarray))
    return np.asarray(value) if is_numeric else None


def _same(first: np.ndarray, second: np.ndarray) -> bool:
    return first.shape == second.shape and np.allclose(first, second, equal_nan=True)
