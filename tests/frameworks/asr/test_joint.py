"""The fused joint against stock's whole tensor of logits and stock's loss."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow_asr.losses.rnnt_loss import RnntLoss
from tensorflow_asr.models.transducer.base_transducer import TransducerJoint
from tensorflow_asr.schemas import TrainLabel, TrainOutput

from hvd_rasa.frameworks.asr.step.joint import FusedJoint, deferring_logits
from tests.frameworks.asr.updates import assert_close, scramble
from tests.gpu_audit import audit

FRAMES, LENGTHS = tf.constant([60, 1, 33, 60]), tf.constant([25, 1, 12, 2])
VOCABULARY = 11


def case(**options):
    """It has over a chunk of real nodes, and some of them are too unlikely to count."""
    random = np.random.default_rng(0)
    inputs = [tf.constant(random.normal(size=(4, n, 6)), tf.float32) for n in (60, 26)]
    labels = random.integers(1, VOCABULARY, (4, 25)) * tf.sequence_mask(LENGTHS).numpy()
    joint = TransducerJoint(VOCABULARY, 6, **options)
    joint(inputs)
    scramble(joint)
    return joint, inputs, TrainLabel(tf.constant(labels, tf.int32), LENGTHS)


def losses_and_gradients(losses_of, joint, inputs, targets, frames=FRAMES):
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        losses = losses_of(targets, TrainOutput(joint(inputs), frames))
        total = losses * [1.0, 2.0, 3.0, 0.5]
    return losses, tape.gradient(total, [*inputs, *joint.trainable_weights])


@pytest.mark.parametrize(
    ("on_cpu", "xla", "options"),
    [
        (True, False, {}),
        (False, False, {"joint_mode": "mul", "prejoint_encoder_linear": False}),
        (True, True, {"postjoint_linear": True, "activation": "relu"}),
    ],
)
def test_losses_and_gradients_are_stocks(on_cpu, xla, options):
    joint, *given = case(**options)
    stocks = losses_and_gradients(RnntLoss(0).call, joint, *given)
    with deferring_logits(joint):
        ours = losses_and_gradients(FusedJoint(joint, on_cpu, xla).losses, joint, *given)
    np.testing.assert_allclose(ours[0], stocks[0], rtol=1e-5)
    assert_close(ours[1], stocks[1])


def test_labels_whose_softmax_underflows_have_stocks_loss():
    joint, *given = case()
    joint.ffn_out.bias.assign_add(tf.one_hot(0, VOCABULARY) * 200)
    stocks, _ = losses_and_gradients(RnntLoss(0).call, joint, *given)
    with deferring_logits(joint):
        ours, _ = losses_and_gradients(FusedJoint(joint, True, False).losses, joint, *given)
    assert np.isfinite(ours).all()
    np.testing.assert_allclose(ours, stocks, rtol=1e-5)


def test_a_nan_reaches_only_its_clips_loss():
    joint, (encoded, predicted), targets = case()
    encoded = tf.tensor_scatter_nd_update(encoded, [[2, 7, 0]], [np.nan])
    with deferring_logits(joint):
        fused = FusedJoint(joint, True, False).losses
        losses, gradients = losses_and_gradients(fused, joint, [encoded, predicted], targets)
    assert np.isnan(losses).tolist() == [False, False, True, False]
    assert np.isnan(gradients[-1]).any()


def test_a_gpu_would_send_nothing_to_the_host_and_hold_no_whole_logits():
    joint, inputs, targets = case()
    fused = FusedJoint(joint, False, False).losses

    @tf.function(autograph=False)
    def step(frames, lengths, labels, inputs):
        return losses_and_gradients(fused, joint, inputs, TrainLabel(labels, lengths), frames)

    with deferring_logits(joint):
        traced = step.get_concrete_function(FRAMES, LENGTHS, targets.labels, inputs)
    found = audit(traced, on_host=[0, 1, 2])
    assert (found.no_kernel, found.downloads) == ([], [])
    shapes = [x.shape for op in traced.graph.get_operations() for x in op.outputs]
    assert [4, 60, 26] in shapes and [4, 60, 26, VOCABULARY] not in shapes
