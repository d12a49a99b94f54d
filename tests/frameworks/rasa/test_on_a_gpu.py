"""What a step would send between a GPU and the host, by TensorFlow's registry of kernels."""

import numpy as np
import pytest
import tensorflow as tf

from benchmarks.rasa_fits import engine_of, fits_in
from hvd_rasa.data_parallel.synchroniser import synchroniser_of
from hvd_rasa.frameworks.rasa.models.inputs import Step
from tests.frameworks.rasa.projects import diet, make_project, selector, ted
from tests.gpu_audit import audit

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
