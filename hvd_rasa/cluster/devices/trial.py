"""Tries on a device what training needs of it. On a GPU, each trial needs other CUDA libraries."""

from __future__ import annotations

import sys
from types import ModuleType

import numpy as np
import tensorflow as tf

from hvd_rasa.cluster.devices.gpus import INSTALL_ADVICE


def _multiply(ones: tf.Tensor) -> tf.Tensor:
    return tf.matmul(ones, ones) / 8


def _convolve(ones: tf.Tensor) -> tf.Tensor:
    image = tf.reshape(ones, [1, 4, 4, 4])
    return tf.nn.conv2d(image, tf.reshape(ones, [2, 2, 4, 4]), 1, "VALID") / 16


def _compile(ones: tf.Tensor) -> tf.Tensor:
    """XLA takes sines and cosines from libdevice, and assembles with ptxas."""
    return tf.function(lambda x: tf.sin(x) ** 2 + tf.cos(x) ** 2, jit_compile=True)(ones)


# Each takes a square of ones, and should give ones.
TRIALS = {"a matrix product": _multiply, "a convolution": _convolve, "an XLA compilation": _compile}


def device_faults(kind: str) -> dict[str, str]:
    """Maps each trial that fails on the first "CPU" or "GPU" to a sentence that says how."""
    faults = {}
    for name, trial in TRIALS.items():
        try:
            with tf.device(f"/{kind}:0"):
                result = trial(tf.ones([8, 8]))
            if not result.device.endswith(f"{kind}:0"):
                faults[name] = f"{name} ran on {result.device}, and not on the {kind}."
            elif not np.allclose(result, 1, atol=1e-3):
                faults[name] = f"{name} gave a wrong result on the {kind}."
        except (tf.errors.OpError, RuntimeError) as error:
            faults[name] = f"{name} failed on the {kind}: {' '.join(str(error).split())[:400]}"
    return faults


def allreduce_fault(hvd: ModuleType, kind: str) -> str | None:
    """A collective. NCCL loads its kernels and chooses its links only in its first call."""
    advice = " NCCL_DEBUG=INFO shows why." if kind == "GPU" else ""
    try:
        with tf.device(f"/{kind}:0"):
            total = hvd.allreduce(tf.fill([1024], hvd.rank() + 1.0), op=hvd.Sum).numpy()
    except tf.errors.OpError as error:
        return f"a Horovod allreduce failed on the {kind} ({error.message}).{advice}"
    is_right = (total == hvd.size() * (hvd.size() + 1) / 2).all()
    return None if is_right else f"a Horovod allreduce gave a wrong result on the {kind}.{advice}"


def _gpu_fault() -> str | None:
    if not tf.test.is_built_with_cuda():
        return f"this TensorFlow was built without CUDA. {INSTALL_ADVICE}"
    if not tf.config.list_physical_devices("GPU"):
        return "it finds no GPU."
    return next(iter(device_faults("GPU").values()), None)


if __name__ == "__main__":
    fault = _gpu_fault()
    print(fault or "")
    sys.exit(1 if fault else 0)
