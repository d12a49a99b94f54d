"""Which Keras this is."""

from __future__ import annotations

from typing import TYPE_CHECKING

import tensorflow as tf

if TYPE_CHECKING:
    import keras
else:
    keras = tf.keras
KERAS_3 = hasattr(keras, "ops")
