"""What a step would send between a GPU and the host, by TensorFlow's registry of kernels, and as
counted on the stand-in for CUDA."""

import re
import sys

import numpy as np
import pytest
import tensorflow as tf

from benchmarks.rasa_fits import engine_of, fits_in
from hvd_rasa.data_parallel.update.synchroniser import synchroniser_of
from hvd_rasa.frameworks.rasa.models.inputs import Step
from tests.cuda import stand_in
from tests.frameworks.rasa.projects import diet, make_project, selector, ted, train
from tests.gpu_audit import audit
from tests.ranks import mpirun, run

pytestmark = pytest.mark.slow
OTHERS = {
    "masked language model": {"components": [diet(use_masked_language_model=True)]},
    "ResponseSelector": {"components": [selector()]},
    "TED": {"policies": [ted()]},
    "TED on texts": {"policies": [ted()], "extra_data": ["end_to_end.yml"]},
    "UnexpecTED": {"policies": [ted(name="UnexpecTEDIntentPolicy")]},
}


def traced_passes(engine, data):
    """Both parts of a step that is split, which are traced but never run."""
    step = Step.of(data.sampler.batches(0)[0], 0, 0, training=True)
    call, _ = engine.source.calls(data, step, np.array_split(np.arange(len(step.examples)), 2))
    return call.program.parts


@pytest.fixture(
    scope="module",
    params=[
        pytest.param({"components": [diet()]}, id="DIET"),
        *(pytest.param(x, id=name, marks=pytest.mark.thorough) for name, x in OTHERS.items()),
    ],
)
def project(request, tmp_path_factory):
    return make_project(tmp_path_factory.mktemp("project"), **request.param)


def test_a_compiled_step_needs_nothing_but_its_one_upload(project):
    (fit,) = fits_in(project, "xla")
    engine = engine_of(fit, on_gpu=True, bfloat16=True)
    first, second = traced_passes(engine, fit.task.training)
    update = synchroniser_of(engine.model.optimizer).compiled_update.get_concrete_function()
    for function in (first, second, update, engine._decoder("entity", 5)):
        assert audit(function) == ([], [], [])
    assert len(first.inputs) - len(first.captured_inputs) == 1

    nodes = [x for each in first.graph.as_graph_def().library.function for x in each.node_def]
    assert any(x.op == "MatMul" and x.attr["T"].type == tf.bfloat16 for x in nodes)
    assert {x.dtype for x in engine.model.trainable_variables} == {tf.float32}


def test_the_graph_engine_needs_nothing_but_its_one_upload(project):
    (fit,) = fits_in(project, "graph")
    for function in traced_passes(engine_of(fit, on_gpu=True), fit.task.training):
        shapes = [at for at, x in enumerate(function.inputs) if x.dtype == tf.int32]
        assert audit(function, on_host=shapes) == ([], [], [])


DEFAULT_DIET = {"name": "DIETClassifier", "epochs": 1, "batch_size": 32, "random_seed": 7}


@pytest.mark.parametrize(
    ("models", "most_launches"),
    [
        pytest.param({"components": [DEFAULT_DIET]}, 240, id="DIET"),
        pytest.param({"policies": [ted()]}, 125, id="TED", marks=pytest.mark.thorough),
    ],
)
def test_on_the_stand_in_a_step_is_few_launches_and_never_waits(tmp_path, models, most_launches):
    command = [sys.executable, "-m", "benchmarks.gpu_counts", make_project(tmp_path, **models)]
    output = run(command, **stand_in.variables()).succeeded().output
    rows = {
        name: stand_in.Counts(*(float(x.replace(",", "")) for x in numbers.split("|")))
        for name, numbers in re.findall(r"(total|one GPU) \|(.*)\|", output)
    }
    split, alone = rows["total"], rows["one GPU"]
    assert 50 < split.launches <= most_launches and 50 < alone.launches <= most_launches
    assert split.uploads == 1 and alone.uploads == 1 / 5
    assert split.downloads == split.waits == alone.downloads == alone.waits == 0


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("cards", "placement", "lines"),
    [
        (2, "auto", ["4 trains on rank 0, since 2 GPUs would", "TEDPolicy0 trains on rank 1, "]),
        (1, "auto", ["4 trains on rank 0, since the job has only one GPU"]),
        (2, "split", ["DIETClassifier4 trains on 2 ranks\n", "TEDPolicy0 trains on 2 ranks\n"]),
    ],
    ids=["a card each", "one card", "split"],
)
def test_on_the_stand_in_an_assistant_trains_to_its_end(tmp_path, cards, placement, lines):
    make_project(tmp_path, [diet(batch_size=8)], [ted(batch_size=16)])
    settings = {"HVD_RASA_PLACEMENT": placement, **stand_in.variables(cards)}
    done = train(mpirun(2), tmp_path, "model", **settings)
    assert [line for line in lines if line not in done.output] == [], done.output
    assert "DIETClassifier4 is compiled for" in done.output and done.archive.exists()
