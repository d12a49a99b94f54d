import numpy as np
import tensorflow as tf
from keras.engine.data_adapter import DataHandler
from rasa.utils.tensorflow.data_generator import RasaBatchDataGenerator
from rasa.utils.tensorflow.model_data import FeatureArray, RasaModelData

from hvd_rasa.frameworks.rasa.commands.patches import training_patches
from hvd_rasa.util.patching import installed


def test_fit_starts_no_tuning_thread_that_an_exit_would_wait_for():
    data = RasaModelData(data={"text": {"sentence": [FeatureArray(np.ones((4, 1, 2)), 3)]}})
    model = tf.keras.Sequential([tf.keras.layers.Dense(1, input_shape=[1, 2])])
    with installed(training_patches()):
        handler = DataHandler(RasaBatchDataGenerator(data, batch_size=2), model=model)
    assert handler._dataset.options().autotune.enabled is False
    assert len(list(handler._dataset)) == 2
