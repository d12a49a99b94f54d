"""What a speech step would send between a GPU and the host, by TensorFlow's registry of kernels."""

from types import SimpleNamespace

import pytest
import tensorflow as tf

from hvd_rasa.frameworks.asr.fit import updater
from tests.frameworks.asr.projects import make_project
from tests.frameworks.asr.updates import Training
from tests.gpu_audit import audit

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("model", ["ctc", "transducer"])
def test_all_has_a_kernel_and_the_update_downloads_only_flags(here, monkeypatch, model):
    job = SimpleNamespace(device=SimpleNamespace(gpu="0"))
    monkeypatch.setattr(updater, "current_job", lambda: job)
    make_project(here, model, clips=3)
    training = Training("--bs", 3)
    program = training.updater.program
    inputs = program.inputs_for(training.steps()[0][0][1])
    assert audit(program.function_for(inputs)).no_kernel == []

    gradients = [tf.TensorSpec(x.shape) for x in training.model.trainable_weights]
    update = training.updater._add_micro_batch.get_concrete_function(
        gradients, tf.constant(1), tf.constant(True)
    )
    found = audit(update, on_host=[len(gradients)])
    # Python reports a skipped update, in a branch of its own.
    assert [name.rpartition("/")[2] for name in found.no_kernel] == ["PyFunc"]
    assert {x.rpartition("/")[2] for x in found.downloads if x not in found.no_kernel} <= {"cond"}
