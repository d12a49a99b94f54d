"""HVD_RASA_PATIENCE and HVD_RASA_VALIDATION_FILE."""

import dataclasses
import functools
import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest

from hvd_rasa import HvdRasaError
from hvd_rasa.cluster.job import current_job
from hvd_rasa.settings import read_settings
from tests import soak
from tests.frameworks.rasa.in_process import text_in, train_here
from tests.frameworks.rasa.projects import (
    bare_diet,
    diet,
    make_project,
    selector,
    ted,
    train,
    updates_in,
    weights_in,
)
from tests.ranks import Started, mpirun, run, supervised

pytestmark = pytest.mark.slow
# Half of these contradict the training data, so that longer training makes the scores worse.
VALIDATION = """\ufeffversion: "3.1"\r
nlu:
- intent: greet
  examples: |
    - hello zeppelin
    - bye for now
- intent: deny
  examples: |
    - no way
    - yes please
- intent: book_ticket
  examples: |
    - a seat to [Oslo]{"entity": "city", "role": "destination"}
- intent: faq/food
  examples: |
    - can I bring my bike
stories:
- story: is rude
  steps:
  - user: hello
    intent: greet
  - action: utter_goodbye
"""
LONG = {"epochs": 40, "learning_rate": 0.01, "batch_size": 16, "batch_strategy": "sequence"}


@pytest.fixture
def settings():
    """Changes the settings of this process's job."""
    job, before = current_job(), current_job().settings

    def change(**variables):
        changed = read_settings({f"HVD_RASA_{name}": str(x) for name, x in variables.items()})
        object.__setattr__(job, "settings", dataclasses.replace(changed, threads=before.threads))

    yield change
    object.__setattr__(job, "settings", before)


def model_weights(archive):
    parts = weights_in(archive).items()
    return {
        (part, name): x
        for part, tensors in parts
        for name, x in tensors.items()
        if "optimizer" not in name and not re.search("/(total|count)/", name)
    }


def test_models_stop_on_two_ranks_and_stock_serves_them(tmp_path):
    policies = [ted(**LONG), {"name": "MemoizationPolicy"}, {"name": "RulePolicy"}]
    make_project(tmp_path, [diet(**LONG), selector(**LONG)], policies)
    (tmp_path / "held out.yml").write_bytes(VALIDATION.encode())
    variables = {"HVD_RASA_PATIENCE": 2, "HVD_RASA_VALIDATION_FILE": "held out.yml"}
    variables.update(HVD_RASA_REPORT="report.json", HVD_RASA_PLACEMENT="split")
    done = train(mpirun(2), tmp_path, "model", "--augmentation", 0, **variables)
    accounts = json.loads((tmp_path / "report.json").read_text())["ranks"][0]["components"]
    for name, examples in {"DIETClassifier4": 46, "ResponseSelector5": 12, "TEDPolicy0": 0}.items():
        logs = accounts[name]["epoch_logs"]
        scores = [
            (np.mean([x[k] for k in x if re.match("val_.*(acc|f1)", k)]), -x["val_t_loss"])
            for x in logs
        ]
        best = scores.index(max(scores)) + 1
        assert len(logs) == best + 2 < 40
        assert f"{name} keeps the weights of epoch {best}," in done.output
        assert not examples or accounts[name]["examples"] == examples * len(logs)
    script = Path(__file__).with_name("stock_only.py")
    assert '"intent"' in run([sys.executable, script, "answer", done.archive]).succeeded().output


@pytest.mark.parametrize("engine", ["native", pytest.param("xla", marks=pytest.mark.thorough)])
def test_the_kept_weights_are_those_of_a_plain_run_that_ends_at_the_best_epoch(
    tmp_path, settings, capfd, engine
):
    settings = functools.partial(settings, ENGINE=engine)
    make_project(tmp_path, [bare_diet(**LONG)])
    (tmp_path / "data/held.yml").write_text(VALIDATION)  # Among the training data.
    settings(PATIENCE=2, VALIDATION_FILE=tmp_path / "data/held.yml")
    stopped = train_here(tmp_path, "stopped")
    best = int(re.search(r"keeps the weights of epoch (\d+)", capfd.readouterr().err)[1])
    assert list(updates_in(stopped).values()) == [3 * (best + 2)]
    assert "zeppelin" not in text_in(stopped, "train_CountVectorsFeaturizer2/vocabularies.json")

    (tmp_path / "data/held.yml").unlink()
    for text, is_cached in {VALIDATION: True, VALIDATION.replace("no way", "nope"): False}.items():
        (tmp_path / "moved.yml").write_text(text)
        settings(PATIENCE=2, VALIDATION_FILE=tmp_path / "moved.yml")
        train_here(tmp_path)
        assert ("keeps the weights" not in capfd.readouterr().err) == is_cached

    settings()
    plain = train_here(make_project(tmp_path, [bare_diet(**{**LONG, "epochs": best})]), "plain")
    assert soak.largest_difference(model_weights(stopped), model_weights(plain)) == 0


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("intent: deny", "intent: refuse", "no training example has the intent refuse"),
        ('"city"', '"town"', "no training example has the entity town"),
        ("utter_goodbye", "utter_rudely", "'utter_rudely', which is no action"),
        ("- intent: deny", "intent: [", "line"),
        (VALIDATION, "hello", "neither `nlu` nor `stories`"),
    ],
    ids=["intent", "entity", "action", "syntax", "format"],
)
def test_a_validation_file_that_does_not_fit_is_named(tmp_path, settings, old, new, cause):
    make_project(tmp_path, [bare_diet()], [ted()])
    (tmp_path / "held.yml").write_text(VALIDATION.replace(old, new))
    settings(VALIDATION_FILE=tmp_path / "held.yml")
    with pytest.raises(Exception) as caught:
        train_here(tmp_path)
    error = caught.value.__cause__ or caught.value
    assert isinstance(error, HvdRasaError) and "held.yml: " in str(error) and cause in str(error)


@pytest.mark.thorough
def test_a_restart_stops_at_the_same_epoch(tmp_path):
    variables = {"HVD_RASA_PATIENCE": 4, "HVD_RASA_VALIDATION_FILE": tmp_path / "held.yml"}
    (tmp_path / "held.yml").write_text(VALIDATION)
    whole, broken = (make_project(tmp_path / name, [bare_diet(**LONG)]) for name in "ab")
    expected = train(mpirun(2), whole, "model", "nlu", **variables)
    last = 3 * int(re.search(r"stops at epoch (\d+)", expected.output)[1]) - 4
    variables.update(soak.EVERY_STEP, HOLD_AT_SNAPSHOT=last, HOLD_UNTIL=tmp_path / "go on")
    command = [*supervised("-np", 2), "rasa", "train", "nlu", "--fixed-model-name", "model"]
    job = Started(command, broken, **variables)
    job.wait_until(lambda: soak.newest_snapshot(broken) >= last)
    job.rank(1).kill()
    job.wait_until("restart 1 of")
    (tmp_path / "go on").touch()
    assert "Resuming from epoch" in job.finish().succeeded().output
    assert soak.largest_difference(*map(soak.Rasa().weights, (whole, broken))) == 0
