"""The arguments of `DistributedOptimizer`, checked."""

from __future__ import annotations

from typing import NamedTuple

import tensorflow as tf

from hvd_rasa.cluster.job import current_job
from hvd_rasa.data_parallel.sharded_update.keras_adam import refuse_with_shards
from hvd_rasa.data_parallel.update import Hook
from hvd_rasa.util.arguments import invalid, whole_number

COMPRESSIONS = {"none": None, "float16": tf.float16, "bfloat16": tf.bfloat16}


class AdamSettings(NamedTuple):
    rate: float
    beta_1: float
    beta_2: float
    epsilon: float
    updates: int


class Options(NamedTuple):
    backward_passes_per_step: int
    compression: str
    after_reduction: Hook | None
    jit_compile: bool
    sparse_rows: bool
    shard_update: bool

    def comparable(self) -> dict[str, object]:
        """What must be equal on all ranks."""
        return {**self._asdict(), "after_reduction": "given" if self.after_reduction else None}


def checked_compression(compression: str | None) -> str:
    if compression is None:
        return current_job().settings.compression
    if not isinstance(compression, str) or compression not in COMPRESSIONS:
        raise invalid("compression", compression, f"one of {', '.join(COMPRESSIONS)}")
    return compression


def checked_options(
    passes: int, compression: str | None, after_reduction: Hook | None, *switches: bool
) -> Options:
    passes = whole_number("backward_passes_per_step", passes, 1)
    compression = checked_compression(compression)
    if after_reduction is not None and not callable(after_reduction):
        raise invalid("after_reduction", after_reduction, "a function of (gradients, variables)")
    options = Options(passes, compression, after_reduction, *switches)
    for name in ("jit_compile", "sparse_rows", "shard_update"):
        if not isinstance(getattr(options, name), bool):
            raise invalid(name, getattr(options, name), "True or False")
    if options.shard_update:
        for name in ("after_reduction", "jit_compile"):
            if getattr(options, name):
                raise refuse_with_shards(name)
        if compression == "float16":
            raise refuse_with_shards('compression="float16"')
    return options
