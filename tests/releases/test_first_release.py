"""What the first release (99ba99c) wrote still opens.

It wrote the files in `first/`, and `expected.npz` holds what it went on to compute from each. The
tests of Rasa and of speech open theirs.
"""

import shutil
from pathlib import Path

import numpy as np

import hvd_rasa
from hvd_rasa.keras_compat import KERAS_3, keras
from tests.releases import models
from tests.releases.models import X, Y

FILES = Path(__file__).parent / "first" / ("keras-3" if KERAS_3 else "keras-2")


def assert_as_expected(name, outputs):
    np.testing.assert_allclose(outputs, np.load(FILES / "expected.npz")[name], atol=1e-4)


def test_a_snapshot_resumes_with_its_callbacks_state(tmp_path, capsys):
    (snapshot,) = FILES.glob("*.snapshot")
    shutil.copy(snapshot, tmp_path)
    model = models.resumable_fit(tmp_path)
    assert "Resuming from epoch 2, step 2" in capsys.readouterr().err
    assert_as_expected("fit", model(X))


def test_a_pipelines_checkpoint_loads_with_its_optimizer():
    pipeline = models.pipeline()
    pipeline.load_checkpoint(FILES / "pipeline.checkpoint")
    pipeline.train_on_batch(X, Y)
    assert_as_expected("pipeline", pipeline.predict(X))


def test_a_model_that_names_lars_and_its_schedule_goes_on_training():
    assert hvd_rasa.LARS and hvd_rasa.PolynomialDecayWithWarmup  # This registers them with Keras.
    (path,) = FILES.glob("lars.*")
    model = keras.models.load_model(path)
    model.train_on_batch(X, Y)
    assert_as_expected("lars", model(X))
