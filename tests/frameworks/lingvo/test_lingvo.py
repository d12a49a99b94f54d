"""`horovodrun -np 4 hvd-rasa lingvo`, against stock Lingvo."""

import json
import math
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from tests.ranks import CHECKOUT, horovodrun, run

pytestmark = pytest.mark.slow

# This also matches `nan`, `inf` and exponents, so that a diverged run is not passed over.
NUMBER = r"([\w.+-]+)"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lingvo é")
    shutil.copy(CHECKOUT / "examples/pipeline/lingvo_task.py", folder)
    shutil.copy(Path(__file__).with_name("tasks.py"), folder)
    lines = ("the {cat} sat " + "on the mat " * (number % 7) for number in range(200))
    (folder / "lines.txt").write_text("\n".join(lines))
    return folder


@pytest.fixture(scope="module")
def checkout(folder):
    """Has `tasks.py` where Lingvo has its params. Its other sources must not be imported."""
    root = folder / "checkout"
    (root / "lingvo/tasks/lm/params").mkdir(parents=True)
    for name in ("__init__.py", "tasks/lm/__init__.py", "tasks/lm/model.py"):
        (root / "lingvo" / name).write_text("raise SystemExit('not from the wheel')")
    shutil.copy(folder / "tasks.py", root / "lingvo/tasks/lm/params/small.py")
    shutil.copy(folder / "lingvo_task.py", root)
    return root


def lingvo(launcher, folder, model, logdir, *flags):
    return run(
        [*launcher, "hvd-rasa", "lingvo", "--model", model, "--logdir", logdir, *flags], folder
    )


def stock(folder, *checks):
    return (
        run([sys.executable, "-c", "import tasks; tasks.main()", *checks], folder)
        .succeeded()
        .output
    )


def summaries(logdir):
    """Returns each step's scalars."""
    steps = {}
    for file in sorted(logdir.glob("train/events.*")):
        for event in tf.compat.v1.train.summary_iterator(str(file)):
            for value in event.summary.value:
                steps.setdefault(event.step, {})[value.tag] = float(tf.make_ndarray(value.tensor))
    return steps


@pytest.mark.thorough
def test_a_task_on_which_stock_fails_trains_on_four_ranks_and_stock_restores_it(folder):
    done = lingvo(horovodrun(4), folder, "lingvo_task.SmallGPipeLm", "logs", "--recompute")
    losses = list(map(float, re.findall(f"perplexity {NUMBER}", done.succeeded().output)))
    first, *_, last = losses
    assert all(map(math.isfinite, losses)) and last < first / 2
    output = stock(folder, "stock_fails", "stock_restores")
    assert re.search(r"stock raises .*\[1, None\]", output)
    assert float(re.search(f"restored step 50 {NUMBER}", output)[1]) < first / 2


@pytest.mark.parametrize(
    ("size", "flags"),
    [
        (4, ["--recompute"]),
        pytest.param(4, [], marks=pytest.mark.thorough),
        pytest.param(2, [], marks=pytest.mark.thorough),
    ],
    ids=["recomputed", "kept", "two replicas"],
)
def test_trainers_command_makes_stocks_step_and_summaries(folder, checkout, size, flags):
    shutil.rmtree(folder / "exact", ignore_errors=True)
    model = "Exact" if size == 4 else "Summed"
    trainers = f"--run_locally=gpu --mode=sync --model=lm.small.{model} --logdir=../exact"
    trainers += f" --logtostderr --worker_split_size={size} --worker_gpus=4"
    command = [*horovodrun(4), "hvd-rasa", "lingvo", *trainers.split(), *flags]
    done = run([*command, "--checkout=.", "--steps=2"], checkout, CUDA_VISIBLE_DEVICES="")
    assert done.succeeded().output.count("4 ranks will use the CPU") == 1
    assert done.output.count("Registering models from module: lingvo.tasks.lm.params.small") == 1

    output = stock(folder, "second_step_is_stocks" if size == 4 else "second_step_of_two_replicas")
    found = re.search(r"error (\S+) in changes of (\S+)", output)
    assert float(found[1]) < 1e-6 < 0.01 < float(found[2])
    stocks = json.loads(re.search("^metrics (.*)", output, re.M)[1])
    ours = summaries(folder / "exact")
    assert list(ours) == [1, 2] and "grad_norm/all/loss" in stocks
    assert {name: ours[2].get(name) for name in stocks} == pytest.approx(stocks, rel=1e-4)


def test_a_resumed_job_ends_with_the_weights_of_an_unbroken_one(folder):
    """The input has a random seed, and passes the end of its file in both jobs."""
    changes = "input.file_random_seed:0; input.bucket_batch_limit:[64]"
    flags = ["--worker_split_size=1", "--run_locally=cpu", "--steps=8"]
    flags += [f"--model_params_override={changes}"]
    lingvo([], folder, "tasks.OftenSaved", "unbroken", *flags).succeeded()
    resumed = folder / "resumed/train"
    resumed.mkdir(parents=True)
    for file in folder.glob("unbroken/train/ckpt-00000004.*"):
        shutil.copy(file, resumed)
    tf.compat.v1.train.update_checkpoint_state(str(resumed), str(resumed / "ckpt-00000004"))
    (resumed / "ckpt-00000006.notes").touch()
    flags[-1] += "; train.save_max_to_keep:1; train.save_interval_steps:2"
    done = lingvo([], folder, "tasks.OftenSaved", "resumed", *flags).succeeded()
    # The first stays as one of those that Lingvo keeps for every half hour.
    left = {path.name[12:] for path in resumed.glob("ckpt-*") if "data" not in path.name}
    assert left == {"4.index", "6.notes", "8.index"}
    assert f"trained {resumed}/ckpt-00000008" in done.output
    assert "Skipping the 256 examples" in done.output and "Registering" not in done.output

    paths = (f"{folder}/{name}/train/ckpt-00000008" for name in ("unbroken", "resumed"))
    first, second = map(tf.train.load_checkpoint, paths)
    for name in first.get_variable_to_shape_map():
        np.testing.assert_allclose(second.get_tensor(name), first.get_tensor(name), atol=1e-4)
    totals = {step: x["total_samples"] for step, x in summaries(resumed.parent).items()}
    assert totals == {5: 320, 6: 384, 7: 448, 8: 512}


@pytest.mark.thorough
def test_it_resumes_from_its_checkpoint(folder):
    for steps in (30, 31):
        done = lingvo(horovodrun(4), folder, "lingvo_task.SmallGPipeLm", "again", "--steps", steps)
    assert done.succeeded().output.count("Resuming from step 30") == 1
    assert float(re.search(f"step 31/31: log perplexity {NUMBER}", done.output)[1]) < 2


def test_a_task_of_another_kind_is_refused_by_name(folder):
    done = lingvo([], folder, "tasks.Recurrent", "other")
    assert done.status != 0 and "tasks.Recurrent has a RnnLm" in done.output
    assert "Traceback" not in done.output


def test_flags_that_disagree_with_the_ranks_are_refused_once(folder):
    done = lingvo(horovodrun(2), folder, "lm.small.Exact", "other", "--worker_gpus=4")
    assert done.status != 0 and "Traceback" not in done.output
    assert done.output.count("--worker_gpus=4 disagrees with the job's 2 ranks") == 1
