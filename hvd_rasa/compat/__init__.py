"""Every difference between Keras 2.12 and Keras 3, and the private names of theirs that we use."""

from __future__ import annotations

from typing import TYPE_CHECKING

import tensorflow as tf

if TYPE_CHECKING:
    import keras
else:
    keras = tf.keras
KERAS_3 = hasattr(keras, "ops")
