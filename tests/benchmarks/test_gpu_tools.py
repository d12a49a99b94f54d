"""The two tools for the owners of GPUs, on the CPU."""

import re
import sys

import numpy as np
import pytest

from benchmarks.gpu_replay.bundle import Bundle
from tests.frameworks.rasa.projects import bare_diet, diet, make_project, ted
from tests.ranks import CHECKOUT, run

pytestmark = [pytest.mark.slow, pytest.mark.thorough]
SPEECH = [CHECKOUT / "launch/with-env", "asr", "python"]


@pytest.fixture(scope="module")
def jax_replay(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jax")
    # The speech environment's Python is new enough for this JAX.
    run([*SPEECH, "-m", "venv", folder]).succeeded()
    run([folder / "bin/python", "-m", "pip", "install", "jax==0.11.2"]).succeeded()
    return [folder / "bin/python", "-m", "benchmarks.gpu_replay.replay"]


def test_jax_alone_replays_a_speech_step(tmp_path, jax_replay):
    make = "from tests.frameworks.asr.projects import make_project as make; import pathlib"
    run([*SPEECH, "-c", f"{make}; make(pathlib.Path(), 'transducer')"], tmp_path).succeeded()
    export = ["-m", "benchmarks.gpu_replay.export_speech", "step.npz", "config.yml", "."]
    run([*SPEECH, *export, "--baseline"], tmp_path).succeeded()
    output = run([*jax_replay, tmp_path / "step.npz", "--steps", 1]).succeeded().output
    assert re.findall(r"(\S+): differs from", output) == ["passes", "update", "baseline"]
    assert re.findall(r"(\S+): [\d.]+ ms an update", output) == ["hvd-rasa", "baseline"]


def test_jax_alone_replays_an_export_and_notices_a_wrong_result(tmp_path, jax_replay):
    project, file = make_project(tmp_path / "project", [diet()]), tmp_path / "diet.npz"
    run([sys.executable, "-m", "benchmarks.gpu_replay.export", project, file]).succeeded()
    replay = [*jax_replay, file, "--steps"]

    output = run([*replay, 1]).succeeded().output
    assert re.findall(r"(\S+): differs from", output) == ["passes", "update", "baseline"]
    assert re.findall(r"(\S+): [\d.]+ ms an update", output) == ["hvd-rasa", "baseline"]

    bundle = Bundle.load(file)
    bundle.stored["expected/passes/0"] *= np.float32(1.001)
    bundle.save(file)
    done = run([*replay, 0])
    assert done.status != 0 and "A result differs by more than" in done.output


def test_jax_alone_replays_ted(tmp_path, jax_replay):
    project, file = make_project(tmp_path / "project", policies=[ted()]), tmp_path / "ted.npz"
    export = ["-m", "benchmarks.gpu_replay.export", project, file, "--model", "TED"]
    run([sys.executable, *export]).succeeded()
    output = run([*jax_replay, file, "--steps", 1]).succeeded().output
    assert re.findall(r"(\S+): differs from", output) == ["passes", "update"]
    assert "TEDPolicy0" in output and "ms an update" in output


def test_the_table_has_stock_and_each_number_of_ranks(tmp_path):
    project = make_project(tmp_path / "project", [bare_diet(batch_strategy="sequence")])
    command = [sys.executable, "-m", "benchmarks.gpu_table", project, tmp_path / "out"]
    run([*command, "--ranks", 1, 2]).succeeded()
    rows = re.findall(r"\| (stock|`-np \d`) .* (\d+) \|", (tmp_path / "out/table.md").read_text())
    assert rows == [("stock", "9"), ("`-np 1`", "9"), ("`-np 2`", "9")]
