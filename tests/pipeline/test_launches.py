"""Runs `on_ranks.py` on four ranks, and its functional models on two and three."""

from importlib.metadata import version
from pathlib import Path

import pytest

from tests.ranks import mpirun, run_tests

pytestmark = pytest.mark.slow
TEN_UPDATES = "on_ranks.py::test_ten_updates_are_those_of_plain_keras"
ON_BOTH = [
    "on_ranks.py::test_a_loss_that_gathers_rows_and_reads_a_weight",
    "on_ranks.py::test_tensors_of_any_type_and_size_arrive_in_order",
    "on_ranks.py::test_tuples_integers_weights_and_added_losses",
    "on_ranks.py::test_fit_with_callbacks_then_evaluate_and_predict",
    "on_ranks.py::test_a_sequence_is_told_of_each_epoch_and_replicas_follow_a_callback",
]
ON_KERAS_2 = [
    f"{TEN_UPDATES}[four-1f1b-kept]",
    *ON_BOTH,
    "on_ranks.py::test_a_tangled_functional_model[replicated]",
    "on_ranks.py::test_any_loss_of_fit[pairwise]",
    "on_ranks.py::test_input_from_shard[stream]",
    "on_ranks.py::test_an_overflow_in_one_stage_is_skipped_by_all",
]
ON_KERAS_3 = [
    f"{TEN_UPDATES}[two-gpipe-recomputed]",
    *ON_BOTH,
    "on_ranks.py::test_a_tangled_functional_model[long]",
    "on_ranks.py::test_any_loss_of_fit[sum-and-dice]",
    "on_ranks.py::test_input_from_shard[arrays]",
    "on_ranks.py::test_snapshots_resume_a_fit[same-stages]",
    "on_ranks.py::test_replicas_that_drift_apart_are_named",
    "on_ranks.py::test_impossible_pipelines_are_refused",
]
SOME_PIPELINES = ON_KERAS_3 if version("keras").startswith("3.") else ON_KERAS_2


@pytest.mark.parametrize(
    "tests",
    [SOME_PIPELINES, pytest.param(["on_ranks.py"], marks=pytest.mark.thorough)],
    ids=["some", "all"],
)
def test_pipelines_on_four_ranks(tests):
    run_tests(mpirun(4), Path(__file__).parent, tests)


@pytest.mark.thorough
def test_replicas_and_tied_weights_add_up_through_horovod_as_on_gpus(tmp_path):
    tests = [f"{TEN_UPDATES}[{case}]" for case in ("two-zero-bubble-kept", "four-1f1b-kept")]
    settings = {"HVD_RASA_TRANSPORT": "horovod", "HOROVOD_TIMELINE": tmp_path / "timeline.json"}
    run_tests(mpirun(4), Path(__file__).parent, tests, **settings)
    # With four stages, only the first and the last share a weight.
    timeline = settings["HOROVOD_TIMELINE"].read_text()
    assert timeline.count('"name": "ALLREDUCE"') >= 10 * 3


@pytest.mark.thorough
@pytest.mark.parametrize("stages", [2, 3])
def test_functional_models(stages):
    names = ["a_tangled_functional_model[long]", "an_encoder_decoder_transformer", "resnet_50"]
    run_tests(mpirun(stages), Path(__file__).parent, [f"on_ranks.py::test_{x}" for x in names])
