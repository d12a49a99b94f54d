"""Parallel training on Horovod. See `keras.md`, `horovod.md` and `pipelines.md` in `docs/`."""

from __future__ import annotations

import importlib
from typing import Any

# Imported on first use, so that `import hvd_rasa` loads neither TensorFlow nor MPI.
_HOMES = {
    "DistributedOptimizer": "keras_fit.public",
    "HvdRasaError": "errors",
    "LARS": "optimizers.lars",
    "Pipeline": "pipeline.model",
    "PolynomialDecayWithWarmup": "optimizers.schedules",
    "SyncBatchNormalization": "data_parallel.batch_norm",
    "broadcast": "data_parallel.agreement.broadcasting",
    "init": "cluster.ranks",
    "load_speech_model": "frameworks.asr.saving",
    "local_rank": "cluster.ranks",
    "rank": "cluster.ranks",
    "shard": "keras_fit.public",
    "size": "cluster.ranks",
    "train": "frameworks.rasa.commands.calls",
    "weighted": "data_parallel.weighting",
    # For scripts that were written for Horovod.
    **dict.fromkeys(
        ["Average", "Compression", "Max", "Min", "Product", "Sum"],
        "data_parallel.options",
    ),
    **dict.fromkeys(
        ["allgather", "allgather_object", "allreduce", "broadcast_object", "broadcast_variables"],
        "data_parallel.collectives",
    ),
    "DistributedGradientTape": "data_parallel.tape",
    "load_model": "keras_fit.public",
    **dict.fromkeys(
        ["cross_rank", "cross_size", "is_initialized", "local_size", "shutdown"], "cluster.ranks"
    ),
}

__all__ = [*_HOMES, "callbacks"]


def __getattr__(name: str) -> Any:
    if name == "callbacks":
        return importlib.import_module(f"{__name__}.callbacks")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted(__all__)
