"""TensorBoard shows the same histograms and pictures of the weights as in stock."""

import numpy as np
import tensorflow as tf
from tensorflow.python.summary.summary_iterator import summary_iterator

from hvd_rasa.frameworks.rasa.fit import callbacks


def shown(model, folder, log_weights):
    board = tf.keras.callbacks.TensorBoard(folder, write_images=True)
    board.set_model(model)
    log_weights(board, 10)
    (events,) = (folder / "train").glob("events.*")
    found = {}
    for event in summary_iterator(str(events)):
        for value in (x for x in event.summary.value if x.tag != "keras"):
            numbers = tf.make_ndarray(value.tensor)
            if value.tag.endswith("image"):
                width, height, png = numbers
                numbers = tf.image.decode_png(png).numpy().reshape(int(height), int(width))
            found[value.tag, event.step, value.metadata.SerializeToString()] = numbers
    return found


def test_histograms_and_pictures_are_stocks(tmp_path, monkeypatch):
    model = tf.keras.Sequential([tf.keras.layers.Dense(70, input_shape=[300], name="a.b")])
    model.weights[0].assign(np.random.RandomState(0).randn(300, 70))  # The bias is all zeros.
    stock = tf.keras.callbacks.TensorBoard._log_weights
    expected = shown(model, tmp_path / "stock", stock)
    monkeypatch.setattr(tf.compat.v2, "one_hot", None)  # With which TensorFlow would count.
    found = shown(model, tmp_path / "ours", lambda *call: callbacks.log_weights(stock, *call))
    assert found.keys() == expected.keys() and len(found) == 4
    for key, numbers in expected.items():
        np.testing.assert_allclose(found[key], numbers, atol=1e-12)
