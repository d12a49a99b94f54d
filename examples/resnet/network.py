"""ResNet v1.5: the 50-layer network for ImageNet, and a 14-layer one for small images."""

from __future__ import annotations

from typing import Any, Sequence

import tensorflow as tf

keras = tf.keras

# The width and the number of blocks of each stage.
STAGES = {
    "small": [(16, 2), (32, 2), (64, 2)],
    "resnet50": [(64, 3), (128, 4), (256, 6), (512, 3)],
}


def resnet(name: str, shape: Sequence[int], classes: int) -> Any:
    """Gives logits."""
    deep = name == "resnet50"
    images = keras.Input(shape)
    if deep:
        x = keras.layers.ReLU()(_convolve(images, 64, 7, stride=2))
        x = keras.layers.MaxPooling2D(3, 2, "same")(x)
    else:
        x = keras.layers.ReLU()(_convolve(images, 16, 3))
    for stage, (width, blocks) in enumerate(STAGES[name]):
        for block in range(blocks):
            x = _block(x, width, 2 if stage and not block else 1, bottleneck=deep)
    x = keras.layers.GlobalAveragePooling2D()(x)
    return keras.Model(images, keras.layers.Dense(classes)(x), name=name)


def _block(x: Any, width: int, stride: int, bottleneck: bool) -> Any:
    branch = keras.layers.ReLU()(_convolve(x, width, 1)) if bottleneck else x
    branch = keras.layers.ReLU()(_convolve(branch, width, 3, stride))
    branch = _convolve(branch, 4 * width, 1) if bottleneck else _convolve(branch, width, 3)
    if stride > 1 or x.shape[-1] != branch.shape[-1]:
        x = _convolve(x, branch.shape[-1], 1, stride)
    return keras.layers.ReLU()(keras.layers.Add()([x, branch]))


def _convolve(x: Any, width: int, size: int, stride: int = 1) -> Any:
    options = {"use_bias": False, "kernel_initializer": "he_normal"}
    x = keras.layers.Conv2D(width, size, stride, "same", **options)(x)
    return keras.layers.BatchNormalization(momentum=0.9, epsilon=1e-5)(x)
