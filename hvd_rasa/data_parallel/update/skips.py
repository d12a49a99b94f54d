"""An update that is not finite is skipped on all ranks, and several in a row end the job."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from hvd_rasa.errors import HvdRasaError
from hvd_rasa.util.console import counted, logger

_MOST_IN_A_ROW = 5
_REMEDY = "Lower the learning rate, or check the data."


class SkippedUpdates:
    def __init__(self, shown: bool, name: str | None = None) -> None:
        """`name` tells, in messages, what is trained."""
        self.shown, self.name = shown, name
        self._in_a_row, self._updates, self._cause = 0, -1, ""

    def note(self, cause: str, updates: int) -> None:
        """`updates` is how many have been made, and so tells if any came since the last skip."""
        in_a_row = self._in_a_row + 1 if updates == self._updates else 1
        self.note_counts(cause, updates, np.array([1, in_a_row, in_a_row]))

    def note_counts(self, cause: str, updates: int, counts: np.ndarray) -> None:
        """`counts` are those of a `SkipCounter`."""
        skipped, in_a_row, most_in_a_row = counts.tolist()
        if not skipped:
            return
        cause = f"in {self.name}, {cause}" if self.name else cause
        self._in_a_row, self._updates, self._cause = in_a_row, updates if in_a_row else -1, cause
        if most_in_a_row >= _MOST_IN_A_ROW:
            raise HvdRasaError(
                f"{_MOST_IN_A_ROW} updates in a row were skipped: {cause}. {_REMEDY}"
            )
        if self.shown:
            which = "an update" if skipped == 1 else f"{skipped} updates"
            logger.warning(f"skipped {which} on all ranks: {cause}")

    def end_training(self, updates: int) -> None:
        """Raises if the weights have diverged. One bad last batch of many does not show that."""
        if updates == self._updates and (self._in_a_row > 1 or updates <= 1):
            raise HvdRasaError(
                f"Training ended with {counted(self._in_a_row, 'skipped update')} in a row: "
                f"{self._cause}. {_REMEDY}"
            )


class SkipCounter:
    """Counts on the device: the skips, those since the last update, and the most in a row."""

    def __init__(self) -> None:
        with tf.init_scope():
            self._counts = tf.Variable([0, 0, 0], dtype=tf.int64, trainable=False)

    def count(self, applied: tf.Tensor, skipped: tf.Tensor) -> None:
        total, in_a_row, most = tf.unstack(self._counts)
        more = tf.cast(skipped, tf.int64)
        in_a_row = (in_a_row + more) * tf.cast(~applied, tf.int64)
        self._counts.assign(tf.stack([total + more, in_a_row, tf.maximum(most, in_a_row)]))

    def take(self) -> tf.Tensor:
        """The counts since the last call. A run of skips goes on across calls."""
        counts = self._counts.read_value()
        self._counts.assign(counts * [0, 1, 0])
        return counts


def not_finite_on(ranks: list[int]) -> str:
    return f"the gradient is not finite on rank {', '.join(map(str, ranks))}"
