import json
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from benchmarks.rasa_fits import fits_in, runner_for
from hvd_rasa.data_parallel import hashed_draws
from hvd_rasa.frameworks.rasa.step.randomness import micro_batch_keys
from tests.frameworks.rasa.projects import diet, make_project, ted
from tests.ranks import run


def test_own_keys_all_differ_and_common_keys_differ_only_by_step():
    keys = {
        (step, rank, index): micro_batch_keys(0, step, True, rank, index).tolist()
        for step in range(3)
        for rank in range(3)
        for index in range(3)
    }
    assert len({own for own, _ in keys.values()}) == 27
    assert len({(step, common) for (step, _, _), (_, common) in keys.items()}) == 3
    assert len({common for _, common in keys.values()}) == 3


@pytest.mark.slow
def test_both_forward_passes_of_a_micro_batch_draw_the_same(tmp_path):
    noisy = {"drop_rate_attention": 0.2, "use_masked_language_model": True}
    classifiers = [
        diet(**noisy),
        diet(**noisy, use_key_relative_attention=True, entity_recognition=False),
    ]
    make_project(tmp_path, classifiers, [ted(drop_rate_label=0.2)])
    run(
        [sys.executable, Path(__file__).with_name("two_passes.py"), "out.json"], tmp_path
    ).succeeded()
    found = json.loads((tmp_path / "out.json").read_text())
    assert len(found) == 3
    for name, gaps in found.items():
        assert gaps["repeated"] >= 2 and gaps["next step"] > 1e-3, name
        assert gaps["rows"] < 1e-5 and gaps["losses"] < 1e-4, name


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["graph", pytest.param("xla", marks=pytest.mark.thorough)])
def test_two_passes_on_the_device_give_the_gradient_of_one(tmp_path, engine):
    """With other draws in the second pass, the loss would be of other rows than its gradient."""
    noisy = {"drop_rate_attention": 0.2, "use_masked_language_model": True}
    (fit,) = fits_in(make_project(tmp_path, [diet(**noisy, entity_recognition=False)]), engine)
    runner, data = runner_for(fit), fit.task.training
    gradients, shares = runner.gradients, runner.shares(data, data.sampler.batches(0)[0])
    (upload,), (later,) = (gradients.upload(shares, step) for step in (0, 1))
    whole, _ = gradients.program(upload, True, False)(upload)
    found, _ = gradients.program(upload, False, False)(upload, whole)
    expected, other = (gradients.run([x], decode=False).numpy() for x in (upload, later))
    assert np.abs(found - expected).max() < 1e-5 * np.abs(expected).max()
    assert np.abs(other - expected).max() > 1e-2 * np.abs(expected).max()


def test_hashed_draws_are_uniform_and_independent():
    seeds = [(key, use) for key in (0, 1, 12345) for use in (0, 1, 2)]
    draws = np.array([hashed_draws.uniform(tf.constant([400, 256]), tf.constant(x)) for x in seeds])
    assert draws.min() >= 0 and draws.max() < 1
    for each in draws:
        counts, _ = np.histogram(each, 20, (0, 1))
        assert np.abs(counts / (each.size / 20) - 1).max() < 0.06
    neighbours = [np.roll(draws[0], 1, axis) for axis in (0, 1)]
    correlations = np.corrcoef([x.ravel() for x in (*draws, *neighbours)])
    assert np.abs(correlations - np.eye(len(correlations))).max() < 0.015
