"""Whole runs of `rasa train` with the `graph` and `xla` engines."""

import re
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf
from rasa.utils.tensorflow import layers_utils

from benchmarks.rasa_fits import engine_of, fits_in
from hvd_rasa.batching.plan import Footprint, MicroBatcher
from hvd_rasa.cluster.collectives.group import Group
from hvd_rasa.frameworks.rasa.engines.figures import logs_of
from hvd_rasa.frameworks.rasa.engines.written_model import WrittenModel
from hvd_rasa.frameworks.rasa.fit.epochs import engine_for
from hvd_rasa.frameworks.rasa.models import losses
from hvd_rasa.frameworks.rasa.models.inputs import Step
from hvd_rasa.util.patching import Patch, installed
from tests import soak
from tests.frameworks.rasa.projects import (
    add_examples,
    assert_same_up_to_rounding,
    bare_diet,
    diet,
    make_project,
    rasa,
    selector,
    ted,
    train,
    updates_in,
)
from tests.frameworks.rasa.test_gradients import WHOLE_DIALOGUES
from tests.ranks import horovodrun, mpirun

pytestmark = pytest.mark.slow
SPLIT = {"HVD_RASA_PLACEMENT": "split"}
IN_ORDER = {"batch_size": 8, "batch_strategy": "sequence"}
thorough = pytest.mark.thorough


def last(figure, done):
    return float(re.findall(rf"\b{figure}=([\d.e+-]+)", done.output)[-1])


@pytest.mark.parametrize(
    "engines",
    [
        ("native", "graph"),
        pytest.param(("graph", "xla"), marks=thorough),
        pytest.param(("xla", "native"), marks=thorough),
    ],
    ids=" then ".join,
)
def test_a_run_goes_on_under_another_engine_over_horovod(tmp_path, engines):
    classifier = bare_diet(epochs=4, entity_recognition=True, **IN_ORDER)
    same, other = make_project(tmp_path / "same", [classifier]), tmp_path / "other"
    command = ["env", f"HVD_RASA_ENGINE={engines[0]}", "HVD_RASA_PLACEMENT=split", "rasa", "train"]
    soak.interrupt(SimpleNamespace(command=[*command, "nlu"]), same, 6, rank=1)
    shutil.copytree(same, other)

    timeline = tmp_path / "timeline.json"
    horovod = {"HVD_RASA_TRANSPORT": "horovod", "HOROVOD_TIMELINE": timeline}
    first = train(mpirun(2), same, "model", "nlu", HVD_RASA_ENGINE=engines[0], **SPLIT)
    second = train(mpirun(2), other, "model", "nlu", HVD_RASA_ENGINE=engines[1], **SPLIT, **horovod)
    assert "Resuming from epoch" in second.output
    assert "ALLREDUCE" in timeline.read_text()
    for figure in ("t_loss", "e_f1"):
        assert last(figure, second) == pytest.approx(last(figure, first), rel=5e-3)
    assert_same_up_to_rounding(first.archive, second.archive)


@pytest.mark.parametrize("engine", ["native", "graph", pytest.param("xla", marks=thorough)])
def test_validation_in_micro_batches_gives_stocks_figures(tmp_path, engine):
    watched = {"evaluate_on_number_of_examples": 12, "evaluate_every_number_of_epochs": 1}
    (fit,) = fits_in(
        make_project(tmp_path, [bare_diet(**watched, entity_recognition=True)]), engine
    )
    task = replace(fit.task, batcher=MicroBatcher(Footprint(per_example=1), budget=3))
    ours, data = engine_for(task, fit.model, Group(), 0), task.validation
    batch, drawn = data.sampler.batches(0)[0], []
    with installed(
        [Patch(losses, "negatives", lambda draw, *x: drawn.extend(draw(*x)) or draw(*x))]
    ):
        ours.step(data, Step.of(batch, 0, 0, training=False), True, 1.0)
    found, drawn = logs_of(fit.model, ours.take_sums()), drawn[-2:]
    with installed([Patch(layers_utils, "random_indices", lambda *_: drawn.pop(0))]):
        stock = fit.model.test_step(tuple(map(tf.constant, data.examples.collate(batch, batch))))
    assert len(batch) > 6
    assert found == pytest.approx({name: float(x) for name, x in stock.items()}, rel=1e-4)


@thorough
def test_an_assistant_compiles_what_it_can_and_says_why_not(tmp_path):
    learning = {"epochs": 25, "learning_rate": 0.01, "evaluate_on_number_of_examples": 8}
    components = [
        diet(**learning, checkpoint_model=True),
        selector(),
        bare_diet(name="components.SgdClassifier"),
    ]
    components += [
        bare_diet(name=f"components.{name}Classifier", **IN_ORDER)
        for name in ("Meddling", "SummedPenalty")
    ]
    make_project(tmp_path, components, [ted(featurizer=WHOLE_DIALOGUES)])
    add_examples(tmp_path, "long.yml", {"greet": ["hello there " * 50]})
    settings = {"HVD_RASA_ENGINE": "xla", "HVD_RASA_PRECISION": "bfloat16"}
    output = train(horovodrun(2), tmp_path, "model", **settings).output
    for name in ("DIETClassifier4", "ResponseSelector5", "TEDPolicy0"):
        assert f"{name} is compiled for" in output
    assert float(re.search(r"DIETClassifier4 .* 25/25.* i_acc=([\d.]+)", output)[1]) > 0.9
    for name in ("SgdClassifier6", "MeddlingClassifier7"):
        assert re.search(f"{name} trains with the graph engine.*model of its own", output)
    assert re.search(r"SummedPenaltyClassifier8 trains as in stock.*not a mean", output)
    rasa([], tmp_path, "test", "nlu", "--no-plot").succeeded()


def test_updates_that_are_not_finite_are_skipped_on_the_device(tmp_path):
    make_project(tmp_path, [bare_diet(name="components.NanClassifier", **IN_ORDER)])
    settings = {"HVD_RASA_ENGINE": "graph", **SPLIT}
    done = train(mpirun(2), tmp_path, "once", "nlu", NAN_STEPS=1, **settings)
    assert done.output.count("skipped an update on all ranks") == 1 and "=nan" not in done.output
    assert list(updates_in(done.archive).values()) == [11]
    shutil.rmtree(tmp_path / ".rasa")
    done = rasa(mpirun(2), tmp_path, "train", "nlu", NAN_STEPS=99, **settings)
    assert done.status != 0 and done.output.count("5 updates in a row") == 1


def test_a_growing_batch_takes_three_shapes_that_hold_nearly_all_its_steps(tmp_path):
    (fit,) = fits_in(make_project(tmp_path, [bare_diet(epochs=100, batch_size=[8, 32])]), "xla")
    source, data = engine_of(fit).source, fit.task.training
    steps = [Step.of(x, 0, 0, True) for epoch in range(100) for x in data.sampler.batches(epoch)]
    with installed([Patch(WrittenModel, "_program", lambda stock, *given: given[-1])]):
        calls = [source.calls(data, step, [np.arange(len(step.examples))]) for step in steps]
    shapes = [call.program for (call,) in calls]
    assert len(set(shapes) - {None}) == 3 and shapes.count(None) < len(shapes) / 30


def test_several_updates_in_a_call_and_a_step_that_does_not_fit_change_nothing(tmp_path):
    (fit,) = fits_in(make_project(tmp_path, [bare_diet(**IN_ORDER)]), "xla")
    data, moments = fit.task.training, []
    batches = [*data.sampler.batches(0), *data.sampler.batches(1), np.arange(30)]
    for engine in ("xla", "native"):
        task, model = (
            replace(fit.task, options=fit.task.options._replace(engine=engine)),
            fit.task.recipe.make(),
        )
        ours = engine_for(task, model, Group(), 0)
        for number, batch in enumerate(batches):
            ours.step(data, Step.of(batch, 0, number, True), number == 0, 1.0)
        ours.write_back()
        assert model.optimizer.iterations == len(batches)
        assert engine == "native" or ours._several.cache_info().hits
        moments.append(np.concatenate([x.numpy().ravel() for x in model.optimizer._momentums]))
    assert np.abs(moments[0] - moments[1]).mean() < 1e-3 * np.abs(moments[1]).mean()


def test_stocks_moments_do_not_move_masked_weights(tmp_path):
    """Stock has a gradient for those too, so a model that it trained brings such moments."""
    (fit,) = fits_in(make_project(tmp_path, [diet(entity_recognition=False)]), "graph")
    engine, data = engine_of(fit), fit.task.training
    for moment in engine.model.optimizer._momentums:
        moment.assign(tf.ones_like(moment))
    engine.broadcast_state()
    engine.step(data, Step.of(data.sampler.batches(0)[0], 0, 0, training=True), False, 1.0)
    layers = [x for x in engine.model._flatten_layers() if hasattr(x, "kernel_mask")]
    masked = [x.kernel.numpy()[x.kernel_mask == 0] for x in layers if x.kernel_mask is not None]
    assert masked and not np.concatenate(masked).any()
