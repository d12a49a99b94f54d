import re
import shutil
import signal

import pytest

from tests import soak
from tests.frameworks.asr.projects import callback, make_project
from tests.ranks import CHECKOUT, mpirun, run

pytestmark = pytest.mark.slow


def test_a_killed_run_ends_with_the_same_weights(tmp_path):
    ((done, difference),) = soak.soak(soak.Speech(), tmp_path, 1)
    assert difference <= 1e-6
    assert len(re.findall(r"Resuming from epoch \d, step \d+", done.output)) == 1


@pytest.mark.thorough
def test_fewer_epochs_are_refused_and_new_pretrained_weights_start_afresh(tmp_path):
    case, folder = soak.Speech(), tmp_path / "project"
    case.make(folder)

    def configure(**learning):
        saving = callback("ModelCheckpoint", filepath="last.weights.h5", save_weights_only=True)
        make_project(folder, "jasper", 21, callbacks=[saving], optimizer_config="adam", **learning)

    configure()
    soak.finish(case, folder, ranks=1)
    shutil.move(folder / "last.weights.h5", folder / "start.weights.h5")
    configure(pretrained="start.weights.h5", num_epochs=50)
    soak.interrupt(case, folder, 8, signal.SIGTERM, rank=0)
    kept = sorted(folder.rglob("*.snapshot"))

    configure(pretrained="start.weights.h5", num_epochs=1)
    done = run([*mpirun(2), *case.command], folder)
    assert (
        done.status != 0 and done.output.count("num_epochs is 1, but a run that was stopped") == 1
    )
    assert sorted(folder.rglob("*.snapshot")) == kept

    shutil.move(folder / "last.weights.h5", folder / "start.weights.h5")
    output = run([*mpirun(1), *case.command], folder).succeeded().output
    assert "starts afresh: its pretrained weights changed" in output and "epoch 1/1" in output


@pytest.mark.thorough
def test_after_sigterm_two_ranks_go_on_as_three(tmp_path):
    case, folder = soak.Speech(), tmp_path / "project"
    case.make(folder)
    assert soak.interrupt(case, folder, 8, signal.SIGTERM, rank=1).output.count("by SIGTERM") == 1
    output = soak.finish(case, folder, ranks=3).output
    assert "Resuming from epoch 2" in output and "epoch 1/3" not in output


@pytest.mark.parametrize(("release", "step"), [("first", 2), ("second", 3)])
def test_a_snapshot_of_a_release_resumes(tmp_path, release, step):
    case, folder = soak.Speech(), tmp_path / "project"
    case.make(folder)
    (folder / "model/snapshots").mkdir(parents=True)
    (snapshot,) = (CHECKOUT / "tests/releases" / release / "speech").glob("*.snapshot")
    shutil.copy(snapshot, folder / "model/snapshots")
    output = soak.finish(case, folder).output
    assert f"Resuming from epoch 2, step {step}" in output
    # What both releases went on to log from their snapshots.
    losses = list(map(float, re.findall(r", loss ([\d.]+)", output)))
    assert losses == pytest.approx([82.17, 81.03], abs=0.05)
