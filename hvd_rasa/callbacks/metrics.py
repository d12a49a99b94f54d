"""Metrics over the examples of all ranks."""

from __future__ import annotations

import enum
import inspect
import numbers
from typing import Sequence

import numpy as np
import tensorflow as tf

from hvd_rasa.cluster.ranks import world
from hvd_rasa.compat import keras
from hvd_rasa.compat.fitting import FINAL_LOGS, Callback, Logs, compiled_metrics
from hvd_rasa.compat.layers import variable_key
from hvd_rasa.data_parallel.user_code import is_users, names_in
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.util.patching import attach, detach


class Counted(enum.Enum):
    """What a rank's metrics have seen."""

    OWN_BATCHES = enum.auto()  # Those that the script gave this rank.
    SHARES = enum.auto()  # Its shares of `shard`'s batches. Their states are proven to add up.
    WHOLE_BATCHES = enum.auto()


class ExactMetrics(Callback):
    """Adds up each metric's state over ranks, so that AUC is as exact as a mean is.

    Any other logs are averaged over ranks, as is a metric whose state may not be a sum.
    """

    def __init__(self) -> None:
        super().__init__()
        self._fitting = False
        self._states: dict[str, MetricState] = {}  # By the prefix of their logs.

    def on_train_begin(self, logs: Logs = None) -> None:
        self._fitting = True

    def on_train_end(self, logs: Logs = None) -> None:
        self._fitting = False

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._states = {}

    def on_test_begin(self, logs: Logs = None) -> None:
        if self._fitting:
            self._end_training()
        else:
            combine_next_result(self.model)

    def on_test_end(self, logs: Logs = None) -> None:
        if self._fitting:
            self._states["val_"] = MetricState(self.model, self.model.test_step)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if logs is not None:
            self._end_training()
            combine_logs(logs, self._states)

    def _end_training(self) -> None:
        if "" not in self._states:
            self._states[""] = MetricState(self.model, self.model.train_step)


class MetricAverageCallback(Callback):
    """As Horovod's: averages over ranks all that is in an epoch's logs when its turn comes."""

    def __init__(self, device: str = "") -> None:
        super().__init__()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if logs is not None:
            combine_logs(logs, {})


def combine_next_result(model: keras.Model) -> None:
    """Has the `evaluate` that is starting end with a collective, and return all ranks' result."""

    def final_logs(logs: dict[str, object]) -> dict[str, object]:
        """What a callback changes does not reach the result of `evaluate`, but this does."""
        detach(model, FINAL_LOGS)
        logs = dict(getattr(model, FINAL_LOGS)(logs))
        combine_logs(logs, {"": MetricState(model, model.test_step)})
        return logs

    attach(model, FINAL_LOGS, final_logs)


class MetricState:
    """The model's metrics at one moment."""

    def __init__(self, model: keras.Model, step: object = None) -> None:
        """`step` is the method that has updated them."""
        self._model = model
        self._variables = metric_variables(model)
        self.values = [variable.numpy() for variable in self._variables]
        self.counted = getattr(getattr(step, "__self__", None), "counted", Counted.OWN_BATCHES)

    def combined(self, by_rank: Sequence[Sequence[np.ndarray]]) -> dict[str, np.ndarray]:
        """The results over all ranks' examples, for the metrics whose states add up."""
        if len({tuple(np.shape(value) for value in values) for values in by_rank}) > 1:
            raise HvdRasaError("Ranks have different metrics, or one of them saw no batch.")
        if self.counted is Counted.WHOLE_BATCHES:
            return {}
        results = self.results([np.sum(values, 0) for values in zip(*by_rank)])
        if self.counted is Counted.OWN_BATCHES:
            for metric in (*self._model.metrics, *compiled_metrics(self._model)):
                if not _may_add_up(metric):
                    own = metric.result()
                    names = tuple(own) if isinstance(own, dict) else (metric.name,)
                    results = {x: y for x, y in results.items() if not x.endswith(names)}
        return results

    def results(self, values: Sequence[np.ndarray | int]) -> dict[str, np.ndarray]:
        current = [variable.numpy() for variable in self._variables]
        for variable, value in zip(self._variables, values):
            variable.assign(value)
        results = {name: np.asarray(x) for name, x in self._model.get_metrics_result().items()}
        for variable, value in zip(self._variables, current):
            variable.assign(value)
        return results


def metric_variables(model: keras.Model) -> list[tf.Variable]:
    return list({variable_key(v): v for x in model.metrics for v in x.variables}.values())


def combine_logs(logs: dict[str, object], states: dict[str, MetricState]) -> None:
    """A collective, which changes `logs` in place. `states` is by the prefix of their logs.

    A rank that did not validate gets the others' results.
    """
    ranks = world()
    if ranks.size == 1:
        return
    everyones = ranks.allgather("adding up metrics", {x: y.values for x, y in states.items()})
    for prefix, state in states.items():
        alone = state.results(state.values)
        by_rank = [theirs[prefix] for theirs in everyones if prefix in theirs]
        for name, result in state.combined(by_rank).items():
            # A custom step may log something else under a metric's name, and so may a callback.
            logged = _as_array(logs.get(prefix + name))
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


def _may_add_up(metric: keras.metrics.Metric) -> bool:
    """Keras's own do. A user's may if it adds to its state or passes it on, and never sets it."""
    methods = [vars(x).get("update_state") for x in type(metric).__mro__ if is_users(x)]
    by_method = [set(names_in(inspect.unwrap(method))) for method in filter(None, methods)]
    return all("assign" not in x and x & {"assign_add", "update_state"} for x in by_method)


def _as_array(value: object) -> np.ndarray | None:
    value = value.numpy() if hasattr(value, "numpy") else value
    is_numeric = isinstance(value, (numbers.Real, np.ndarray))
    return np.asarray(value) if is_numeric else None


def _same(first: np.ndarray, second: np.ndarray) -> bool:
    return first.shape == second.shape and np.allclose(first, second, equal_nan=True)
