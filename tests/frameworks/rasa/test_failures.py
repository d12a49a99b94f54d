"""One readable error, a non-zero exit, no process left, and earlier models untouched."""

import pytest

from tests.frameworks.rasa.projects import bare_diet, diet, make_project, rasa, ted
from tests.ranks import horovodrun, mpirun

pytestmark = pytest.mark.slow


def fails(folder, message, *arguments, launcher=mpirun, **settings):
    earlier = folder / "models/model.tar.gz"
    earlier.parent.mkdir()
    earlier.write_text("an earlier model")
    scratch = folder / "scratch"
    scratch.mkdir()
    arguments = ("train", *arguments, "--fixed-model-name", "model")
    done = rasa(launcher(2), folder, *arguments, TMPDIR=scratch, **settings)
    assert done.status != 0
    assert done.output.count(message) == 1, done.output[-4000:]
    assert [path.read_text() for path in earlier.parent.iterdir()] == ["an earlier model"]
    assert not list(scratch.glob("hvd-rasa-*"))
    return done.output


def test_invalid_yaml(tmp_path):
    make_project(tmp_path, [diet()])
    (tmp_path / "data/broken.yml").write_text('version: "3.1"\nnlu:\n- intent: [a\n  examples: x\n')
    output = fails(tmp_path, "YamlSyntaxException", launcher=horovodrun)
    assert "broken.yml" in output and "Traceback" not in output


@pytest.mark.thorough
def test_bad_config_of_a_policy_that_another_rank_prepares(tmp_path):
    make_project(tmp_path, [diet()], [ted(loss_type="hinge", similarity_type="inner")])
    output = fails(tmp_path, "loss_type=hinge")
    assert "Traceback" not in output


def test_a_command_that_makes_no_model_is_no_success(tmp_path):
    make_project(tmp_path, [diet()])
    (tmp_path / "data/nlu.yml").unlink()
    assert "doesn't contain valid NLU data" in fails(tmp_path, "No model was trained", "nlu")


def test_bad_setting(tmp_path):
    make_project(tmp_path, [diet()])
    output = fails(tmp_path, "HVD_RASA_MEMORY_BUDGET='lots'", HVD_RASA_MEMORY_BUDGET="lots")
    assert "Traceback" not in output


def test_exception_on_another_rank_in_training(tmp_path):
    make_project(tmp_path, [bare_diet(name="components.FailingClassifier")])
    output = fails(tmp_path, "RuntimeError: the disk is on fire", "nlu")
    assert "error: on rank 1: the command failed with RuntimeError" in output


def test_a_variable_that_one_rank_changes_outside_a_callback(tmp_path):
    make_project(tmp_path, [bare_diet(name="components.DriftingClassifier")])
    output = fails(tmp_path, "Ranks have drifted apart", "nlu", HVD_RASA_PLACEMENT="split")
    assert "counted" in output and "DriftingClassifier4 may change variables only" in output
