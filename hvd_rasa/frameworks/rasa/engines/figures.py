"""The figures that a model logs. Each is kept as numbers that add up over steps and ranks."""

from __future__ import annotations

import math
from typing import Any, Dict, Mapping, Sequence

import numpy as np
from rasa.utils.tensorflow.models import RasaModel

from hvd_rasa.compat import keras
from hvd_rasa.frameworks.rasa.models.losses import Figures
from hvd_rasa.frameworks.rasa.models.ops import Array

# By name, a sum and what it is divided by. For a user's own metric, the values of its variables.
FigureSums = Dict[str, np.ndarray]
# Viterbi decoding is needed only for the logged F1, so it runs once in this many training steps.
DECODE_EVERY = 16


def add_to(sums: FigureSums, more: Mapping[str, Any]) -> None:
    for name, numbers in more.items():
        sums[name] = sums.get(name, 0) + np.array(numbers, float)


def count_tags(xp: Any, name: str, true: Array, found: Array) -> Figures:
    """The F1 of a CRF's tags, other than the first. `xp` is NumPy or its like."""
    right, *counts = (
        xp.sum(xp.where(x, 1.0, 0.0)) for x in ((true == found) & (true > 0), true > 0, found > 0)
    )
    return {f"{name[0]}_f1": (2 * right, counts[0] + counts[1])}


def logs_of(model: RasaModel, sums: FigureSums) -> dict[str, float]:
    """What stock's `train_step` would return. If every step was skipped, there is no figure."""
    logs, of_nothing = {}, 0.0 if sums.get("t_loss", (0, 0))[1] else math.nan
    for metric in (x for x in model.metrics if x.name in model.metrics_to_log):
        if (
            isinstance(metric, keras.metrics.Mean)
            and type(metric).result is keras.metrics.Mean.result
        ):
            total, count = sums.get(metric.name, (0, 0))
            logs[metric.name] = float(total / count) if count else of_nothing
            continue
        ends = np.cumsum([math.prod(x.shape) for x in metric.variables])
        for variable, values in zip(
            metric.variables, np.split(sums.get(metric.name, np.zeros(ends[-1])), ends)
        ):
            variable.assign(values.reshape(variable.shape).astype(variable.dtype.as_numpy_dtype))
        logs[metric.name] = float(metric.result())
        metric.reset_state()
    return logs


def from_snapshot(model: RasaModel, by_rank: Sequence[Any], steps: int) -> FigureSums:
    """Up to e2e8376, a snapshot held each rank's Keras metrics, counts of tags, and loss."""
    sums: FigureSums = {"t_loss": np.array([0.0, steps])}
    for states, counts, loss in by_rank:
        values = iter(states)
        found = {
            x.name: np.hstack([np.ravel(next(values)) for _ in x.variables])
            for x in model.metrics
            if x.variables
        }
        for name, (right, tags) in counts.items():
            found[f"{name[0]}_f1"] = np.array([2 * right, tags])
        add_to(sums, {**found, "t_loss": (loss, 0)})
    return sums
