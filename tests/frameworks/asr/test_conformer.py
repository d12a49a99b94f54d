"""The Conformer's own encoder against stock's, over its options."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow_asr.models.layers.feature_extraction import FeatureExtraction

from hvd_rasa.frameworks.asr.conformer.encoder import is_supported
from hvd_rasa.frameworks.asr.conformer.layers import FrameDropout
from hvd_rasa.frameworks.asr.step.front_end import first_silent_frames
from tests.frameworks.asr.projects import CONFORMER, CONVOLUTIONS, make_project
from tests.frameworks.asr.updates import Training

pytestmark = pytest.mark.slow


def subsampling(**changes):
    config = {**CONVOLUTIONS, **changes}
    return {"encoder_subsampling": {**CONFORMER["encoder_subsampling"], "config": config}}


def front(**changes):
    return {"speech_config": {"num_feature_bins": 12, **changes}}


OPTIONS = {
    "streaming": {
        "encoder_num_blocks": 2,
        "encoder_chunk_size": 2,
        "encoder_memory_length": 3,
        "encoder_mhsam_use_attention_bias": True,
        "encoder_convm_dw_norm_type": "layer",
        "encoder_interleave_relpe": False,
        **subsampling(norms=["layer", "none"], activations=["relu", "swish"]),
        **front(normalize_zscore=True),
    },
    "looking ahead": {
        "encoder_padding": "same",
        "encoder_kernel_size": 4,
        "encoder_use_attention_auto_mask": False,
        "encoder_ffm_residual_factor": 0.3,
        "encoder_mhsam_residual_factor": 0.7,
        "encoder_convm_residual_factor": 1.5,
        **subsampling(kernels=[[5, 2], [2, 4]], strides=[[3, 1], [1, 3]]),
        **front(use_librosa_like_stft=True, pad_end=False, padding=300),
    },
    "causal": {"encoder_use_attention_causal_mask": True, **front(pad_end=False)},
}
THOROUGH = pytest.mark.thorough


@pytest.mark.parametrize(
    ("name", "xla"),
    [
        ("streaming", False),
        ("looking ahead", True),
        pytest.param("streaming", True, marks=THOROUGH),
        pytest.param("looking ahead", False, marks=THOROUGH),
        pytest.param("causal", False, marks=THOROUGH),
        pytest.param("causal", True, marks=THOROUGH),
    ],
)
def test_update_is_stocks(here, name, xla):
    make_project(here, clips=12, options=OPTIONS[name])
    training = Training("--bs", 3, "--jit-compile", xla)
    assert is_supported(training.model)
    # Under XLA, the shape must have room for more frames than stock's batch has.
    room = training.plan.shape.samples
    padding = [
        part.width - batch.audio_lengths.min() if part.width < room - 1000 else 0
        for ((part, batch),) in training.steps()
    ]
    assert max(padding) > 4000  # Several output frames, for which one margin must stand.
    # In this one case, stock's own gradient differs by 8e-5 from one process to another.
    tolerance = 3e-4 if name == "looking ahead" else 1e-4
    training.check_against_stock(int(np.argmax(padding)), tolerance)
    if not xla:
        training.check_decoding()


@THOROUGH
@pytest.mark.parametrize(
    "options",
    [
        {"encoder_mha_type": "mha"},
        {"encoder_mhsam_causal": True},
        {"encoder_module_norm_position": "post"},
        {"encoder_convm_use_group_conv": True, "encoder_dmodel": 1},
        {"activity_regularizer": "l2"},
        subsampling(paddings=["same", "same"]),
    ],
)
def test_other_options_run_on_stocks_layers(here, options):
    make_project(here, "transducer", clips=3, options={**options, "encoder_num_blocks": 2})
    training = Training("--bs", 3)
    assert not is_supported(training.model)
    training.check_against_stock()


def test_dropout_is_where_stocks_is_and_as_strong(here, monkeypatch):
    def pattern(like):
        within_clip = tf.range(tf.size(like)) % (tf.size(like) // 3)
        return tf.reshape(tf.cast(within_clip % 7 > 1, tf.float32), tf.shape(like))

    def stocks(layer, inputs, training=False):
        return inputs * pattern(inputs) / (1 - layer.rate) if training and layer.rate else inputs

    monkeypatch.setattr(FrameDropout, "kept", lambda self, like: pattern(like) > 0)
    monkeypatch.setattr(keras.layers.Dropout, "call", stocks)
    make_project(here, clips=3, options={"encoder_dropout": 0.25})
    Training("--bs", 3).check_against_stock()


@pytest.mark.parametrize("xla", [False, True])
def test_draws_have_the_rate_and_are_independent(xla):
    masks = []
    for seed in ([5, 0], [6, 0], [5, 8]):
        dropout = FrameDropout(0.1, tf.constant(seed, tf.int64), xla)
        masks += [dropout.kept(tf.zeros([999, 101])).numpy().ravel() for _ in range(2)]
    np.testing.assert_allclose(np.mean(masks, 1), 0.9, atol=0.004)
    shifted = [np.roll(masks[0], by) for by in (1, 2, 4, 8, 101)]
    np.testing.assert_allclose(np.corrcoef(masks + shifted), np.eye(11), atol=0.015)


def test_no_two_dropouts_of_a_step_share_their_draws(here, monkeypatch):
    seeds, kept = [], FrameDropout.kept
    monkeypatch.setattr(
        FrameDropout, "kept", lambda x, like: seeds.append(x._seed) or kept(x, like)
    )
    make_project(here, clips=2, options={"encoder_dropout": 0.25, "encoder_num_blocks": 2})
    training = Training()
    program = training.updater.program
    tf.config.run_functions_eagerly(True)
    try:
        program.step(program.inputs_for(training.steps()[0][0][1]))
    finally:
        tf.config.run_functions_eagerly(False)
    assert len({tuple(seed.numpy()) for seed in seeds}) == len(seeds) == 1 + 2 * 6


def test_features_settle_where_the_plan_says_even_with_specaugment():
    masks = {"time_masking": {"num_masks": 9, "mask_value": "mean"}, "freq_masking": {}}
    layer = FeatureExtraction(augmentation_config={"feature_augment": masks})
    lengths = np.array([1599, 1600, 1601, 4000], np.int32)
    audio = np.random.default_rng(0).normal(size=(4, 4800)) * (np.arange(4800) < lengths[:, None])
    features, _ = layer((tf.constant(audio, tf.float32), tf.constant(lengths)), training=True)
    for clip, first in zip(features.numpy(), first_silent_frames(layer, lengths)):
        assert (clip[first:] == clip[-1]).all() and (clip[first - 2] != clip[-1]).any()
