"""Models, tokenizers and flags, in this process."""

import os

import jiwer
import keras
import numpy as np
import pytest
import sentencepiece
import soundfile
import tensorflow as tf
from tensorflow_asr.configs import Config
from tensorflow_asr.models.transducer.conformer import Conformer
from tensorflow_asr.schemas import TrainInput, TrainLabel
from tensorflow_asr.utils import data_util, env_util, keras_util

import hvd_rasa
from examples.speech.make_clips import WORDS
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.frameworks.asr.command import import_framework
from hvd_rasa.frameworks.asr.data.audio import decode_file
from hvd_rasa.frameworks.asr.fit.epochs import Validation
from hvd_rasa.frameworks.asr.flags import read_flags, read_save_flags
from hvd_rasa.frameworks.asr.project import load_pretrained, load_project
from hvd_rasa.frameworks.asr.saving import save
from hvd_rasa.frameworks.asr.scoring import prediction_step
from tests.frameworks.asr.projects import FLAGS, make_project
from tests.frameworks.asr.updates import Training, assert_close, scramble

pytestmark = pytest.mark.slow
ALL_FLAGS = [*FLAGS, "--dataset-type", "slice"]


def vocabulary(folder, kind):
    if kind == "wordpiece":
        (folder / "words").write_text("\n".join(["<blank>", "<unk>", *WORDS]))
        return {"type": kind, "vocabulary": "words"}
    if kind == "sentencepiece":
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(WORDS * 3), model_prefix="pieces", vocab_size=21, minloglevel=2
        )
        return {"type": kind, "vocabulary": "pieces.model"}
    return {}


@pytest.mark.parametrize(
    ("model", "tokenizer"),
    [
        ("transformer", "wordpiece"),
        ("rnnt", "sentencepiece"),
        ("deepspeech2", "characters"),
        pytest.param("jasper", "characters", marks=pytest.mark.thorough),
        pytest.param("contextnet", "characters", marks=pytest.mark.thorough),
    ],
)
def test_update_of_the_other_models_is_stocks(here, model, tokenizer):
    make_project(here, model, clips=3, decoder=vocabulary(here, tokenizer))
    training = Training("--bs", 3)
    assert training.check_against_stock() == [3]
    training.check_decoding()


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("deepspeech2", {"rnn_type": "gru", "rnn_nlayers": 2, "conv_kernels": [[5, 17]]}),
        ("deepspeech2", {"rnn_bidirectional": False, "rnn_rowconv": 2, "conv_padding": "causal"}),
        (
            "rnnt",
            {
                "encoder_nlayers": 3,
                "encoder_reduction_positions": ["post"] * 3,
                "encoder_reduction_factors": [3, 0, 2],
            },
        ),
        ("jasper", {"nsubblocks": 2, "block_channels": [128], "block_kernels": [13]}),
        (
            "transformer",
            {"encoder_mha_type": "relmha", "encoder_memory_length": 4, "encoder_chunk_size": 2},
        ),
    ],
)
def test_update_with_the_examples_options_is_stocks(here, model, options):
    make_project(here, model, clips=3, options=options)
    training = Training("--bs", 3)
    training.check_against_stock()
    training.check_decoding()


@pytest.mark.parametrize(
    "model",
    [
        "ctc",
        *(
            pytest.param(x, marks=pytest.mark.thorough)
            for x in ("transducer", "contextnet", "rnnt", "deepspeech2", "transformer")
        ),
    ],
)
def test_scoring_gives_stocks_greedy_and_beam_search(here, model):
    """The clips are of all lengths from none, and padded further, as they are with metadata."""
    make_project(here, model, clips=1, decoder={"beam_width": 2})
    model = load_project(read_flags(ALL_FLAGS)).model
    scramble(model)
    lengths = np.array([5000, 0, 1, 159, 2560], np.int32)
    audio = np.random.default_rng(0).normal(size=[5, 6000]) * (np.arange(6000) < lengths[:, None])
    labels = TrainLabel(tf.ones([5, 2], tf.int32), tf.fill([5], 2))
    data = TrainInput(tf.constant(audio, tf.float32), tf.constant(lengths), *labels), labels
    specs = tf.nest.map_structure(lambda x: tf.TensorSpec([None] * x.ndim, x.dtype), data)
    stock = tf.function(model.predict_step, [specs], autograph=False)(data)
    assert np.any(stock["tokens"]) and np.any(stock["beam_tokens"])
    ours = prediction_step(model, specs)(data)
    tf.nest.map_structure(np.testing.assert_array_equal, ours, stock)


def test_a_subclass_is_scored_by_stocks_layers(here):
    class Halving(Conformer):
        def predict_step(self, data):
            features, lengths = self.feature_extraction((data[:, :1600], tf.constant([1600])))
            return self.encoder((features, lengths))[0]

    make_project(here, "transducer", clips=1)
    model = load_project(read_flags(ALL_FLAGS)).model
    model.__class__, audio = Halving, tf.random.stateless_normal([1, 3200], [1, 2])
    ours = prediction_step(model, tf.TensorSpec([1, None]))(audio)
    assert_close([ours], [model.predict_step(audio)])


def test_filler_rows_stay_out_of_batch_norm_under_xla(here):
    make_project(here, "jasper", clips=2)
    assert Training("--bs", 5, "--jit-compile").check_against_stock() == [2]


def test_what_xla_cannot_compile_is_named_with_the_remedy(here):
    make_project(here, "jasper", clips=2)
    training = Training("--jit-compile")
    front = training.model.feature_extraction
    front.normalize_signal = lambda x: tf.strings.to_number(tf.strings.as_string(x))
    with pytest.raises(HvdRasaError, match="the operation AsString.*without --jit-compile"):
        training.updater.dry_run(training.steps()[0][0][1])


@pytest.mark.parametrize(
    "model",
    [
        "jasper",
        *(
            pytest.param(x, marks=pytest.mark.thorough)
            for x in ("contextnet", "rnnt", "transformer")
        ),
    ],
)
def test_mixed_precision_learns_through_its_overflows(here, model):
    adam = {"class_name": "Adam", "config": {"learning_rate": 0.02}}
    make_project(here, model, clips=2, optimizer_config=adam)
    try:
        training = Training("--mxp", "strict")
        (step,) = training.steps()
        losses = [training.updater.update(step, (0, n)).mean for n in range(40)]
    finally:
        keras.mixed_precision.set_global_policy("float32")
    assert training.model.compute_dtype == "float16"
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize(
    ("model", "options", "parts"),
    [
        ("ctc", {"encoder_trainable": False}, ["encoder"]),
        (
            "rnnt",
            {"prediction_trainable": False, "joint_trainable": False},
            ["predict_net", "joint_net"],
        ),
    ],
)
def test_no_tensor_of_a_frozen_part_changes(here, model, options, parts):
    make_project(here, model, clips=2, options=options)
    training = Training()
    model = training.model
    scramble(model)
    before = model.get_weights()
    training.updater.update(training.steps()[0], (0, 0))
    same = {id(x) for x, old in zip(model.weights, before) if np.array_equal(x, old)}
    assert same == {id(x) for part in parts for x in getattr(model, part).weights}
    model.trainable = False
    with pytest.raises(HvdRasaError, match="callback has changed whether .* is trainable"):
        training.updater.update(training.steps()[0], (0, 1))


def test_a_subclass_may_thaw_a_part_of_what_it_froze(here):
    @keras.saving.register_keras_serializable("tests")
    class Thawing(Conformer):
        def __init__(self, **options):
            super().__init__(**options)
            self.encoder.trainable = False
            self.encoder.linear.trainable = True

    config = make_project(here, "transducer", clips=1) / "config.yml"
    stock_name = "tensorflow_asr.models.transducer.conformer>Conformer"
    config.write_text(config.read_text().replace(stock_name, "tests>Thawing"))
    encoder = load_project(read_flags(ALL_FLAGS)).model.encoder
    assert [id(x) for x in encoder.weights if x.trainable] == list(map(id, encoder.linear.weights))
    make_project(here, "jasper", clips=1, options={"trainable": False})
    with pytest.raises(HvdRasaError, match="all of the model is frozen"):
        load_project(read_flags(ALL_FLAGS))


@pytest.mark.parametrize(
    ("tokenizer", "named"),
    [("characters", "'é', '7'"), ("sentencepiece", "'é', '7'"), ("wordpiece", "'gé', '7'")],
)
def test_text_that_would_become_the_blank_is_a_bad_clip(here, tokenizer, named):
    make_project(here, "jasper", clips=1, decoder=vocabulary(here, tokenizer))
    if tokenizer == "wordpiece":
        (here / "words").write_text("\n".join(["<unk>", *WORDS]))
    with open("train.tsv", "r+") as manifest:
        print(manifest.readlines()[1].rpartition("\t")[0], "Go gÉ 7", sep="\t", file=manifest)
    with pytest.raises(HvdRasaError, match=f"train.tsv:3: the vocabulary lacks {named}\n"):
        Training()


def test_xlas_cache_is_ignored_on_a_cpu(here, monkeypatch):
    flags = "--tf_xla_persistent_cache_directory='a b' --tf_xla_auto_jit=0"
    (here / "flags").write_text(flags)
    for given in (flags, "flags"):
        monkeypatch.setenv("TF_XLA_FLAGS", given)
        import_framework()
        assert os.environ["TF_XLA_FLAGS"] == "--tf_xla_auto_jit=0"


def test_pretrained_weights_load_where_they_fit(here):
    make_project(here, "jasper", clips=1, options={"vocab_size": 40})
    source = load_project(read_flags(ALL_FLAGS)).model
    source.set_weights([weight + 1 for weight in source.get_weights()])
    source.save_weights("source.weights.h5")
    make_project(here, "jasper", clips=1, pretrained="source.weights.h5")
    project = load_project(read_flags(ALL_FLAGS))
    load_pretrained(project)
    np.testing.assert_equal(project.model.encoder.get_weights(), source.encoder.get_weights())
    (here / "source.weights.h5").unlink()
    with pytest.raises(HvdRasaError, match="pretrained: source.weights.h5 does not exist"):
        load_pretrained(project)


@pytest.mark.parametrize(("rate", "channels"), [(16000, 1), (16000, 2), (44100, 2), (8000, 1)])
def test_samples_are_stocks(here, rate, channels):
    wave = np.random.default_rng(0).uniform(-1, 1, (rate // 4, channels))
    soundfile.write("clip.flac", wave, rate, "PCM_24")
    stock = data_util.read_raw_audio(data_util.load_and_convert_to_wav("clip.flac", 16000))
    np.testing.assert_array_equal(decode_file("clip.flac", 16000) / 32768, stock)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (FLAGS, "needs --dataset-type"),
        ([*ALL_FLAGS, "--device-type", "tpu"], "Horovod does not drive TPUs"),
        ([*ALL_FLAGS, "--bs", "0"], "--bs=0 is not valid"),
        ([*ALL_FLAGS, "--mxp", "half"], "--mxp='half' is not valid"),
    ],
)
def test_bad_flags(flags, message):
    with pytest.raises(HvdRasaError, match=message):
        read_flags(flags)


def test_flags_are_read_as_stock_reads_them():
    flags = read_flags(["a.yml", "7", "--datadir=d", "slice", "--ga_steps", "2", "--epochs", "3"])
    assert (flags.config_path, flags.modeldir, flags.dataset_type) == ("a.yml", "7", "slice")
    assert (flags.ga_steps, flags.template_values) == (2, {"epochs": 3})


@pytest.mark.parametrize("model", ["transducer", "deepspeech2"])
def test_fresh_weights_are_stocks(here, model):
    make_project(here, model, clips=1)
    ours = load_project(read_flags(ALL_FLAGS)).model
    env_util.setup_seed()
    stock = keras_util.model_from_config(Config("config.yml", repodir=".").model_config)
    stock.make(batch_size=2)
    np.testing.assert_equal(ours.get_weights(), stock.get_weights())


def test_a_subclass_with_its_own_loss_gets_the_logits(here):
    @keras.saving.register_keras_serializable("tests")
    class Cautious(Conformer):
        def tfasr_compute_loss(self, x=None, y=None, y_pred=None, **options):
            self.add_loss(tf.reduce_mean(tf.square(y_pred.logits)))
            return super().tfasr_compute_loss(x, y, y_pred, **options)

    config = make_project(here, "transducer", clips=3) / "config.yml"
    stock_name = "tensorflow_asr.models.transducer.conformer>Conformer"
    config.write_text(config.read_text().replace(stock_name, "tests>Cautious"))
    Training("--bs", 3).check_against_stock()


@pytest.mark.parametrize("head", ["ctc", "transducer"])
def test_validation_scores_what_stock_decodes(here, head, capfd):
    make_project(here, head, clips=3)
    training = Training("--bs", 3)
    model, (step,) = training.model, training.steps()
    scramble(model)
    data, stock = training.check_decoding()
    truths, guesses = (
        [x.decode() for x in model.tokenizer.detokenize(stock[name]).numpy()]
        for name in ("labels", "tokens")
    )
    assert all(guesses)
    expected = {"wer": jiwer.wer(truths, guesses), "cer": jiwer.cer(truths, guesses)}
    expected["loss"] = float(model.test_step(data)["loss"])
    validation = Validation(model, training.updater.evaluation)
    validation.add(step)
    assert validation.finish() == pytest.approx(expected, rel=1e-5)

    training.updater.evaluation._searches.clear()
    model.recognize = None
    validation.add(step)
    assert list(validation.finish()) == ["loss"] and "no error rates" in capfd.readouterr().err


def test_a_saved_model_loads_whole_or_not_at_all(here):
    make_project(here, "transducer", clips=1)
    source = load_project(read_flags(ALL_FLAGS)).model
    scramble(source)
    source.save_weights("source.weights.h5")
    save(read_save_flags(["config.yml", "out/whole.keras", "--h5", "source.weights.h5"]))
    loaded = hvd_rasa.load_speech_model("out/whole.keras")
    assert type(loaded) is type(source)
    np.testing.assert_equal(loaded.get_weights(), source.get_weights())
    with pytest.raises(TypeError, match="load_speech_model"):
        keras.saving.load_model("out/whole.keras")
    with pytest.raises(HvdRasaError, match="gone.weights.h5: it cannot be loaded"):
        save(read_save_flags(["config.yml", "other.keras", "--h5", "gone.weights.h5"]))
    with pytest.raises(HvdRasaError, match="--output='a.h5' is not valid"):
        read_save_flags(["config.yml", "a.h5"])
