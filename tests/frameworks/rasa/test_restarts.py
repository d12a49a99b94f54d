"""Real kills under `hvd-rasa run`, which must end with the weights of an unbroken run."""

import json
import re

import pytest

from hvd_rasa.frameworks.rasa.graph import kept_outputs
from hvd_rasa.util import notices
from tests import soak
from tests.frameworks.rasa.projects import bare_diet, make_project, selector, ted, weights_in
from tests.nodes import two_nodes
from tests.ranks import Started, run, supervised

pytestmark = pytest.mark.slow
COMMAND = ["rasa", "train", "--fixed-model-name", "model", "--augmentation", 0]


def gated_project(folder):
    """The selector ends early, and would then be missing from a restart's placement if cached."""
    models = [bare_diet(epochs=8), selector(epochs=1)]
    return make_project(folder, [{"name": "components.Gate"}, *models], [ted(epochs=4)])


@pytest.mark.parametrize("flags", [[], pytest.param(["--force"], marks=pytest.mark.thorough)])
def test_kills_in_preparation_and_in_mid_epoch_change_nothing(tmp_path, flags):
    whole, broken = gated_project(tmp_path / "whole"), gated_project(tmp_path / "broken")
    command = [*supervised("-np", 2), *COMMAND, *flags]
    output = run(command, whole, HVD_RASA_REPORT="report.json").succeeded().output
    check_output_and_report(output, whole)

    (broken / "closed").touch()
    hold = {"HOLD_AT_SNAPSHOT": 20, "HOLD_UNTIL": tmp_path / "go on"}
    (scratch := tmp_path / "scratch").mkdir()
    job = Started(command, broken, TMPDIR=scratch, **soak.EVERY_STEP, **hold)
    job.wait_until("running run_components.Gate4")  # It has then been silent for a while.
    job.rank(1).kill()
    job.wait_until("restart 1 of 3")
    (broken / "closed").unlink()
    job.wait_until(lambda: soak.newest_snapshot(broken) >= 20)
    (private,) = scratch.glob("hvd-rasa-run-*")
    assert private.stat().st_mode & 0o777 == 0o700
    assert {x.stat().st_mode & 0o777 for x in private.iterdir()} == {0o600}
    job.rank(0).kill()
    job.wait_until("restart 2 of 3")
    hold["HOLD_UNTIL"].touch()
    output = job.finish().succeeded().output

    last = output.rpartition("restart 2 of 3")[2]
    assert re.search(r"Resuming from epoch \d, step \d+ of", last), output
    assert "training_tracker_provider was finished before the restart" in last
    assert output.count("at the gate") == 2 and "at the gate" not in last
    assert not (broken / ".rasa/snapshots").exists() and not private.exists()
    weights = [soak.Rasa().weights(folder) for folder in (whole, broken)]
    assert soak.largest_difference(*weights) == 0


def test_a_kept_output_is_loaded_only_if_it_is_whole_and_private(tmp_path, monkeypatch):
    monkeypatch.setenv(notices.VARIABLE, json.dumps(["job", 1, 1, True, False, str(tmp_path)]))
    tmp_path.chmod(0o700)
    kept_outputs._write("key", b"a pickle")
    assert kept_outputs._read("key") == b"a pickle"
    tmp_path.chmod(0o770)
    assert kept_outputs._read("key") is None
    tmp_path.chmod(0o700)
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-1])
    assert kept_outputs._read("key") is None


def check_output_and_report(output, folder):
    assert "<stderr>" not in output and "\r" not in output
    assert re.search(r"^hvd-rasa: trained models/model.tar.gz in .+ on 2 ranks$", output, re.M)
    report = json.loads((folder / "report.json").read_text())
    assert report["model"] == "models/model.tar.gz" and report["cache_hits"] == []
    assert set(report["placement"]) == {"DIETClassifier5", "ResponseSelector6", "TEDPolicy0"}
    for name, ranks in report["placement"].items():
        assert f"\n  {name}: " in output
        account = report["ranks"][ranks[0]]["components"][name]
        assert account["engine"] == "native"
        assert len(account["epoch_logs"]) == len(account["epoch_seconds"])
        assert all(each["t_loss"] > 0 for each in account["epoch_logs"])
    spans = report["ranks"][0]["timeline"]
    assert 0.5 < sum(sum(x["seconds"].values()) for x in spans) / report["wall_seconds"] <= 1
    assert "TEDPolicy0" in run(["hvd-rasa", "report", "report.json"], folder).succeeded().output
    assert (folder / "report.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.thorough
def test_training_goes_on_when_a_node_of_two_is_switched_off(tmp_path):
    (tmp_path / "nodes").mkdir()
    with two_nodes(tmp_path / "nodes") as nodes:
        nodes.copy_to_both(gated_project(tmp_path / "project"))
        folder, gate = nodes.folder("alpha"), tmp_path / "go on"
        settings = {"HVD_RASA_PLACEMENT": "split", "HVD_RASA_TIMEOUT": 8, **soak.EVERY_STEP}
        command = [*nodes.launcher("mpirun", 1, "--max-restarts", 1), *COMMAND]
        job = Started(command, HOLD_AT_SNAPSHOT=10, HOLD_UNTIL=gate, **settings)
        job.wait_until(lambda: soak.newest_snapshot(folder) >= 10)
        nodes.switch_off("beta")
        gate.touch()
        last = job.finish().succeeded().output.partition("beta no longer answers")[2]
    assert "1 rank on 1 node" in last and "Resuming from epoch" in last
    assert "at the gate" not in last and len(weights_in(folder / "models/model.tar.gz")) == 3
