"""A model's examples for training or for validation, and their batches."""

from __future__ import annotations

from typing import Any

import numpy as np
from rasa.core.policies.ted_policy import DIALOGUE, LENGTH
from rasa.shared.nlu.constants import ACTION_TEXT, TEXT
from rasa.utils.tensorflow.constants import LABEL, SEQUENCE

from hvd_rasa.frameworks.rasa.data.examples import Examples, MatrixColumn, PlainColumn
from hvd_rasa.frameworks.rasa.data.sampler import BatchSampler


class Dataset:
    def __init__(self, examples: Examples, sampler: BatchSampler, inputs: Any) -> None:
        """`inputs` are the examples as `models/` reads them. A user's own model takes Rasa's."""
        self.examples, self.sampler, self.inputs = examples, sampler, inputs
        self.text_tokens = tokens_of(examples, TEXT)
        turns = examples.columns.get((DIALOGUE, LENGTH, 0))
        self.turns = turns.values.astype(np.int64) if isinstance(turns, PlainColumn) else None
        # Each example's sequence length: its tokens, and its turns or one for the whole sentence.
        self.lengths = (
            self.text_tokens + tokens_of(examples, ACTION_TEXT) + tokens_of(examples, LABEL)
        )
        self.lengths += 1 if self.turns is None else self.turns


def tokens_of(examples: Examples, attribute: str) -> np.ndarray:
    column = examples.columns.get((attribute, SEQUENCE, 0))
    if isinstance(column, MatrixColumn):
        return column.rows_by_example()
    return np.zeros(examples.count, np.int64)
