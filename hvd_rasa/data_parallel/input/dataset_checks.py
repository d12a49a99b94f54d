"""Refuses a `tf.data.Dataset` whose shares would not be disjoint and complete."""

from __future__ import annotations

from typing import Iterator

import tensorflow as tf

from hvd_rasa import keras_compat
from hvd_rasa.errors import HvdRasaError

_REGROUPING = ("Unbatch", "FlatMap", "Interleave", "Window")


def stages_of(dataset: tf.data.Dataset) -> Iterator[tf.data.Dataset]:
    """The dataset itself, and then all that it is made from."""
    yield dataset
    for source in keras_compat.inputs_of(dataset):
        yield from stages_of(source)


def shuffle_seeds(dataset: tf.data.Dataset, kind: str = "Shuffle") -> list[tuple[int, int]]:
    """(0, 0) means no seed."""
    stages = (stage for stage in stages_of(dataset) if kind in type(stage).__name__)
    return [keras_compat.seeds_of(stage) for stage in stages]


def require_fixed_order(dataset: tf.data.Dataset) -> None:
    """Each rank keeps its own places of a global batch, so all must read the same order."""
    if (0, 0) in shuffle_seeds(dataset) + shuffle_seeds(dataset, "Random"):
        raise HvdRasaError(
            "The dataset is shuffled without a seed, so ranks would read it in different "
            "orders. Leave shuffling to shard(), give list_files shuffle=False, and give "
            "sample_from_datasets a seed."
        )
    is_parallel = any("Parallel" in type(stage).__name__ for stage in stages_of(dataset))
    if (is_parallel and dataset.options().deterministic is False) or any(
        map(keras_compat.is_unordered, stages_of(dataset))
    ):
        raise HvdRasaError(
            "The dataset has deterministic=False, so ranks would read it in different orders, and "
            "examples would be doubled or lost. Remove that, or apply it after shard()."
        )


def may_reorder(dataset: tf.data.Dataset) -> bool:
    """Whether code that `require_fixed_order` cannot see into chooses or orders its examples."""
    names = [type(stage).__name__ for stage in stages_of(dataset)]
    return any(kind in name for name in names for kind in (*_REGROUPING, "Filter", "Generator"))


def require_unbatched(dataset: tf.data.Dataset) -> None:
    if _is_batched(dataset):
        raise HvdRasaError(
            "shard() makes the batches, but this dataset is batched already. Remove its batch(), "
            "or add unbatch(). If each batch is meant to be one example, add "
            "flat_map(lambda *x: tf.data.Dataset.from_tensors(x))."
        )


def _is_batched(dataset: tf.data.Dataset) -> bool:
    kind, sources = type(dataset).__name__, keras_compat.inputs_of(dataset)
    if any(name in kind for name in _REGROUPING):
        return False
    if "batch" not in kind.lower():
        return any(map(_is_batched, sources))
    # `batch` also cuts a stream of tokens, or one series of vectors, into sequences.
    members = tf.nest.flatten(sources[0].element_spec)
    is_stream = all(spec.shape.rank == 0 for spec in members)
    has_fixed_length = tf.nest.flatten(dataset.element_spec)[0].shape[:1].is_fully_defined()
    if len(members) == 1:
        return not (is_stream or (has_fixed_length and members[0].shape.rank == 1))
    return not (is_stream and has_fixed_length)
