"""What a Rasa model's callbacks gain: early stopping, and a TensorBoard that does far less work.

TensorFlow counts a histogram by writing out thirty doubles for each weight, and compresses each
picture as well as it can.
"""

from __future__ import annotations

import statistics

import numpy as np
import tensorflow as tf
from rasa.utils.tensorflow.callback import RasaModelCheckpoint
from tensorboard.plugins.histogram import metadata as histograms
from tensorboard.plugins.histogram.summary_v2 import DEFAULT_BUCKET_COUNT
from tensorboard.plugins.image import metadata as images

from hvd_rasa.cluster.job import current_job
from hvd_rasa.compat import keras
from hvd_rasa.frameworks.rasa import Stock
from hvd_rasa.frameworks.rasa.fit.task import Call
from hvd_rasa.util.console import counted, logger
from hvd_rasa.util.patching import Patch, installed


class KeepBest(keras.callbacks.Callback):
    """Its attributes have the names of Keras's `EarlyStopping`, so snapshots hold them."""

    def __init__(self, name: str, patience: int) -> None:
        super().__init__()
        self._name, self._patience = name, patience
        self.best: list[float] = []
        self.best_epoch, self.wait = 0, 0
        self.best_weights: list[np.ndarray] = []

    def on_epoch_end(self, epoch: int, logs: dict[str, float]) -> None:
        # Rasa's loss begins to rise long before its accuracy falls, so it only settles ties.
        validated = {key: float(x) for key, x in logs.items() if key.startswith("val_")}
        scores = [x for key, x in validated.items() if key.endswith(("_acc", "_f1"))]
        score = [statistics.fmean(scores or [0]), -validated["val_t_loss"]]
        if score > list(self.best):
            self.best, self.best_epoch, self.wait = score, epoch, 0
            self.best_weights = self.model.get_weights()
            return
        self.wait += 1
        if self.wait >= self._patience:
            waited = counted(self._patience, "epoch")
            logger.info(f"{self._name} stops at epoch {epoch + 1}, after {waited} with no gain")
            self.model.stop_training = True

    def on_train_end(self, logs: object = None) -> None:
        if self.best_weights:
            self.model.set_weights(self.best_weights)
            logger.info(
                f"{self._name} keeps the weights of epoch {self.best_epoch + 1}, whose validation "
                f"score was {self.best[0]:.3f}"
            )


def with_early_stopping(name: str, call: Call) -> Call:
    """Changes the arguments of `fit`, if the setting asks for it."""
    (args, kwargs), patience = call, current_job().settings.patience
    if not patience:
        return call
    if kwargs.get("validation_data") is None:
        logger.warning(
            f"{name} cannot stop early, since it has no validation data. Give it some with "
            "HVD_RASA_VALIDATION_FILE, or with `evaluate_on_number_of_examples` in the config."
        )
        return call
    given = kwargs.get("callbacks")
    # Rasa's checkpoint would put its own choice of weights in the archive.
    kept = (
        [x for x in given if type(x) is not RasaModelCheckpoint] if isinstance(given, list) else []
    )
    return args, {**kwargs, "validation_freq": 1, "callbacks": [*kept, KeepBest(name, patience)]}


def log_weights(stock: Stock, board: tf.keras.callbacks.TensorBoard, epoch: int) -> None:
    """Wraps `TensorBoard._log_weights`."""
    summary = tf.compat.v2.summary
    with installed([Patch(summary, "histogram", _histogram), Patch(summary, "image", _image)]):
        stock(board, epoch)


def _histogram(stock: Stock, name: str, data: tf.Variable, step: int) -> None:
    values = np.array(data, np.float64).ravel()
    low, high = values.min(initial=np.inf), values.max(initial=-np.inf)
    if not 0 < high - low < np.inf:
        stock(name, data, step=step)
        return
    values -= low
    values /= (high - low) / DEFAULT_BUCKET_COUNT
    counts = np.bincount(values.astype(np.intp), minlength=DEFAULT_BUCKET_COUNT + 1)
    counts[-2] += counts[-1]  # The last bucket includes its upper edge.
    edges = np.linspace(low, high, DEFAULT_BUCKET_COUNT + 1)
    buckets = np.stack([edges[:-1], edges[1:], counts[:-1]], axis=1)
    tf.summary.write(name, buckets, step, histograms.create_summary_metadata(None, None))


def _image(stock: Stock, name: str, data: tf.Tensor, step: int) -> None:
    if data.shape[0] != 1:
        stock(name, data, step=step)
        return
    pixels = tf.image.convert_image_dtype(data[0], tf.uint8, saturate=True)
    height, width, _ = pixels.shape
    picture = [str(width), str(height), tf.image.encode_png(pixels, compression=1).numpy()]
    tf.summary.write(name, tf.constant(picture), step, images.create_summary_metadata(None, None))
