"""Each rank of a launch runs this with pytest: see test_launches.py."""

import keras
import numpy as np
import pytest

import hvd_rasa
from hvd_rasa.cluster.ranks import world
from hvd_rasa.frameworks.asr.fit.epochs import SpeechTrainer
from hvd_rasa.frameworks.asr.fit.updater import _key
from hvd_rasa.frameworks.asr.project import load_callbacks
from hvd_rasa.frameworks.asr.step import stock_layers
from hvd_rasa.loop.epochs import EpochLoop
from tests.frameworks.asr.projects import make_project
from tests.frameworks.asr.updates import Training, assert_close


@pytest.mark.parametrize("head", ["ctc", "transducer"])
@pytest.mark.parametrize("xla", [False, True], ids=["graph", "xla"])
def test_update_with_accumulation_and_micro_batches_is_stocks(here, head, xla):
    """The short batch leaves filler rows, and on several ranks one with no clip."""
    whole = 3 * hvd_rasa.size()
    make_project(here, head, clips=whole + 1)
    training = Training("--bs", 3, "--ga-steps", 2, "--jit-compile", xla, frozen=True, rows=2)
    assert sorted(training.check_against_stock()) == [1, whole]


@pytest.mark.parametrize("xla", [False, True], ids=["graph", "xla"])
def test_synchronised_batch_norm_sees_the_whole_batch(here, xla):
    whole = 2 * hvd_rasa.size()
    make_project(here, clips=whole + max(1, hvd_rasa.size() - 1))
    training = Training("--jit-compile", xla)
    sizes = [training.check_against_stock(step)[0] for step in (0, 1)]
    assert max(sizes) == whole > min(sizes)


def test_layers_that_share_a_trace_keep_their_own_weights_and_statistics(here, monkeypatch):
    monkeypatch.setattr(stock_layers, "_MOST_INLINED", 0)
    make_project(here, "contextnet", clips=2 * hvd_rasa.size() - 1)
    Training().check_against_stock()


def test_a_loss_that_is_not_finite_skips_the_update_everywhere(here, capfd):
    make_project(here, clips=4 * hvd_rasa.size())
    training = Training("--ga-steps", 2)
    (poisoned,) = training.steps()
    part, batch = poisoned[-1]
    last = hvd_rasa.size() - 1
    if hvd_rasa.rank() == last:
        batch.audio[0, 100] = np.nan
    path = world().broadcast("testing", training.corpus.clips[part.clips[0]].path, last)
    before = training.model.get_weights()

    assert training.updater.update(poisoned, (0, 0)).clips == 0
    np.testing.assert_equal(training.model.get_weights(), before)
    if hvd_rasa.rank() == 0:
        (warning,) = [x for x in capfd.readouterr().err.splitlines() if "skipped an update" in x]
        assert path in warning and warning.count(".wav") == 1
    training.check_against_stock()  # Nothing is left of the skipped update's first micro-batch.
    for _ in range(4):
        training.updater.update(poisoned, (0, 0))
    with pytest.raises(hvd_rasa.HvdRasaError, match=f"5 updates in a row.*{path}"):
        training.updater.update(poisoned, (0, 0))
    assert int(training.model.optimizer.iterations) == 1


def test_noise_is_the_same_on_all_ranks_and_dropout_is_not(here):
    masks = {"feature_augment": {"time_masking": {"p_upperbound": 0.5}, "freq_masking": {}}}
    options = {"encoder_dropout": 0.3}
    options["speech_config"] = {"num_feature_bins": 12, "augmentation_config": masks}
    noise = {"gwn_config": {"encoder_step": 1, "encoder_stddev": 0.5}}
    noise["gradn_config"] = {"step": 2, "stddev": 1000}
    make_project(here, options=options, **noise)
    training = Training(frozen=True)
    model, updater = training.model, training.updater
    step = world().broadcast("testing", training.steps()[0])
    model.optimizer.learning_rate, before = 0.0, model.get_weights()

    def own_loss(position):
        return float(updater.program.run(step[0][1], np.array(position)).loss)

    assert own_loss([1, 2]) == own_loss([1, 2]) != own_loss([1, 3])
    losses = [updater.update(step, (0, 0)).mean for _ in range(2)]
    assert abs(losses[1] / losses[0] - 1) > 0.01  # The second update had noisy weights,
    np.testing.assert_equal(model.get_weights(), before)  # and the noise is gone again.

    model.optimizer.learning_rate = 1.0
    updater.update(step, (0, 0))
    change = np.hstack([(x - y).ravel() for x, y in zip(model.get_weights(), before)])
    assert np.std(change[change != 0]) == pytest.approx(1000, rel=0.1)
    assert_close(world().allgather("testing", change), [change] * hvd_rasa.size())
    assert len({tuple(key) for key in world().allgather("testing", _key(0, 0))}) == hvd_rasa.size()


def test_weights_that_a_callback_changes_in_mid_epoch_reach_all_ranks(here):
    class Halve(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.set_weights([weight / 2 for weight in self.model.get_weights()])

        def get_config(self):
            return {}

        @classmethod
        def from_config(cls, config):
            return cls()

    keras.saving.register_keras_serializable("tests")(Halve)
    given = [{"class_name": "tests>Halve", "config": {}}]
    make_project(here, "jasper", clips=4 * hvd_rasa.size(), callbacks=given)
    training = Training(frozen=True)
    model, before = training.model, training.model.get_weights()
    model.optimizer.learning_rate = 0.0
    corpora, plans = {"training": training.corpus}, {"training": training.plan}
    epochs = SpeechTrainer(training.project, training.updater, corpora, plans)
    EpochLoop(world(), epochs, epochs.make_hooks(load_callbacks(training.project)), range(1)).run()
    np.testing.assert_equal(model.get_weights(), [weight / 4 for weight in before])
