"""A layer on sparse features: each input column has a row of weights, and a step uses few."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable

import numpy as np

from hvd_rasa.kernels.layers import Weights
from hvd_rasa.kernels.library import native, zeros


@dataclass(frozen=True)
class Table:
    weights: Weights
    slots: np.ndarray  # Where in `weights` each column's row is. Negative if it is not at hand.
    width: int

    def __call__(
        self, rows: np.ndarray, columns: np.ndarray, values: np.ndarray, height: int
    ) -> tuple[np.ndarray, Callable[[np.ndarray], object]]:
        """Multiplies a sparse matrix of `height` rows by the table."""
        y, width, weights = zeros(height, self.width), self.width, self.weights
        matrix = (rows, columns, values, len(values), self.slots)
        if native().look_up(*matrix, len(self.slots), weights.values, width, height, y):
            raise ValueError("A sparse layer was given columns that the step's examples lack.")
        return y, lambda dy: native().look_up_gradient(*matrix, dy, width, weights.gradient)
