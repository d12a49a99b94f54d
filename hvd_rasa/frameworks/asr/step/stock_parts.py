"""Tells which parts of a model are TensorFlowASR's own, and so may be computed in another way."""

from __future__ import annotations

import keras

from hvd_rasa.compat.layers import layers_of


def is_stock(layer: keras.Layer) -> bool:
    """Whether it holds nothing of the user's, no penalty on outputs, and only float32 weights."""
    return all(
        type(part).__module__.startswith(("tensorflow_asr.", "keras."))
        and part.activity_regularizer is None
        and not getattr(part, "lora_enabled", False)
        for part in layers_of(layer)
    ) and all(weight.dtype == "float32" for weight in layer.weights)


def keeps_methods(model: keras.Model, base: type, *names: str) -> bool:
    return all(getattr(type(model), name) is getattr(base, name) for name in names)
