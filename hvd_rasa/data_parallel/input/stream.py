"""Shards a `tf.data.Dataset`, or files that each rank reads for itself."""

from __future__ import annotations

import os
from typing import Callable, Iterator

import numpy as np
import tensorflow as tf

from hvd_rasa.batching.plan import EpochPlan
from hvd_rasa.cluster.ranks import world
from hvd_rasa.compat.datasets import arrays_of, flat_structure, inputs_of, is_unordered, seeds_of
from hvd_rasa.compat.graphs import unconverted
from hvd_rasa.data_parallel.input.source import (
    IN_ORDER,
    Source,
    parts_dataset,
    places_in,
)
from hvd_rasa.errors import HvdRasaError, invalid
from hvd_rasa.kernels.arrays import checksum

Reader = Callable[[tf.Tensor], tf.data.Dataset]
_SHUFFLE_BUFFER = 10_000
_REGROUPING = ("Unbatch", "FlatMap", "Interleave", "Window")


class Stream(Source):
    """Every rank reads every example, and keeps its own."""

    def __init__(self, dataset: tf.data.Dataset, plan: EpochPlan, seed: int | None) -> None:
        super().__init__(plan, seed)
        self._dataset = dataset
        count = int(dataset.cardinality())
        self.examples = count if count >= 0 else None
        require_unbatched(dataset)
        if plan.ranks > 1:
            require_fixed_order(dataset)
        self._may_reorder = plan.ranks > 1 and may_reorder(dataset)
        self.fingerprint = f"shuffled with the seeds {shuffle_seeds(dataset)}"

    def contents(self) -> list[str]:
        """A digest of the arrays that the dataset is made from."""
        arrays = [x for stage in stages_of(self._dataset) for x in arrays_of(stage)]
        return [f"{checksum(array):08x}" for array in arrays]

    def batches(self, epoch: tf.Tensor) -> tf.data.Dataset:
        return self.batches_of(self._dataset, epoch)

    def batches_of(self, dataset: tf.data.Dataset, epoch: tf.Tensor) -> tf.data.Dataset:
        dataset, size = _shuffle(dataset, self.seed, epoch), self.plan.global_batch_size
        specs = tf.nest.flatten(dataset.element_spec)
        padded = all(isinstance(spec, tf.TensorSpec) for spec in specs) and not all(
            spec.shape.is_fully_defined() for spec in specs
        )
        dataset = dataset.padded_batch(size) if padded else dataset.batch(size)
        return dataset.enumerate().flat_map(
            unconverted(lambda number, batch: self._share(batch, epoch, number))
        )

    def _share(self, batch: object, epoch: tf.Tensor, number: tf.Tensor) -> tf.data.Dataset:
        def note(epoch: np.ndarray, *columns: np.ndarray) -> np.int32:
            self.note_first_batch(int(epoch), columns)
            return np.int32(0)

        columns = tf.nest.flatten(batch, expand_composites=True)
        noted = tf.cond(
            tf.equal(number, 0) & self._may_reorder,
            lambda: tf.numpy_function(note, [epoch, *columns], tf.int32),
            lambda: 0,
        )
        count = tf.shape(tf.nest.flatten(batch)[0])[0] + tf.reshape(noted, [])

        def take(positions: tf.Tensor) -> object:
            return tf.nest.map_structure(lambda column: _rows_at(column, positions), batch)

        return parts_dataset(lambda n: self.plan.step(np.zeros(n)), count).map(unconverted(take))


class Files(Source):
    """Every rank reads only its own files, and makes its share of each global batch from them.

    It keeps the same files in every epoch, since Keras takes the first epoch's length for all.
    """

    def __init__(self, paths: list[str], read: Reader, plan: EpochPlan, seed: int | None) -> None:
        super().__init__(plan, seed)
        self._read, self._own = read, _existing(paths[plan.rank :: plan.ranks])
        self.examples, self.fingerprint = None, f"{checksum(np.array(paths, object)):08x}"
        share = sum(map(len, plan.step(np.zeros(plan.global_batch_size))))
        alone = EpochPlan(0, 1, share, plan.micro_batches, consecutive=True)
        self._stream = Stream(self._own.flat_map(read), alone, seed)

    def contents(self) -> list[str]:
        return []

    def batches(self, epoch: tf.Tensor) -> tf.data.Dataset:
        examples = _shuffle(self._own, self.seed, epoch).flat_map(self._read)
        return self._stream.batches_of(examples, epoch)

    def places(self, rows: int) -> list[np.ndarray]:
        """Reads the files again, to count their examples."""
        lengths = self._own.map(lambda path: self._read(path).reduce(0, lambda n, _: n + 1))
        ranks, mine = self.plan.ranks, list(lengths.as_numpy_iterator())
        by_rank = world().allgather("counting examples", mine)
        counts = [by_rank[n % ranks][n // ranks] for n in range(sum(map(len, by_rank)))]
        own = np.flatnonzero(np.repeat(np.arange(len(counts)) % ranks, counts) == self.plan.rank)
        return [own[part] for part in places_in(self._stream.plan, np.zeros(len(own), np.int64))]


def from_files(files: object, read: Reader, plan: EpochPlan, seed: int | None) -> Source:
    given = list(files) if isinstance(files, (list, tuple, np.ndarray)) else []
    if not given or not all(isinstance(path, (str, bytes, os.PathLike)) for path in given):
        raise HvdRasaError("With `read`, shard() needs a list of one or more paths.")
    paths = list(map(os.fsdecode, given))
    world().require_same("sharding data", files=len(paths))
    if not callable(read):
        raise invalid("read", read, "a function that makes a tf.data.Dataset of a path")
    # Ranks can make equally many batches only if each sees every example.
    if plan.even or len(paths) < plan.ranks:
        return Stream(_existing(paths).flat_map(read), plan, seed)
    return Files(paths, read, plan, seed)


def _rows_at(column: tf.Tensor, positions: tf.Tensor) -> tf.Tensor:
    """`positions` are a run, which may be empty."""
    if not isinstance(column, tf.SparseTensor):
        return tf.gather(column, positions)
    start = tf.one_hot(0, column.shape.rank, tf.reduce_sum(positions[:1]), dtype=tf.int64)
    shape = tf.concat([tf.shape(positions, tf.int64), column.dense_shape[1:]], 0)
    rows = tf.sparse.slice(column, start, shape)
    rows.set_shape([None, *column.shape[1:]])
    return rows


def _existing(paths: list[str]) -> tf.data.Dataset:
    """A collective."""
    missing = next((path for path in paths if not tf.io.gfile.exists(path)), None)
    for rank, path in enumerate(world().allgather("sharding data", missing)):
        if path is not None:
            raise HvdRasaError(f"shard() was given the file {path}, which rank {rank} cannot find.")
    return tf.data.Dataset.from_tensor_slices(paths)


def _shuffle(dataset: tf.data.Dataset, seed: int | None, epoch: tf.Tensor) -> tf.data.Dataset:
    """`Dataset.shuffle` would mix in TensorFlow's global seed, which may differ between ranks."""
    if seed is None:
        return dataset
    variant = tf.raw_ops.ShuffleDataset(
        input_dataset=tf.data.experimental.to_variant(dataset),
        buffer_size=tf.cast(tf.where(epoch == IN_ORDER, 1, _SHUFFLE_BUFFER), tf.int64),
        seed=seed,
        seed2=epoch + 1,  # Two zeros would mean no seed.
        reshuffle_each_iteration=False,
        **flat_structure(dataset),
    )
    return tf.data.experimental.from_variant(variant, dataset.element_spec)


def stages_of(dataset: tf.data.Dataset) -> Iterator[tf.data.Dataset]:
    """The dataset itself, and then all that it is made from."""
    yield dataset
    for source in inputs_of(dataset):
        yield from stages_of(source)


def shuffle_seeds(dataset: tf.data.Dataset, kind: str = "Shuffle") -> list[tuple[int, int]]:
    """(0, 0) means no seed."""
    stages = (stage for stage in stages_of(dataset) if kind in type(stage).__name__)
    return [seeds_of(stage) for stage in stages]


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
        map(is_unordered, stages_of(dataset))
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
    kind, sources = type(dataset).__name__, inputs_of(dataset)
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
