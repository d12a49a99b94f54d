"""The models behind the stored files. Changing them would make those files another job's."""

import numpy as np
import tensorflow as tf

import hvd_rasa

keras = tf.keras
X = np.random.default_rng(0).normal(size=(40, 3)).astype("f")
Y = X[:, :2] * X[:, 1:]


def layers():
    return [keras.layers.Dense(4, "tanh"), keras.layers.Dense(2)]


def resumable_fit(folder, *more):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input([3]), *layers()])
    model.compile(hvd_rasa.DistributedOptimizer(keras.optimizers.Adam(0.05, name="adam"), 2), "mse")
    plateau = keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=2, min_delta=10)
    given = [hvd_rasa.callbacks.Snapshots(folder, 1e-9), plateau, *more]
    model.fit(hvd_rasa.shard((X, Y), 8, 2), epochs=4, callbacks=given, verbose=0)
    return model


def pipeline():
    made = hvd_rasa.Pipeline(layers(), 2)
    made.compile(keras.optimizers.Adam(0.05), "mse")
    return made
