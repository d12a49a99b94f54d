"""`horovodrun -np 2 tensorflow_asr train`, and what users then do with the weights."""

import json
import re
import sys

import h5py
import numpy as np
import pytest
import soundfile

from examples.speech.make_clips import whistle, write_clips
from tests.frameworks.asr.projects import FLAGS, callback, make_project, train
from tests.ranks import horovodrun, mpirun, run

pytestmark = pytest.mark.slow
ADAM = {"class_name": "Adam", "config": {"learning_rate": 0.01}}
WHOLE_AND_ONCE = {"indefinite": False, "drop_remainder": False}


def configure(folder, **learning):
    def dataset(stage, manifest):
        records = {"tfrecords_dir": "records", "tfrecords_shards": 3}
        return {"stage": stage, "data_paths": [manifest], "shuffle": True, **records}

    data = {
        "train_dataset_config": dataset("train", "train.tsv"),
        "eval_dataset_config": dataset("eval", "held.tsv"),
        "test_dataset_configs": [{"name": "held", "data_paths": ["held.tsv"], **WHOLE_AND_ONCE}],
    }
    callbacks = [
        callback("ModelCheckpoint", filepath="model/{epoch}.weights.h5", save_weights_only=True),
        callback("TensorBoard", log_dir="model/board"),
        callback("BackupAndRestore", backup_dir="model/backup"),
        callback("TerminateOnNaN"),
        *learning.pop("callbacks", []),
    ]
    make_project(folder, "jasper", 21, data, callbacks=callbacks, **learning)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("des voix é")
    write_clips(folder, "held", 5)
    configure(folder, num_epochs=2, optimizer_config=ADAM)
    (folder / "model").mkdir()
    (folder / "model/old").touch()
    return folder


@pytest.fixture(scope="module")
def first(folder):
    settings = {"HVD_RASA_REPORT": "report.json", "HVD_RASA_AUDIO_CACHE": "200K"}
    flags = ["--clean", "--spx", "2"]
    return train(horovodrun(2), folder, *flags, kind="tfrecord", **settings).succeeded()


def test_the_log_shows_ranks_padding_and_progress_once(first):
    for line in (
        "2 ranks on 1 node",
        r"training: 21 clips .* padding \d+\.\d%",
        r"epoch 2/2: 21 examples .* examples/s, loss [\d.]+, val_loss [\d.]+",
    ):
        assert len(re.findall(line, first.output)) == 1, line
    assert "do not fit HVD_RASA_AUDIO_CACHE" in first.output
    before, after = map(float, re.findall(r", loss ([\d.]+)", first.output))
    assert after < before


def test_rank_0_writes_checkpoints_logs_records_and_the_report(first, folder):
    names = sorted(path.name for path in (folder / "model").iterdir())
    assert names == ["1.weights.h5", "2.weights.h5", "backup", "board"]
    assert len(list((folder / "model/board/train").glob("events.*"))) == 1
    assert f"trained {folder}/model/2.weights.h5 in" in first.output
    assert len(list((folder / "records").glob("*.tfrecord"))) == 6
    for rank in json.loads((folder / "report.json").read_text())["ranks"]:
        assert [part["steps"] for part in rank["components"].values()] == [0, 12]


def score(launcher, folder, weights, outputdir):
    """Unless it is deterministic, stock may write clips beside the wrong paths."""
    flags = [*FLAGS[:4], "--h5", weights, "--outputdir", outputdir, "--dataset-type", "slice"]
    return run(
        [*launcher, "tensorflow_asr", "test", *flags, "--bs", "2"], folder, TF_DETERMINISTIC_OPS=1
    )


@pytest.fixture(scope="module")
def stocks(first, folder):
    return score([], folder, "model/2.weights.h5", "stock").succeeded()


def results(done):
    return re.findall(r"\| greedy +\| +([\d.]+) +\| +([\d.]+)", done.output)


def test_stock_loads_the_weights_and_finds_the_logged_error_rates(first, stocks, folder):
    assert "hvd-rasa: " not in stocks.output
    assert len((folder / "stock/held-2.weights.tsv").read_text().splitlines()) == 1 + 5
    logged = re.findall(r"val_wer ([\d.]+), val_cer ([\d.]+)", first.output)[-1:]
    np.testing.assert_allclose(np.array(logged, float), np.array(results(stocks), float), atol=0.03)


def test_ranks_write_stocks_scores_from_a_saved_model(stocks, folder):
    """Of four ranks, one has a short batch and one has none."""
    flags = ["config.yml", "whole.keras", "--h5", "model/2.weights.h5"]
    run(["tensorflow_asr", "save", *flags], folder).succeeded()
    done = score(mpirun(4), folder, "whole.keras", "ours").succeeded()
    assert "decoding 5 clips on 4 ranks" in done.output and results(done) == results(stocks)
    ours, stock = (folder / name for name in ("ours/held-whole.tsv", "stock/held-2.weights.tsv"))
    assert ours.read_text() == stock.read_text()


def test_a_batch_of_one_token_is_scored(first, folder, tmp_path):
    (tmp_path / "config.yml").write_text((folder / "config.yml").read_text())
    (tmp_path / "held.tsv").write_text(f"PATH\tDURATION\tTRANSCRIPT\n{folder}/held/0.wav\t1\to\n")
    score(mpirun(1), tmp_path, folder / "model/2.weights.h5", "out").succeeded()
    (_, line) = (tmp_path / "out/held-2.weights.tsv").read_text().splitlines()
    assert line.split("\t")[1] == "o"


@pytest.mark.thorough
def test_an_earlier_score_is_kept_if_nobody_answers(stocks, folder):
    launcher = [*mpirun(2), "sh", "-c", 'exec "$@" </dev/null', "sh"]
    done = score(launcher, folder, "model/2.weights.h5", "stock")
    assert done.status != 0 and "weights.tsv exists. Delete it" in done.output
    launcher = [*mpirun(2), "sh", "-c", 'echo no | "$@"', "sh"]
    done = score(launcher, folder, "model/2.weights.h5", "stock").succeeded()
    assert "decoding" not in done.output and results(done) == results(stocks)


def test_all_ranks_resume_from_records_and_stop_early_together(first, folder):
    stop = callback("EarlyStopping", min_delta=1e6, mode="min")
    configure(folder, num_epochs=9, optimizer_config=ADAM, callbacks=[stop])
    (folder / "train.tsv").unlink()
    command = [*mpirun(2), sys.executable, "-m", "tensorflow_asr.scripts.train", *FLAGS]
    done = run([*command, "--dataset-type", "tfrecord"], folder).succeeded()
    assert re.findall(r"epoch (\d)/9: 21 examples", done.output) == ["3", "4"]
    with h5py.File(folder / "model/4.weights.h5") as weights:
        assert weights["optimizer/vars/0"][()] == 4 * 6


BAD_LINES = {
    "gone.wav\t1\tgo": "gone.wav does not exist",
    "config.yml\t1\tgo": "config.yml is not readable audio",
    "train/0.wav\t30\tgo": "the duration is given as 30 s",
    "train/0.wav\tlong\tgo": "the duration 'long' is not a positive number",
    "short.wav\t0.2\t ": "the transcript is empty",
    "short.wav\t0.2\tgooo": "too short: 0.20 s with 4 labels needs 6 frames, and gives 5",
    "long.wav\t60\tgo": "too long: 60.00 s with 2 labels needs",
}


@pytest.fixture
def bad_project(tmp_path):
    make_project(tmp_path, clips=4)
    soundfile.write(tmp_path / "short.wav", np.zeros(3200), 16000)
    soundfile.write(tmp_path / "long.wav", np.zeros(60 * 16000), 16000)
    wave = whistle("stop", np.random.default_rng(0), 22050)
    soundfile.write(tmp_path / "stereo.wav", np.stack([wave, wave], 1), 22050)
    with open(tmp_path / "train.tsv", "a", newline="\r\n") as manifest:
        print(*BAD_LINES, "short.wav\t0.2\tgood", "stereo.wav\t0.44\tstop", sep="\n", file=manifest)
    return tmp_path


def test_bad_clips_are_all_named_before_anything_is_lost(bad_project):
    (bad_project / "model").mkdir()
    (bad_project / "model/old").touch()
    done = train(mpirun(2), bad_project, "--clean", HVD_RASA_MEMORY_BUDGET="20M")
    assert done.status != 0 and done.output.count("hvd-rasa: error: ") == 1
    assert "7 bad clips" in done.output and "Traceback" not in done.output
    for line, cause in enumerate(BAD_LINES.values(), 6):
        assert done.output.count(f"train.tsv:{line}: {cause}") == 1, done.output
    assert (bad_project / "model/old").exists()


def test_plan_skips_bad_clips_if_told_to(bad_project):
    settings = {"HVD_RASA_MEMORY_BUDGET": "20M", "HVD_RASA_BAD_CLIPS": "skip"}
    output = run(["hvd-rasa", "plan", "-np", "3", *FLAGS[:4]], bad_project, **settings).output
    assert "skipping 7 bad clips" in output and "training: 6 clips" in output
    assert "each rank takes 2 to 2 clips" in output


@pytest.mark.thorough
def test_xla_compiles_each_shape_once_and_before_training(tmp_path):
    make_project(tmp_path, "jasper", clips=13, num_epochs=3, optimizer_config=ADAM)
    flags = ["--jit-compile", "--ga-steps", "2"]
    dump = "--xla_dump_to=compiled --xla_dump_hlo_module_re=step"
    done = train(mpirun(1), tmp_path, *flags, kind="generator", HVD_RASA_BUCKETS=2, XLA_FLAGS=dump)
    assert "compiling shape 2 of 2" in done.succeeded().output.partition("epoch 1/3")[0]
    assert len(list((tmp_path / "compiled").glob("*before_optimizations.txt"))) == 2
    output = train(mpirun(2), tmp_path, *flags).succeeded().output
    assert output.count("XLA cannot synchronise its batch norm") == 1 and "compiling" not in output
