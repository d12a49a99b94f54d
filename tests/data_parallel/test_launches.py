"""Runs the suites of `on_ranks/` under a launcher: each rank is a pytest of its own."""

import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.ranks import horovodrun, mpirun, run, run_tests

pytestmark = pytest.mark.slow
FOLDER = Path(__file__).parent / "on_ranks"
STYLE = "styles.py::test_uneven_shares_give_the_weights_of_one_process"
GENERATED = "losses.py::test_generated_models_losses_and_masks"
NUMERICS = ["styles.py", "gradients.py", "losses.py", "changes.py", "large_models.py"]
NUMERICS += ["horovod_scripts.py", "inference.py", "steps.py"]
SUITES = ["resuming.py", *NUMERICS, "callbacks.py", "sharding.py", "collectives.py", "misuse.py"]
KERAS_3 = version("keras").startswith("3.")
IN_CI = (SUITES, "not thorough") if KERAS_3 else (NUMERICS, "not thorough and not one_stack")


@pytest.mark.parametrize(
    ("files", "choice"),
    [IN_CI, pytest.param(SUITES, "", marks=pytest.mark.thorough)],
    ids=["some", "all"],
)
def test_everything_on_two_ranks(files, choice):
    done = run_tests(mpirun(2), FOLDER, files, PYTEST_ADDOPTS=f"-m '{choice}'")
    assert "2 ranks on 1 node" in done.output


@pytest.mark.one_stack
def test_horovods_collectives_on_three_ranks(tmp_path):
    tests = [
        f"{STYLE}[cond_in_while_loop-lars]",
        "gradients.py::test_clipping_and_weight_decay_act_once_on_the_reduced_gradient",
        "gradients.py::test_synchronised_batch_norm_sees_the_whole_batch[fit]",
        "gradients.py::test_compression_rounds_alike_on_all_ranks",
        "changes.py::test_a_callback_changes_variables_at_every_moment[0]",
        f"{GENERATED}[1]",
        "steps.py::test_an_eager_step[gan-2]",
        "collectives.py::test_results_and_gradients",
        "horovod_scripts.py::test_a_long_allreduce_is_whole",
        "horovod_scripts.py::test_a_tape_script_gives_the_weights_of_one_process",
    ]
    timeline = tmp_path / "timeline.json"
    run_tests(horovodrun(3), FOLDER, tests, HVD_RASA_TRANSPORT="horovod", HOROVOD_TIMELINE=timeline)
    assert "MPI_ALLREDUCE" in timeline.read_text()  # Horovod's own record of what it carried.


@pytest.mark.thorough
@pytest.mark.parametrize("ranks", [1, 3, 4])
def test_generated_losses_on_other_ranks(ranks):
    run_tests(mpirun(ranks), FOLDER, [GENERATED])


@pytest.mark.one_stack
def test_one_rank_without_a_launcher():
    tests = [
        f"{STYLE}[fit-adam]",
        f"{GENERATED}[1]",
        "gradients.py::test_a_repeated_row_of_a_sparse_gradient_is_summed_before_adam_squares_it",
        "gradients.py::test_schedules_see_updates_and_not_passes",
        "callbacks.py::test_only_rank_0_writes_and_reports",
        "large_models.py::test_xla_compiles_the_update_of_rows",
    ]
    run_tests([], FOLDER, tests)


@pytest.mark.one_stack
def test_eight_ranks_start_on_any_number_of_cores():
    script = "import hvd_rasa; hvd_rasa.init(); assert hvd_rasa.local_rank() == hvd_rasa.rank()"
    assert "8 ranks on" in run([*horovodrun(8), sys.executable, "-c", script]).succeeded().output


FIRST_SHARD = """
import inspect, numpy as np, pytest, tensorflow as tf, hvd_rasa
hvd_rasa.init()
x = np.linspace(0, 1, 8, dtype="float32")[:, None]
layer = lambda: tf.keras.layers.Dense(1, kernel_initializer="ones")
model, plain = (tf.keras.Sequential([tf.keras.Input([1]), layer()]) for _ in range(2))
for each in model, plain:
    each.compile("sgd", "mse")
signature = inspect.signature(model.fit)
fit, evaluate, predict = model.fit, model.evaluate, model.predict
adapt = tf.keras.layers.Normalization().adapt
data = hvd_rasa.shard((x, -x), 8)
assert inspect.signature(model.fit) == signature
np.testing.assert_allclose(predict(data), x)
assert evaluate(data) == pytest.approx(plain.evaluate(x, -x))
fit(data), plain.fit(x, -x)
np.testing.assert_allclose(model(x), plain(x), atol=1e-6)
with pytest.raises(hvd_rasa.HvdRasaError, match="only this rank's share"):
    adapt(hvd_rasa.shard(x, 8))
"""


def test_methods_that_were_looked_up_before_the_first_shard_know_a_share():
    run([*mpirun(2), sys.executable, "-c", FIRST_SHARD]).succeeded()


STARTS_APART = """
import tensorflow as tf
weight = tf.Variable(float(hvd_rasa.rank()))
optimizer = hvd_rasa.DistributedOptimizer("sgd")
tf.function(lambda: optimizer.apply_gradients([(tf.constant(1.0), weight)]))()
"""

FAILS_IN_A_STAGE = """
import numpy as np, tensorflow as tf
check = tf.keras.layers.Lambda(lambda x: tf.debugging.check_numerics(x, "not a number"))
pipeline = hvd_rasa.Pipeline([tf.keras.layers.Dense(1), check], 2)
pipeline.compile("sgd", "mse")
pipeline.train_on_batch(np.array([[1], [1], [1], [np.nan]]), np.ones(4))
"""


@pytest.mark.one_stack
@pytest.mark.parametrize(
    ("script", "message"),
    [
        (STARTS_APART, "Ranks start from different weights"),
        (FAILS_IN_A_STAGE, "error: on rank 1"),
        ("1 / 0 if hvd_rasa.rank() else time.sleep(9999)", "ZeroDivisionError"),
        ("sys.exit(3) if hvd_rasa.rank() else time.sleep(9999)", "called sys.exit(3)"),
    ],
    ids=["in_a_graph", "in_a_stage", "exception", "exit"],
)
def test_a_failure_ends_all_ranks_with_one_error(script, message):
    script = f"import sys, time, hvd_rasa\nhvd_rasa.init()\n{script}"
    done = run([*mpirun(2), sys.executable, "-c", script])
    assert done.status != 0 and done.output.count(message) == 1, done.output
