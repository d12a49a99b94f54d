"""Wide filters give Keras's results, and none of them takes one of oneDNN's reference kernels."""

import re
import sys

import pytest

from tests.ranks import run

pytestmark = [pytest.mark.slow, pytest.mark.one_stack]
SCRIPT = """
import numpy as np, tensorflow as tf
import hvd_rasa
from hvd_rasa.compat import keras

layers = keras.layers
CASES = [
    (layers.Conv2D(8, (11, 21), (1, 2), "same"), (20, 41, 16)),
    (layers.Conv2D(8, (11, 41), 2), (20, 60, 1)),
    (layers.Conv2D(8, (2, 16), padding="same", dilation_rate=2), (9, 40, 16)),
    (layers.Conv1D(8, 129, padding="causal"), (300, 16)),
    (layers.Conv1D(8, 400, 20, "same"), (57, 4)),
    (layers.Conv3D(8, (3, 3, 15), padding="same"), (4, 4, 20, 4)),
    (layers.SeparableConv2D(8, 31, padding="same"), (32, 32, 8)),
    (layers.Conv2DTranspose(8, (15, 31), 2, "same"), (12, 13, 8)),
    (layers.Conv1DTranspose(8, 70, 3), (12, 8)),
    (layers.Conv2D(16, 14, padding="same"), (40, 40, 16)),
    (layers.Conv2D(16, (41, 11), padding="same"), (60, 30, 16)),
    (layers.Conv2D(16, 9), (36, 36, 64)),
    # These are left as they are: two that are just within the limit, and a tall one.
    (layers.Conv1D(16, 28, padding="same"), (4000, 16)),
    (layers.DepthwiseConv2D((7, 31), padding="same"), (64, 64, 8)),
    (layers.Conv2D(16, (41, 5), padding="same"), (60, 30, 16)),
]


def results(layer, inputs):
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        outputs = layer(inputs)
        loss = tf.reduce_sum(tf.sin(outputs))
    return [outputs, *tape.gradient(loss, [inputs, *layer.trainable_weights])]


cases = [(layer, tf.random.stateless_normal([1, *shape], [1, 2])) for layer, shape in CASES]
stocks = [results(*case) for case in cases]
print("from here on", flush=True)
hvd_rasa.init()
for (layer, inputs), stock in zip(cases, stocks):
    any_size = tf.TensorSpec([None] * (inputs.ndim - 1) + [inputs.shape[-1]])
    traced = tf.function(lambda inputs: results(layer, inputs), [any_size])
    for ours, theirs in zip([*results(layer, inputs), *traced(inputs)], stock * 2):
        np.testing.assert_allclose(ours, theirs, atol=1e-4 * np.abs(theirs).max())
"""


@pytest.mark.parametrize("instructions", ["ALL", pytest.param("AVX2", marks=pytest.mark.thorough)])
def test_wide_filters(tmp_path, instructions):
    (tmp_path / "script.py").write_text(SCRIPT)
    variables = {"ONEDNN_VERBOSE": 1, "TF_ENABLE_ONEDNN_OPTS": 1, "TF_NUM_INTRAOP_THREADS": 1}
    variables["ONEDNN_MAX_CPU_ISA"] = instructions
    done = run([sys.executable, "script.py"], tmp_path, HVD_RASA_THREADS=1, **variables)
    parts = done.succeeded().output.split("from here on")
    before, after = (re.findall(r"convolution,(\w+)", part) for part in parts)
    assert "ref" in before and after and "ref" not in after
