"""What the flags of Lingvo's trainer mean, and how a model's name is looked up."""

import sys

import pytest
from lingvo import compat, tasks
from lingvo.tasks import lm

from hvd_rasa.cluster.devices.allotment import Device
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.frameworks.lingvo.flags import TrainerFlags
from hvd_rasa.frameworks.lingvo.task import load_params
from tests.ranks import CHECKOUT

FLAGS = TrainerFlags("lm.small.SmallGPipeLm", "logs")


@pytest.mark.parametrize(
    ("given", "ranks", "cells", "batches"),
    [
        ({}, 8, [[0], [1], [2], [3]], 1),
        ({"worker_gpus": 8, "worker_split_size": 4}, 8, [[0], [1], [2], [3]], 2),
        ({"worker_split_size": 3}, 3, [[0], [1], [2, 3]], 1),
        ({"worker_gpus": 4}, 4, [[0, 1, 2, 3]], 4),
    ],
)
def test_the_worker_flags_give_the_stages_and_the_batch(given, ranks, cells, batches):
    flags = FLAGS._replace(**given)
    flags.check(ranks)
    assert list(map(list, flags.cells_by_stage(4))) == cells and flags.batches(ranks) == batches


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"worker_gpus": 4}, "--worker_gpus=4 disagrees with the job's 6 ranks"),
        ({"worker_split_size": 4}, "--worker_split_size=4 disagrees with the job's 6 ranks"),
        ({"worker_gpus": 6, "worker_split_size": 4}, "not a multiple of --worker_split_size=4"),
        ({"worker_split_size": 6}, "more than the 4 splits of lm.small"),
        ({"worker_split_size": -1}, "--worker_split_size=-1 is not valid"),
        ({"steps": 0}, "--steps=0 is not valid"),
        ({"mode": "async"}, "--mode=async is not supported"),
    ],
)
def test_flags_that_cannot_be_obeyed_are_refused(given, message):
    flags = FLAGS._replace(**given)
    with pytest.raises(HvdRasaError, match=message):
        flags.check(6)
        flags.cells_by_stage(4)


def test_too_few_gpus_are_reported_only_if_gpus_were_asked_for():
    def warning(run_locally, *places):
        devices = [Device(node, 1, 1, gpu) for node, gpu in places]
        return FLAGS._replace(run_locally=run_locally).missing_gpus(devices)

    assert warning("gpu", ("a", "0"), ("b", "0")) is None
    assert warning(None, ("a", None)) is None
    assert "1 GPU, so ranks will share" in warning("gpu", ("a", "0"), ("a", "0"))
    assert "1 rank will use the CPU" in warning("gpu", ("a", "0"), ("b", None))


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    for owner, name in [(sys, "path"), (tasks, "__path__"), (lm, "__path__")]:
        monkeypatch.setattr(owner, name, list(getattr(owner, name)))
    example = (CHECKOUT / "examples/pipeline/lingvo_task.py").read_text()
    for task in ("lm", "own"):
        params = tmp_path / f"lingvo/tasks/{task}/params"
        params.mkdir(parents=True)
        (params / "small.py").write_text(example)
        (params / "newer.py").write_text("from lingvo.core import later_addition")
    compat.flags.FLAGS(["test"])
    return str(tmp_path)


@pytest.mark.parametrize("task", ["lm", "own"])
def test_params_come_from_the_checkout_and_can_be_overridden(checkout, task):
    changes = "train.max_steps:7;input.file_pattern:text:a/b*"
    params = load_params(TrainerFlags(f"{task}.small.SmallGPipeLm", "logs", checkout, changes))
    assert (params.train.max_steps, params.input.file_pattern) == (7, "text:a/b*")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (
            {"model": "lm.one_billion_wds.OneBWdsGPipeTransformerWPM", "checkout": None},
            "lingvo/tasks/lm/params/one_billion_wds.py is missing.* --checkout",
        ),
        ({"model": "lm.other.Model"}, "has no lingvo/tasks/lm/params/other.py"),
        ({"model": "lm.small.Large"}, "registers .*lm.small.SmallGPipeLm"),
        ({"model": "lm.newer.Model"}, "later_addition.* another version"),
        ({"model": "mine.Model"}, "mine.py is not in the working directory"),
        ({"model": "Model"}, "Model is not a registered"),
        ({"checkout": "nowhere"}, "--checkout nowhere is not a Lingvo checkout"),
        ({"model_params_override": "train.steps:1"}, "--model_params_override .*steps"),
        ({"model_params_override": "train.max_steps=1"}, "--model_params_override .*format"),
    ],
)
def test_a_failed_lookup_says_what_is_missing(checkout, given, message):
    with pytest.raises(HvdRasaError, match=message):
        load_params(FLAGS._replace(checkout=checkout)._replace(**given))
