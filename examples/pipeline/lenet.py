"""Trains LeNet on scikit-learn's digits, with one stage on each rank.

horovodrun -np 2 python examples/pipeline/lenet.py
"""

import tensorflow as tf
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import hvd_rasa

keras = tf.keras
hvd_rasa.init()
keras.utils.set_random_seed(0)

digits = load_digits()
x, test_x, y, test_y = train_test_split(
    digits.images[..., None] / 16, digits.target, random_state=0
)
layers = [
    keras.layers.Conv2D(6, 5, padding="same", activation="relu"),
    keras.layers.MaxPooling2D(),
    keras.layers.Conv2D(16, 5, padding="same", activation="relu"),
    keras.layers.MaxPooling2D(),
    keras.layers.Flatten(),
    keras.layers.Dense(120, activation="relu"),
    keras.layers.Dense(84, activation="relu"),
    keras.layers.Dense(10),
]
pipeline = hvd_rasa.Pipeline(layers, micro_batches=4)
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
epochs, batch_size = 20, 64
rate = keras.optimizers.schedules.CosineDecay(5e-3, epochs * len(x) // batch_size)
pipeline.compile(keras.optimizers.Adam(rate), loss, metrics=["accuracy"])
pipeline.fit(x, y, batch_size, epochs)
scores = pipeline.evaluate(test_x, test_y, batch_size=256)
if hvd_rasa.rank() == 0:
    print(f"test accuracy {scores['accuracy']:.4f}")
