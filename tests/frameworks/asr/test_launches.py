"""Runs `on_ranks.py` on one, two and three ranks."""

from pathlib import Path

import pytest

from tests.ranks import mpirun, run_tests

pytestmark = pytest.mark.slow
UPDATE = "test_update_with_accumulation_and_micro_batches_is_stocks"
BATCH_NORM = "test_synchronised_batch_norm_sees_the_whole_batch"
NOT_FINITE = "test_a_loss_that_is_not_finite_skips_the_update_everywhere"
CALLBACK = "test_weights_that_a_callback_changes_in_mid_epoch_reach_all_ranks"
SHARED = "test_layers_that_share_a_trace_keep_their_own_weights_and_statistics"
NOISE = "test_noise_is_the_same_on_all_ranks_and_dropout_is_not"


@pytest.mark.parametrize(
    ("ranks", "tests"),
    [
        (2, [f"{UPDATE}[xla-transducer]", BATCH_NORM, SHARED, NOT_FINITE, CALLBACK]),
        (3, [f"{UPDATE}[graph-transducer]", f"{UPDATE}[graph-ctc]"]),
        pytest.param(1, [UPDATE], marks=pytest.mark.thorough),
        pytest.param(2, [UPDATE, BATCH_NORM, NOISE], marks=pytest.mark.thorough),
        pytest.param(3, [UPDATE, BATCH_NORM], marks=pytest.mark.thorough),
    ],
)
def test_updates_are_stocks(ranks, tests):
    run_tests(mpirun(ranks), Path(__file__).parent, [f"on_ranks.py::{test}" for test in tests])
