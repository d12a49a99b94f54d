"""An update that is not finite is skipped on all ranks, and several in a row end the job."""

from __future__ import annotations

from hvd_rasa.console import say
from hvd_rasa.errors import HvdRasaError

_MOST_IN_A_ROW = 5


class Skips:
    def __init__(self, shown: bool) -> None:
        self._shown = shown
        self._in_a_row, self._updates = 0, -1

    def note(self, cause: str, updates: int) -> None:
        """`updates` is how many have been made, and so tells if any came since the last skip."""
        self._in_a_row = 1 + self._in_a_row * (updates == self._updates)
        self._updates = updates
        if self._in_a_row >= _MOST_IN_A_ROW:
            raise HvdRasaError(
                f"{_MOST_IN_A_ROW} updates in a row were skipped: {cause}. "
                "Lower the learning rate, or check the data."
            )
        if self._shown:
            say(f"warning: skipped an update on all ranks: {cause}")


def not_finite_on(ranks: list[int]) -> str:
    return f"the gradient is not finite on rank {', '.join(map(str, ranks))}"
