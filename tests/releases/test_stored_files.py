"""What the first release (99ba99c) and the second (e2e8376) wrote still opens.

Each wrote the files in its folder, and `expected.npz` holds what it went on to compute from each.
The tests of Rasa and of speech open theirs.
"""

import shutil
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest

import hvd_rasa
from hvd_rasa.cli import report
from hvd_rasa.compat import KERAS_3, keras
from tests.releases import models
from tests.releases.models import X, Y


@pytest.fixture(params=["first", "second"])
def files(request):
    return Path(__file__).parent / request.param / ("keras-3" if KERAS_3 else "keras-2")


def assert_as_expected(files, name, outputs):
    np.testing.assert_allclose(outputs, np.load(files / "expected.npz")[name], atol=1e-4)


def test_a_snapshot_resumes_with_its_callbacks_state(files, tmp_path, capsys):
    (snapshot,) = files.glob("*.snapshot")
    shutil.copy(snapshot, tmp_path)
    model = models.resumable_fit(tmp_path)
    assert "Resuming from epoch 2, step 2" in capsys.readouterr().err
    assert_as_expected(files, "fit", model(X))


def test_a_pipelines_checkpoint_loads_with_its_optimizer(files):
    pipeline = models.pipeline()
    pipeline.load_checkpoint(files / "pipeline.checkpoint")
    pipeline.train_on_batch(X, Y)
    assert_as_expected(files, "pipeline", pipeline.predict(X))


def test_a_model_that_names_lars_and_its_schedule_goes_on_training(files):
    assert hvd_rasa.LARS and hvd_rasa.PolynomialDecayWithWarmup  # This registers them with Keras.
    (path,) = files.glob("lars.*")
    model = keras.models.load_model(path)
    model.train_on_batch(X, Y)
    assert_as_expected(files, "lars", model(X))


def test_a_report_is_summarised_and_drawn(files, tmp_path, capsys):
    report.run(Namespace(file=files.parent / "report.json", out=tmp_path / "report.svg"))
    assert "DIETClassifier2: " in capsys.readouterr().out
    assert "rank 1" in (tmp_path / "report.svg").read_text()
