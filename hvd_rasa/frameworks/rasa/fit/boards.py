"""The histograms and pictures of the weights that TensorBoard shows, made with far less work.

TensorFlow counts a histogram by writing out thirty doubles for each weight, and compresses each
picture as well as it can.
"""

from __future__ import annotations

import numpy as np
import tensorflow as tf
from tensorboard.plugins.histogram import metadata as histograms
from tensorboard.plugins.histogram.summary_v2 import DEFAULT_BUCKET_COUNT
from tensorboard.plugins.image import metadata as images

from hvd_rasa.frameworks.rasa import Stock
from hvd_rasa.util.patching import Patch, installed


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
