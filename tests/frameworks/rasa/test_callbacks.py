"""A subclass whose callbacks change a variable and the rate, trained whole and in two runs."""

import re
import shutil

import pytest

from tests import soak
from tests.frameworks.rasa.projects import bare_diet, make_project, rasa, train, weights_in
from tests.ranks import mpirun

pytestmark = pytest.mark.slow
SPLIT = {"HVD_RASA_PLACEMENT": "split"}
ARGUMENTS = ("train", "nlu", "--fixed-model-name", "model")


def project(folder):
    options = {"epochs": 16, "learning_rate": 0.02, "batch_size": 8, "batch_strategy": "sequence"}
    return make_project(folder, [bare_diet(name="components.MeddlingClassifier", **options)])


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return train(mpirun(2), project(tmp_path_factory.mktemp("whole")), "model", "nlu", **SPLIT)


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    folder = project(tmp_path_factory.mktemp("stopped"))
    settings = {**SPLIT, **soak.EVERY_STEP, "EXIT_AT_STEP": 52}
    return folder, rasa(mpirun(2), folder, *ARGUMENTS, **settings)


def again(stopped, folder, *flags, ranks=2, edit=("", "")):
    shutil.copytree(stopped[0], folder, dirs_exist_ok=True)
    code = folder / "components.py"
    code.write_text(code.read_text().replace(*edit))
    return train(mpirun(ranks), folder, "model", "nlu", *flags, **SPLIT)


def last_loss(done):
    return float(re.search(r"16/16.* t_loss=([\d.e+]+)", done.output)[1])


def test_a_variable_that_the_root_changes_holds_on_all_ranks(whole):
    """While any rank kept the extra loss's weight, that alone would add about 50."""
    assert "trains on 2 ranks" in whole.output and last_loss(whole) < 5


def test_a_callback_that_exits_ends_the_job_and_is_named(stopped):
    done = stopped[1]
    assert done.status != 0 and done.output.count("MeddlingClassifier4 called sys.exit()") == 1


def test_the_rate_and_the_callbacks_go_on_as_if_never_stopped(whole, stopped, tmp_path):
    done = again(stopped, tmp_path, edit=("import os", "# A new comment.\nimport os"))
    assert "Resuming from epoch 9, step 3" in done.output
    (expected,), (found,) = (weights_in(run.archive).values() for run in (whole, done))
    assert soak.largest_difference(found, expected) <= 1e-6


def test_a_run_goes_on_with_another_number_of_ranks(whole, stopped, tmp_path):
    done = again(stopped, tmp_path, ranks=3)
    assert "Resuming from epoch 9, step 3" in done.output and "trains on 3 ranks" in done.output
    assert last_loss(done) == pytest.approx(last_loss(whole), rel=0.01)


def test_an_edited_loss_starts_afresh_and_the_old_snapshots_are_named(stopped, tmp_path):
    done = again(stopped, tmp_path, ranks=1, edit=("text_features - 1", "text_features + 1"))
    assert (
        "starts afresh: its code and module changed" in done.output
        and "Resuming" not in done.output
    )
    assert re.search(r"snapshots still holds 2 snapshots of other runs \([\d.]+ MiB\)", done.output)
    # Rasa's own cache must not hide a further edit either.
    code = tmp_path / "components.py"
    code.write_text(code.read_text().replace("text_features + 1", "text_features + 2"))
    assert "needs to be retrained" in rasa(mpirun(1), tmp_path, "train", "--dry-run").output


def test_force_starts_afresh(stopped, tmp_path):
    shutil.copytree(stopped[0], tmp_path, dirs_exist_ok=True)
    output = rasa(mpirun(1), tmp_path, "train", "--force", SIGTERM_AT_STEP=2).output
    assert "stopped by SIGTERM. Run the command again without --force" in output
    assert "Resuming" not in output
