"""What training reads again, leaves behind and deletes, in this process."""

import json
import shutil
import sys

import h5py
import keras
import numpy as np
import pytest
from tensorflow_asr.scripts import train as stock

import hvd_rasa
from hvd_rasa.cluster.job import current_job
from hvd_rasa.cluster.report import stopwatch
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.frameworks.asr import training
from hvd_rasa.frameworks.asr.data.audio import AudioCache
from hvd_rasa.frameworks.asr.data.checks import load_corpora
from hvd_rasa.frameworks.asr.fit import outputs, resume
from hvd_rasa.frameworks.asr.flags import read_flags
from hvd_rasa.frameworks.asr.project import load_project
from hvd_rasa.frameworks.asr.step.probe import Probe
from hvd_rasa.snapshots.checkpointer import Checkpointer
from tests.frameworks.asr.projects import FLAGS, callback, make_project
from tests.ranks import CHECKOUT

pytestmark = pytest.mark.slow
WEIGHTS = {"save_weights_only": True, "keep_checkpoints": 1}


def flags_with(*flags, kind="slice"):
    return read_flags([*FLAGS, "--dataset-type", kind, *map(str, flags)])


def train(*flags):
    """Returns the file that the summary names."""
    training.train(flags_with(*flags))
    return stopwatch.model


def read(kind="slice", *flags):
    project = load_project(flags_with(*flags, kind=kind))
    return project, load_corpora(
        project, Probe(project.model), AudioCache(current_job().node, None)
    )


def optimizer_in(path):
    with h5py.File(path) as file:
        found = file["optimizer/vars"]
        return [found[str(place)][()] for place in range(len(found))]


def test_callbacks_delete_only_their_own_files_and_never_the_last(here):
    never_better = {"save_best_only": True, "monitor": "loss", "mode": "max"}
    callbacks = [
        callback("ModelCheckpoint", filepath="model/whole.keras", keep_checkpoints=1),
        callback(
            "ModelCheckpoint", filepath="model/best{epoch}.weights.h5", **never_better, **WEIGHTS
        ),
        callback("ModelCheckpoint", filepath="model/{epoch}.weights.h5", **WEIGHTS),
        callback("ModelCheckpoint", filepath="model/last.weights.h5", **WEIGHTS),
        callback("BackupAndRestore", backup_dir="model", delete_checkpoint=True),
    ]
    make_project(here, "jasper", 2, num_epochs=5, optimizer_config="adam", callbacks=callbacks)
    (here / "model").mkdir()
    (here / "model/best2.weights.h5").write_text("of an earlier job")
    assert train() == str(here / "model/last.weights.h5")
    names = {path.name.partition(".")[0] for path in (here / "model").iterdir()}
    assert names == {"whole", "best1", "best2", "4", "5", "last"}
    whole = hvd_rasa.load_speech_model("model/whole.keras")
    weights = whole.get_weights()
    whole.load_weights("model/last.weights.h5")
    np.testing.assert_equal(whole.get_weights(), weights)


def test_stock_and_we_go_on_from_each_others_backup_with_accumulation(here):
    def configure(epochs, optimizer="adam", clips=4):
        backup = callback("BackupAndRestore", backup_dir="backup")
        learning = {"num_epochs": epochs, "optimizer_config": optimizer, "callbacks": [backup]}
        make_project(here, "jasper", clips, ga_steps=2, **learning)

    configure(1)
    first = train()
    assert optimizer_in(first)[0] == 1 and first.startswith("model/")
    configure(2)
    stock.main("config.yml", "model", ".", "slice", device_type="cpu", verbose=0, repodir=".")
    stocks = optimizer_in("backup/latest.weights.h5")
    assert stocks[0] == 2
    np.testing.assert_equal(optimizer_in(train()), stocks)  # No epoch is left.
    configure(3)
    assert optimizer_in(train("--ga-steps", 1))[0] == 4 and optimizer_in(first)[0] == 1

    configure(3, clips=5)
    with pytest.raises(HvdRasaError, match="backup holds 3 epochs on another config or other data"):
        train()
    configure(4, "rmsprop")
    with pytest.raises(HvdRasaError, match="backup is of another model, optimizer"):
        train()


@pytest.mark.parametrize("running", ["model", "model/inner"])
def test_clean_is_refused_where_a_job_is_running(here, running):
    with outputs.using_folder(running):
        (here / running / "weights").touch()
        with pytest.raises(HvdRasaError, match=f"a job that is running in {running}\\."):
            train("--clean")
    assert [path.name for path in (here / running).iterdir()] == ["weights"]


def test_clean_spares_what_training_reads_and_what_a_link_leads_to(here):
    make_project(here, "jasper", 1)
    inputs = list(training._inputs(*read()))
    for folder in (".", "train"):
        with pytest.raises(HvdRasaError, match="--clean would delete .*, which training reads"):
            outputs.clean(folder, inputs)
    (here / "model/inner").mkdir(parents=True)
    for link in ("model/link", "model/inner/link"):
        (here / link).symlink_to(here / "train")
    outputs.clean("model", inputs)
    assert not list((here / "model").iterdir()) and (here / "train/0.wav").exists()


def test_records_are_never_used_in_place_of_newer_data(here):
    records = {"stage": "train", "data_paths": ["train.tsv"], "tfrecords_dir": "records"}
    make_project(here, "jasper", 3, {"train_dataset_config": records})
    project, recorded = read("tfrecord")
    training._write_missing_records(project, recorded)
    manifest = (here / "train.tsv").read_text()
    (here / "train.tsv").write_text(manifest.rstrip() + " up\n")
    assert read("tfrecord")[1]["training"].digest == read()[1]["training"].digest

    shutil.rmtree("train")
    with pytest.raises(HvdRasaError, match="records were not made from .* differ in '.* up'"):
        read("tfrecord")
    (here / "train.tsv").write_text(manifest)
    assert read("tfrecord")[1]["training"].digest == recorded["training"].digest


def test_each_edit_changes_a_snapshots_identity(here, monkeypatch):
    monkeypatch.syspath_prepend(here)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def identity(*flags, factor=1, rate=0.1, shuffle=True, held="train.tsv"):
        (here / "penalties.py").write_text(
            "import keras\nclass Own(keras.regularizers.Regularizer):\n"
            f"    def __call__(self, x): return {factor} * keras.ops.sum(x)\n"
        )
        sys.modules.pop("penalties", None)
        keras.saving.get_custom_objects()["Own"] = __import__("penalties").Own
        data = {"train_dataset_config": {"data_paths": ["train.tsv"], "shuffle": shuffle}}
        data["eval_dataset_config"] = {"data_paths": [held]}
        own = {"class_name": "Own", "registered_name": "Own", "config": {}}
        make_project(here, "jasper", 2, data, options={"kernel_regularizer": own})
        (here / "one.tsv").write_text((here / "train.tsv").read_text().splitlines()[1])
        schedule = keras.callbacks.LearningRateScheduler(lambda epoch: rate)
        return json.dumps(resume.identity_of(*read("slice", *flags), "", [schedule]))

    first = identity()
    assert identity("--bs", 1) == first
    edits = [{"factor": 2}, {"rate": 0.2}, {"shuffle": False}, {"held": "one.tsv"}]
    assert first not in [identity("--jit-compile"), *(identity(**edit) for edit in edits)]


def test_a_resume_with_another_batch_trains_each_clip_once(here, monkeypatch):
    make_project(here, "jasper", 11)
    used, consider = [], Checkpointer.consider

    def stop_after_two(checkpointer, epoch, step):
        consider(checkpointer, epoch, step, now=True)
        if step == 2:
            checkpointer._save.__self__.close(succeeded=False)
            raise KeyboardInterrupt

    def update(updater, step, position):
        used.extend(clip for part, _ in step for clip in part.clips)
        return training.resume.Loss(1.0, 1)

    monkeypatch.setattr(training.SpeechUpdater, "update", update)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpointer, "consider", stop_after_two)
        train("--bs", 2)
    train("--bs", 3)
    assert sorted(used) == list(range(11))


def test_the_second_releases_model_opens_whole():
    folder = CHECKOUT / "tests/releases/second/speech"
    model = hvd_rasa.load_speech_model(folder / "model.keras")
    weights = np.hstack([weight.ravel() for weight in model.get_weights()])
    np.testing.assert_array_equal(weights, np.load(folder / "weights.npy"))
