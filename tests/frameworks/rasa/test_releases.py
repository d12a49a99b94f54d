"""Snapshots that 99ba99c (`first`) and e2e8376 (`second`) wrote resume, if the job is the same."""

import json
import shutil

import numpy as np
import pytest

from hvd_rasa.frameworks.rasa.fit import snapshot_service
from hvd_rasa.frameworks.rasa.fit.resume import with_snapshots
from hvd_rasa.frameworks.rasa.graph.runner import on_this_rank
from hvd_rasa.snapshots.store import Archive
from tests.frameworks.rasa.in_process import train_here
from tests.frameworks.rasa.projects import add_examples, train, updates_in, weights_in
from tests.ranks import CHECKOUT, mpirun

pytestmark = pytest.mark.slow
FILES = CHECKOUT / "tests/releases"


def fields(value, path=()):
    """The path to each."""
    if isinstance(value, (dict, list)):
        for name, member in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(value, dict):
                yield (*path, name)
            yield from fields(member, (*path, name))


def stopped_project(release, folder):
    shutil.copytree(FILES / release / "rasa", folder, dirs_exist_ok=True)
    (folder / ".rasa/snapshots").mkdir(parents=True)
    for snapshot in list(folder.glob("*.snapshot")):
        snapshot.rename(folder / ".rasa/snapshots" / snapshot.name)


def test_the_first_resumes_and_the_report_has_its_fields(tmp_path):
    stopped_project("first", tmp_path)
    done = train(mpirun(2), tmp_path, "model", "nlu", HVD_RASA_REPORT="out/report.json")
    assert "Resuming from epoch 150, step 2 of DIETClassifier2" in done.output
    assert list(updates_in(done.archive).values()) == [400]
    assert not (tmp_path / ".rasa/snapshots").exists()
    old, new = (
        json.loads(x.read_text())
        for x in (FILES / "first/report.json", tmp_path / "out/report.json")
    )
    assert new["version"] == old["version"] and set(fields(new)) >= set(fields(old))
    # What e2e8376 logged from this snapshot. Its random draws after the first epoch were others.
    logs = new["ranks"][0]["components"]["DIETClassifier2"]["epoch_logs"]
    assert logs[0]["t_loss"] == pytest.approx(0.1804, abs=1e-4)
    assert np.mean([each["t_loss"] for each in logs]) == pytest.approx(0.36, abs=0.1)


def test_the_second_resumes_and_removes_only_its_snapshots(tmp_path):
    stopped_project("second", tmp_path)
    folder = (tmp_path / ".rasa/snapshots").rename(tmp_path / "runs")
    (folder / "outputs-march").mkdir()
    (folder / "outputs-march/results.csv").write_text("the user's own")
    done = train(mpirun(2), tmp_path, "model", HVD_RASA_SNAPSHOT_DIR=folder)
    assert "Resuming from epoch 150, step 2 of DIETClassifier4" in done.output
    assert "Resuming from epoch 40, step 3 of TEDPolicy0" in done.output
    assert updates_in(done.archive) == {"train_DIETClassifier4": 400, "train_TEDPolicy0": 120}
    # TED had made its last update, so the model has the snapshot's weights and moments.
    snapshot = Archive(*(FILES / "second/rasa").glob("TED*"))
    matrices = [snapshot[name] for name in snapshot.names if snapshot[name].ndim == 2]
    saved = [x for x in weights_in(done.archive)["train_TEDPolicy0"].values() if np.ndim(x) == 2]
    assert saved and sorted(x.tobytes() for x in saved) == sorted(x.tobytes() for x in matrices)
    assert [x.name for x in folder.rglob("*")] == ["outputs-march", "results.csv"]


@pytest.mark.parametrize("release", ["first", "second"])
def test_a_snapshot_of_other_data_or_another_config_is_not_used(tmp_path, capfd, release):
    def resumes():
        def stop(fits):
            raise SystemExit(with_snapshots(fits[0]).task.resume is not None)

        snapshot_service.start()
        try:
            with on_this_rank(train=stop), pytest.raises(SystemExit) as stopped:
                train_here(tmp_path)
        finally:
            snapshot_service.close()
        return stopped.value.code

    stopped_project(release, tmp_path)
    assert resumes()
    add_examples(tmp_path, "more.yml", {"greet": ["hi there"]})
    assert not resumes() and "starts afresh: its data changed" in capfd.readouterr().err
    (tmp_path / "data/more.yml").unlink()
    config = tmp_path / "config.yml"
    config.write_text(config.read_text().replace("learning_rate: 0.01", "learning_rate: 0.02"))
    assert not resumes() and "starts afresh: its config " in capfd.readouterr().err
