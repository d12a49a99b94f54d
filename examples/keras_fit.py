"""`model.fit` on any number of ranks: horovodrun -np 2 python examples/keras_fit.py

The numbered lines are all that a script for one process has to change.
"""

import tensorflow as tf
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import hvd_rasa

hvd_rasa.init()  # 1. Join the job.

keras = tf.keras
images, labels = load_digits(return_X_y=True)
x, test_x, y, test_y = train_test_split(images / 16, labels, test_size=0.2, random_state=0)

model = keras.Sequential(
    [keras.Input([64]), keras.layers.Dense(128, "relu"), keras.layers.Dense(10, "softmax")]
)
optimizer = hvd_rasa.DistributedOptimizer(keras.optimizers.Adam(0.01))  # 2. Share gradients.
model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
history = model.fit(
    hvd_rasa.shard((x, y), global_batch_size=64),  # 3. Take this rank's share.
    validation_data=hvd_rasa.shard((test_x, test_y), global_batch_size=256),
    epochs=8,
    callbacks=[hvd_rasa.callbacks.Progress()],
)

if hvd_rasa.rank() == 0:  # 4. Write from one rank.
    model.save_weights("digits.weights.h5")
    print(f"test accuracy {history.history['val_accuracy'][-1]:.4f}")
