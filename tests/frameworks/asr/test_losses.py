import numpy as np
import pytest
import tensorflow as tf
from tensorflow_asr.losses.ctc_loss import CtcLoss
from tensorflow_asr.losses.rnnt_loss import RnntLoss
from tensorflow_asr.schemas import TrainLabel, TrainOutput

from hvd_rasa.frameworks.asr.step.losses import clip_losses


def losses_and_gradient(function, targets, logits, frames):
    with tf.GradientTape() as tape:
        tape.watch(logits)
        losses = function(targets, TrainOutput(logits, frames))
        total = losses * tf.range(1.0, len(frames) + 1) / len(frames)
    return losses, tape.gradient(total, logits)


@pytest.mark.parametrize("scale", [1, 12])
@pytest.mark.parametrize("stock", [CtcLoss(), RnntLoss(0)], ids=["ctc", "transducer"])
def test_loss_and_gradient_are_stocks(stock, scale):
    random = np.random.default_rng(scale)
    lengths, frames = tf.constant([6, 1, 3, 1]), tf.constant([14, 1, 9, 14])
    labels = random.integers(1, 4, (4, 6)) * tf.sequence_mask(lengths).numpy()
    targets = TrainLabel(tf.constant(labels, tf.int32), lengths)
    shape = (4, 14, 7, 5) if isinstance(stock, RnntLoss) else (4, 14, 5)
    logits = tf.constant(random.normal(0, scale, shape), tf.float32)
    fast = clip_losses(stock, on_cpu_without_xla=True)
    assert fast != stock.call
    ours, stocks = (losses_and_gradient(f, targets, logits, frames) for f in (fast, stock.call))
    np.testing.assert_allclose(ours[0], stocks[0], rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(ours[1], stocks[1], atol=1e-4)
