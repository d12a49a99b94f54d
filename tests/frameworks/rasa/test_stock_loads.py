"""Stock serves what was trained. Its loader can fall back to an untrained model in silence."""

import sys
from pathlib import Path

import pytest

from tests.frameworks.rasa.projects import make_project, ted, train
from tests.frameworks.rasa.test_gradients import MODELS, with_all_models
from tests.ranks import mpirun, run

pytestmark = pytest.mark.slow


def loaded_by_stock(folder):
    archive = train(mpirun(2), folder, "model").archive
    command = [sys.executable, Path(__file__).with_name("stock_only.py"), "load", archive]
    return run(command, cwd=folder, timeout=900).succeeded().output.count("loaded whole: ")


def test_a_policy_that_is_to_run_eagerly(tmp_path):
    make_project(tmp_path, [], [ted(epochs=1, run_eagerly=True)])
    assert loaded_by_stock(tmp_path) == 1


@pytest.mark.thorough
@pytest.mark.parametrize("project", MODELS)
def test_every_option_of_every_model(tmp_path, project):
    count = len(with_all_models(tmp_path, project))
    assert loaded_by_stock(tmp_path) == count
