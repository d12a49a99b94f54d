"""The CRFs of all engines, against Rasa's own."""

import numpy as np
import pytest
import tensorflow as tf
from rasa.utils.tensorflow.crf import crf_decode, crf_log_likelihood

from hvd_rasa.frameworks.rasa.engines import device_crf, prediction
from hvd_rasa.kernels import crf


def problem(lengths, spread, count=5):
    random, shape = np.random.RandomState(0), (len(lengths), max(lengths))
    logits, transitions = random.randn(*shape, count) * spread, random.randn(count, count) * spread
    mask = np.arange(shape[1]) < np.array(lengths)[:, None]
    arrays = logits.astype(np.float32), random.randint(count, size=shape) * mask, mask
    return device_crf.Tagging(*map(tf.constant, (*arrays, transitions.astype(np.float32))))


def with_slopes(tagging, likelihood):
    inputs = [tagging.logits, tagging.transitions]
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        found = likelihood()
    weights = tf.range(1.0, found.shape[0] + 1)
    slopes = tape.gradient(found, inputs, weights, unconnected_gradients="zero")
    return [tf.convert_to_tensor(x) for x in (found, *slopes)]


def assert_as_stock(ours, tagging, lengths, tolerance):
    logits, tags, _, transitions = tagging
    stock = with_slopes(tagging, lambda: crf_log_likelihood(logits, tags, lengths, transitions)[0])
    for found, expected in zip(ours, stock):
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=tolerance)


@pytest.mark.parametrize("unroll", [False, True])
@pytest.mark.parametrize("spread", [0.1, 14])
@pytest.mark.parametrize("lengths", [[1, 1], [7, 0, 1, 2, 4]])
def test_likelihood_and_gradients_on_a_device(lengths, spread, unroll):
    tagging = problem(lengths, spread)
    ours = tf.function(jit_compile=unroll, autograph=False)(
        lambda: with_slopes(tagging, lambda: device_crf.log_likelihood(tagging, unroll))
    )()
    assert_as_stock(ours, tagging, lengths, 2e-4)


def test_transitions_that_would_underflow_on_a_device_give_no_update():
    tagging = problem([3], 30)
    for result in with_slopes(tagging, lambda: device_crf.log_likelihood(tagging, False)):
        assert np.isnan(result).any()


@pytest.mark.parametrize(("spread", "count"), [(0.1, 5), (4, 37), (60, 5)])
@pytest.mark.parametrize("lengths", [[1, 1], [7, 0, 1, 2, 4, 4, 3, 9]])
def test_likelihood_and_gradients_of_the_kernels(lengths, spread, count):
    """The widest spread is too wide for rescaled probabilities."""
    tagging = problem(lengths, spread, count)
    logits, tags, mask, transitions = (x.numpy() for x in tagging)
    found, backward = crf.log_likelihood(logits[mask], tags[mask], np.array(lengths), transitions)
    dlogits = np.zeros_like(logits)
    dlogits[mask], dtransitions = backward(np.arange(1, len(lengths) + 1, dtype=np.float32))
    assert_as_stock([found, dlogits, dtransitions], tagging, lengths, 2e-4 * max(spread / 4, 1))


@pytest.mark.parametrize("spread", [1, 30])
def test_best_tags_and_their_confidences(spread):
    """With the wider spread, some confidences are exactly 1."""
    lengths = np.array([7, 1, 2, 4])
    logits, _, mask, transitions = problem(lengths, spread, count=21)
    tags = crf_decode(logits, transitions, lengths)[0].numpy()
    # Stock predicts for one message at a time.
    singly = [crf_decode(x[None, :n], transitions, [n])[1][0] for x, n in zip(logits, lengths)]
    np.testing.assert_equal(
        device_crf.best_tags(logits, mask, transitions).numpy(), tags * mask.numpy()
    )
    found, scores = crf.best_tags(logits.numpy()[mask], lengths, transitions.numpy())
    np.testing.assert_equal(found, tags[mask])
    ours = prediction.confidences(scores, found, lengths, transitions.numpy())
    np.testing.assert_allclose(ours, np.concatenate(singly), rtol=1e-5)
