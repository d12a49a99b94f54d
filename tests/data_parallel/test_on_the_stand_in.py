"""What a step of Keras's `fit` and of a pipeline asks of a GPU, counted on the stand-in for CUDA.

It computes nothing, so a step that takes a shape from the card fails on it, or fills its memory.
"""

import json

import pytest

from tests.cuda import stand_in
from tests.ranks import run_script

pytestmark = [pytest.mark.slow, pytest.mark.thorough]
# Of the model in `keras_steps.py`, in bytes: all weights, and a micro-batch's activations.
GRADIENT, ACTIVATIONS, MICRO_BATCHES = 4 * 4 * 65 * 64, 4 * 8 * 64, 4
FEW_NUMBERS = 200


def counted(folder, ranks, *ways):
    script = stand_in.HERE / "keras_steps.py"
    run_script(ranks, script, *ways, cwd=folder, **stand_in.variables()).succeeded()
    found = json.loads((folder / "counts.json").read_text())
    return [[stand_in.Counts(*numbers) for numbers in found[way]] for way in ways]


def test_on_one_rank_a_compiled_update_adds_no_download_to_those_of_keras(tmp_path):
    (stock,), (compiled,), (plain,) = counted(tmp_path, 1, "stock", "compiled", "plain")
    assert compiled.launches > 0 and compiled.downloads <= stock.downloads < plain.downloads


def test_ranks_that_share_a_card_download_only_their_gradient(tmp_path):
    for by_rank in counted(tmp_path, 2, "compiled", "plain"):
        for counts in by_rank:
            assert GRADIENT < counts.downloaded < GRADIENT + FEW_NUMBERS


def test_a_stage_downloads_its_outputs_without_waiting_for_the_card(tmp_path):
    (stages,) = counted(tmp_path, 2, "pipeline")
    for counts in stages:
        assert 0 < counts.downloaded - MICRO_BATCHES * ACTIVATIONS < FEW_NUMBERS
        # The others are for the loss, the penalty and the norm, once in an update.
        assert counts.waits == counts.downloads - MICRO_BATCHES <= 4
