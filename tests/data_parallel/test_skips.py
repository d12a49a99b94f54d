import pytest

from hvd_rasa import HvdRasaError
from hvd_rasa.data_parallel.update.skips import SkippedUpdates


def train(outcomes):
    """A dot is an update, and an x is one that is skipped."""
    skips, updates = SkippedUpdates(shown=False), 0
    for outcome in outcomes:
        if outcome == "x":
            skips.note("it is NaN", updates)
        else:
            updates += 1
    skips.end_training(updates)


@pytest.mark.parametrize("outcomes", ["", "...", ".xxxx.xxxx.", "....x"])
def test_bad_batches_are_passed_over(outcomes):
    train(outcomes)


@pytest.mark.parametrize("outcomes", ["x", ".x", ".xxx", ".....xx", ".xxxxx."])
def test_weights_that_have_diverged_are_no_success(outcomes):
    with pytest.raises(HvdRasaError, match="in a row.*it is NaN. Lower the learning rate"):
        train(outcomes)
