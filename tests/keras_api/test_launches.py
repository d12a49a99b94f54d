"""Runs the suites of `on_ranks/` under a launcher: each rank is a pytest of its own."""

import sys
from pathlib import Path

import pytest

from tests.ranks import CHECKOUT, horovodrun, mpirun, run

pytestmark = pytest.mark.slow
SUITES = ["styles", "gradients", "callbacks", "sharding", "misuse"]


def run_suites(launcher, selection="", suites=SUITES, **variables):
    files = [Path(__file__).parent / "on_ranks" / f"{suite}.py" for suite in suites]
    options = ["-xq", "--capture=no", "--tb=short", "-p", "no:cacheprovider", "-k", selection]
    command = [*launcher, sys.executable, "-m", "pytest", *options, *files]
    return run(command, CHECKOUT, 900, PYTEST_DISABLE_PLUGIN_AUTOLOAD=1, **variables).succeeded()


def test_everything_on_two_ranks():
    assert "2 ranks on 1 host" in run_suites(mpirun(2)).output


def test_horovods_collectives_on_three_ranks():
    selection = "while_loop-lars or clipping or (sees_the_whole_batch and fit) or bfloat16"
    run_suites(horovodrun(3), selection, HVD_RASA_TRANSPORT="horovod")


@pytest.mark.parametrize(
    "selection",
    [
        "four-1f1b-kept or two-gpipe-recomputed or tuples or callbacks or refused",
        pytest.param("", marks=pytest.mark.thorough),
    ],
    ids=["some", "all"],
)
def test_pipelines_on_four_ranks(selection):
    run_suites(mpirun(4), selection, ["pipelines"])


def test_one_rank_without_a_launcher():
    run_suites([], "fit-adam or repeated_row or schedules or writes")


def test_eight_ranks_start_on_any_number_of_cores():
    script = "import hvd_rasa; hvd_rasa.init(); assert hvd_rasa.local_rank() == hvd_rasa.rank()"
    assert "8 ranks on" in run([*horovodrun(8), sys.executable, "-c", script]).succeeded().output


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
        ("1 / 0 if hvd_rasa.rank() else time.sleep(100)", "ZeroDivisionError"),
        ("sys.exit(3) if hvd_rasa.rank() else time.sleep(100)", "called sys.exit(3)"),
    ],
    ids=["in_a_graph", "in_a_stage", "exception", "exit"],
)
def test_a_failure_ends_all_ranks_with_one_error(script, message):
    script = f"import sys, time, hvd_rasa\nhvd_rasa.init()\n{script}"
    done = run([*mpirun(2), sys.executable, "-c", script], timeout=90)
    assert done.status != 0 and done.output.count(message) == 1, done.output
