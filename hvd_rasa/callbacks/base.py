"""The base of our callbacks."""

from __future__ import annotations

from typing import Any, Dict, Optional

from hvd_rasa.compat.version import keras

Logs = Optional[Dict[str, object]]


class Callback(keras.callbacks.Callback):
    def __init__(self) -> None:
        super().__init__()
        # Spares Keras 2 from converting the logs after every batch.
        self._supports_tf_logs = True


def pipeline_of(model: keras.Model) -> Any:
    """What runs the pipeline, if a callback's model is one of its stages."""
    return vars(model).get("pipeline_runner")
