"""Jobs that are stopped, and what the same command then does."""

import os
import re
from types import SimpleNamespace

import numpy as np
import pytest

from tests import soak
from tests.frameworks.rasa.projects import (
    assert_same_up_to_rounding,
    bare_diet,
    diet,
    make_project,
    ted,
    train,
    updates_in,
    weights_in,
)
from tests.ranks import Started, mpirun, run

pytestmark = pytest.mark.slow
SPLIT = {"HVD_RASA_PLACEMENT": "split"}


@pytest.mark.thorough
def test_a_killed_run_ends_with_the_same_weights(tmp_path, monkeypatch):
    # Side by side, the rank that lives may finish its model before the launcher ends it.
    monkeypatch.setenv("HVD_RASA_PLACEMENT", "split")
    ((done, difference),) = soak.soak(soak.Rasa(), tmp_path, 1)
    assert difference <= 1e-6
    assert re.search(r"Resuming from epoch \d, step \d+ of", done.output), done.output


def test_a_job_that_resumes_on_fewer_ranks_goes_on_as_it_would_have(tmp_path):
    whole, stopped = (make_project(tmp_path / x, [diet(epochs=3)]) for x in ("whole", "stopped"))
    soak.interrupt(SimpleNamespace(command=["rasa", "train", "nlu"]), stopped, 6, rank=1)
    expected, found = train(mpirun(2), whole, "m", "nlu"), train(mpirun(1), stopped, "m", "nlu")
    assert "Resuming from epoch" in found.output
    assert_same_up_to_rounding(expected.archive, found.archive)


@pytest.mark.thorough
def test_a_resumed_epoch_keeps_the_metrics_of_its_earlier_steps(tmp_path):
    case, whole, stopped = soak.Rasa(), tmp_path / "whole", tmp_path / "stopped"
    for folder in (whole, stopped):
        make_project(folder, [diet(epochs=1, batch_size=1, batch_strategy="sequence")])
    soak.interrupt(case, stopped, 3, rank=1)
    outputs = [soak.finish(case, folder).output for folder in (whole, stopped)]
    assert "Resuming from epoch 1, step" in outputs[1]
    expected, found = (re.search(r"epoch 1/1, \S+ examples/s, (.+)", x)[1] for x in outputs)
    assert found == expected and "e_f1" in found
    assert soak.largest_difference(case.weights(whole), case.weights(stopped)) <= 1e-6


@pytest.mark.thorough
def test_after_sigterm_an_unseeded_run_goes_on_with_three_ranks(tmp_path):
    watched = {"evaluate_on_number_of_examples": 8, "evaluate_every_number_of_epochs": 5}
    options = {"random_seed": None, "entity_recognition": False, "learning_rate": 0.01}
    classifiers = [diet(**options), diet(epochs=150, checkpoint_model=True, **options, **watched)]
    make_project(tmp_path, classifiers)
    command = ["rasa", "train", "nlu"]
    job = Started([*mpirun(2), *command], tmp_path, **SPLIT)
    job.wait_until("epoch 2/2")
    job.wait_until("/150")
    job.launcher.terminate()
    assert job.finish(within=30).status != 0

    output = run([*mpirun(3), *command], tmp_path, **SPLIT).succeeded().output
    assert "Resuming from the end of DIETClassifier4" in output and "epoch 2/2" not in output
    assert re.search(r"Resuming from epoch \d+, step \d+ of DIETClassifier5", output)
    assert float(re.search(r"150/150.*? i_acc=([\d.]+)", output)[1]) > 0.9


@pytest.mark.thorough
@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize(
    "moment", ["Starting to train component", "Finished training component 'DIET"]
)
def test_a_rank_killed_in_preparation_or_saving_leaves_no_model(tmp_path, rank, moment):
    make_project(tmp_path, [diet(entity_recognition=False)], [ted()])
    job = Started([*mpirun(2), "rasa", "train"], tmp_path, TMPDIR=tmp_path)
    job.wait_until("2 ranks on")
    victim = job.rank(rank)
    job.wait_until(moment)
    victim.kill()
    done = job.finish(within=30)
    assert done.status != 0 and len(re.findall(f"rank {rank} .* signal 9", done.output)) == 1
    for archive in (tmp_path / "models").glob("*"):  # It may have been quicker than the signal.
        assert len(weights_in(archive)) == 2


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can mount a small disk")
@pytest.mark.parametrize(
    "full", ["models", pytest.param(".rasa/snapshots", marks=pytest.mark.thorough)]
)
def test_a_full_disk_ends_the_job_and_leaves_no_part_of_a_file(tmp_path, full):
    make_project(tmp_path, [bare_diet(epochs=1)])
    (tmp_path / full).mkdir(parents=True)
    script = 'mount -t tmpfs -o size=64k none "$0" && "$@"; echo "status $?, left:" $(ls -A "$0")'
    command = ["unshare", "--mount", "sh", "-c", script, full, *mpirun(2), "rasa", "train", "nlu"]
    output = run(command, tmp_path).output
    assert output.count("cannot be written: No space left on device") == 1, output
    assert re.search(r"status 1, left:( \S+\.lock)?\n", output) and "Traceback" not in output


def nan_project(folder):
    options = {"batch_size": 8, "batch_strategy": "sequence"}
    make_project(folder, [bare_diet(name="components.NanClassifier", **options)])


def test_a_gradient_that_is_not_finite_is_skipped(tmp_path):
    nan_project(tmp_path)
    done = train(mpirun(2), tmp_path, "once", "nlu", NAN_STEPS=1, **SPLIT)
    assert done.output.count("skipped an update on all ranks") == 1
    assert "i_acc=" in done.output and "=nan" not in done.output
    assert list(updates_in(done.archive).values()) == [11]
    (tensors,) = weights_in(done.archive).values()
    assert all(np.isfinite(x).all() for x in tensors.values())


@pytest.mark.thorough
def test_a_gradient_that_stays_not_finite_ends_the_job(tmp_path):
    nan_project(tmp_path)
    command = [*mpirun(2), "rasa", "train", "nlu", "--out", "never"]
    done = run(command, tmp_path, NAN_STEPS=99, **SPLIT)
    assert done.status != 0 and not list(tmp_path.glob("never/*"))
    assert len(re.findall("5 updates in a row .* not finite on rank 1", done.output)) == 1


def test_a_run_that_ends_in_skipped_updates_shows_no_made_up_loss_and_saves_nothing(tmp_path):
    options = {"entity_recognition": False, "batch_size": 23, "batch_strategy": "sequence"}
    make_project(tmp_path, [diet(learning_rate=1e30, **options)])
    done = run([*mpirun(2), "rasa", "train", "nlu"], tmp_path)
    assert done.status != 0 and done.output.count("ended with 3 skipped updates") == 1
    assert "t_loss=nan" in done.output and not list(tmp_path.glob("models/*"))


@pytest.mark.thorough
def test_a_component_that_exits_is_named(tmp_path):
    make_project(tmp_path, [diet(name="components.ExitingClassifier")], [ted()])
    done = run([*mpirun(2), "rasa", "train"], tmp_path)
    assert done.status != 0 and done.output.count("ExitingClassifier4 called sys.exit()") == 1


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can mount a folder read-only")
@pytest.mark.thorough
def test_a_read_only_project_trains_without_snapshots(tmp_path):
    folder = make_project(tmp_path / "project", [diet(epochs=1, entity_recognition=False)])
    script = 'mount --bind -o ro "$0" "$0" && cd "$0" && exec "$@"'
    command = ["unshare", "--mount", "sh", "-c", script, folder, *mpirun(2), "rasa", "train", "nlu"]
    done = run([*command, "--out", tmp_path], RASA_CACHE_DIRECTORY=tmp_path / "cache").succeeded()
    assert done.output.count("keeps no snapshots") == 1 and list(tmp_path.glob("*.tar.gz"))
