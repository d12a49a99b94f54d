"""Reads the task's input on one rank, and finds again the place where an earlier job stopped.

Lingvo's threads race to fill its shuffling buffer and its buckets, so no two runs have the same
order, and there is no position from which to resume. This reads with `tf.data` instead, and keeps
the task's files, processor, buffer size and buckets.
"""

from __future__ import annotations

import contextlib
import functools
import os
import secrets
import zlib
from dataclasses import dataclass, field
from typing import Callable, Iterator, NamedTuple, Sequence

import numpy as np
from lingvo import compat as tf
from lingvo.core import hyperparams, ops, py_utils

from hvd_rasa.errors import HvdRasaError
from hvd_rasa.util.console import counted, logger
from hvd_rasa.util.patching import Patch, installed, replaced

# The graph's collection of the operations that start the readers.
INITIALIZERS = "hvd_rasa_readers"
_FORMATS = {
    "text": tf.data.TextLineDataset,
    "tfrecord": tf.data.TFRecordDataset,
    "tfrecord_gzip": functools.partial(tf.data.TFRecordDataset, compression_type="GZIP"),
}
# Of the options of Lingvo's operation, those that are obeyed here or have no effect on one reader.
_KNOWN_OPTIONS = {
    *("processor", "out_types", "file_pattern", "file_random_seed", "file_buffer_size"),
    *("file_buffer_size_in_seconds", "file_parallelism", "num_threads", "repeat_count"),
    *("bucket_upper_bound", "bucket_batch_limit", "num_input_replicas"),
}
_ORDERING = ("file_buffer_size", "file_parallelism", "bucket_upper_bound")


class InputPosition(NamedTuple):
    seed: int = 0  # Decides the order. As in Lingvo, 0 asks for a random one.
    examples: int = 0  # Not batches, since a job may resume with another batch size.
    # Checksums of all that decides the order, and of the batch sizes. They are 0 if unknown.
    order: int = 0
    limits: int = 0


class Reader:
    def __init__(self, params: hyperparams.Params, start: InputPosition) -> None:
        own_seed = params.file_random_seed if "file_random_seed" in params else 0
        seed, sources = (
            own_seed or start.seed or 1 + secrets.randbelow(2**31 - 1),
            Sources(),
        )
        graph = tf.Graph()
        graph.seed = seed  # For the draws of the task's own input code.
        # Lingvo's readers of files work only in a graph of their own.
        with _explained(), graph.as_default(), replaced(py_utils, "IsEagerMode", lambda: False):
            py_utils.GetOrCreateGlobalStepVar()
            with installed([repeatable_reading(seed, sources)]):
                source = params.Instantiate()
                self._fetches = dict(source.GetPreprocessedInputBatch().FlattenItems())
            self._session = tf.Session(config=tf.config_pb2.ConfigProto(device_count={"GPU": 0}))
            self._session.run([tf.global_variables_initializer(), tf.tables_initializer()])
            self._session.run(tf.get_collection(INITIALIZERS))
            source.Initialize(self._session)
            self._next = self._session.run(self._fetches)
        sums = (zlib.crc32(repr(x).encode()) for x in ([seed, sources.order], sources.limits))
        self.position, self._start, self._sources = InputPosition(seed, 0, *sums), start, sources

    @property
    def is_other_input(self) -> bool:
        """Than that of the checkpoint."""
        return self._start.order not in (0, self.position.order)

    def peek(self) -> dict[str, np.ndarray]:
        """The next batch, without its rows of zero weight or members that are not per example."""
        if self._next is None:
            self._next = self._fetch()
        return _rows_of(self._next, self._next["weights"].any(axis=1))

    def take(self) -> dict[str, np.ndarray]:
        batch = self.peek()
        self._skip()
        return batch

    def catch_up(self) -> None:
        """Reads again what earlier jobs read, so that no checkpoint holds the shuffling buffer."""
        start, sources = self._start, self._sources
        if self.is_other_input:
            logger.info("The input's files or order have changed, so it is read from its start")
        if self.is_other_input or not start.examples:
            if sources.unrepeatable:
                logger.info(f"With {sources.unrepeatable}, a later job cannot resume this input")
            return
        cause = sources.unrepeatable and f"with {sources.unrepeatable} its order varies"
        if sum(map(len, sources.limits)) > 1 and start.limits not in (0, self.position.limits):
            cause = "with several buckets or patterns its order depends on the batch size"
        if cause:
            raise HvdRasaError(
                f"The input cannot go on where the checkpoint left it, since {cause}. To read it "
                "from its start, give input.file_random_seed a new value."
            )
        logger.info(f"Skipping the {counted(start.examples, 'example')} that were read before")
        while self.position.examples < start.examples:
            self._skip(start.examples - self.position.examples)

    def _skip(self, most: int | None = None) -> None:
        """With another batch size than before, the first batch is what is left of one."""
        batch = self._next or self._fetch()
        rows = len(batch["weights"][:most])
        rest = _rows_of(batch, np.arange(len(batch["weights"])) >= rows)
        self._next = rest if len(rest["weights"]) else None
        self.position = self.position._replace(examples=self.position.examples + rows)

    def _fetch(self) -> dict[str, np.ndarray]:
        with _explained():
            return self._session.run(self._fetches)


def _rows_of(batch: dict[str, np.ndarray], kept: np.ndarray) -> dict[str, np.ndarray]:
    return {key: x[kept] for key, x in batch.items() if np.shape(x)[:1] == kept.shape}


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except tf.errors.OutOfRangeError:
        raise HvdRasaError(
            "The task's input has ended, or has no example that fits its bucket_upper_bound."
        ) from None
    except tf.errors.OpError as error:
        cause = error.message.strip().splitlines()[0]
        raise HvdRasaError(f"The task's input cannot be read: {cause}") from None


@dataclass
class Sources:
    """What is learnt of the input while its graph is built."""

    order: list[object] = field(default_factory=list)  # All that decides the order of examples.
    limits: list[list[int]] = field(default_factory=list)  # Each source's batch sizes, by bucket.
    unrepeatable: str = ""  # The option for which Lingvo's own reader is used.


def repeatable_reading(seed: int, sources: Sources) -> Patch:
    return Patch(ops.gen_x_ops, "generic_input", functools.partial(_generic_input, seed, sources))


def _generic_input(
    seed: int, sources: Sources, stock: Callable[..., object], **options: tf.Tensor
) -> object:
    """Returns a batch's members and its bucket keys, as Lingvo's operation does."""
    pattern = options["file_pattern"]
    kind, _, globs = pattern.partition(":")
    others = [name for name, value in options.items() if value and name not in _KNOWN_OPTIONS]
    if kind not in _FORMATS or ";" in globs:
        others.append(f"the file pattern {pattern}")
    sources.order += [options[name] for name in _ORDERING]
    sources.limits.append(list(options["bucket_batch_limit"]))
    if others:
        sources.order.append(pattern)
        sources.unrepeatable = others[0]
        return stock(**{**options, "file_random_seed": seed})
    files = [file for glob in globs.split(",") for file in _matching_files(glob)]
    # The corpus may have moved, and is too large to read for a checksum.
    sources.order += [(os.path.basename(file), tf.io.gfile.stat(file).length) for file in files]
    with tf.init_scope():  # Lingvo reads a weighted list of patterns within the branches of a case.
        records = (
            tf.data.Dataset.from_tensor_slices(files)
            .shuffle(len(files), seed)
            .interleave(_FORMATS[kind], cycle_length=options["file_parallelism"])
            .shuffle(max(options["file_buffer_size"], 1), seed)
        )
        batches = _batched(
            _processed(records, options["processor"]),
            options["bucket_upper_bound"],
            options["bucket_batch_limit"],
        )
        iterator = tf.data.make_initializable_iterator(batches.prefetch(2))
        tf.add_to_collection(INITIALIZERS, iterator.initializer)
    *members, keys = iterator.get_next()
    return members, keys


def _matching_files(glob: str) -> list[str]:
    try:
        files = sorted(tf.io.gfile.glob(py_utils.ShardedFilePatternToGlob(glob)))
    except tf.errors.NotFoundError:
        files = []
    if not files:
        raise HvdRasaError(f"The task's input cannot be read: no file matches {glob}.")
    return files


def _processed(records: tf.data.Dataset, processor: Callable[..., list]) -> tf.data.Dataset:
    """Skips a record on which the processor fails, as Lingvo does, but not a file's error."""

    def process(group: tf.Tensor) -> tf.data.Dataset:
        members = tf.data.Dataset.from_tensor_slices(group)
        examples = members.map(lambda record: tuple(processor(tf.constant(0), record)))
        return examples.ignore_errors(log_warning=True)

    return records.batch(256).flat_map(process)


def _batched(
    examples: tf.data.Dataset, bounds: Sequence[int], limits: Sequence[int]
) -> tf.data.Dataset:
    """An example ends in its bucket key. As in Lingvo, it is dropped if no bucket takes that."""

    def bucket_of(*example: tf.Tensor) -> tf.Tensor:
        return tf.searchsorted(list(bounds), [example[-1]], out_type=tf.int64)[0]

    def limit_of(bucket: tf.Tensor) -> tf.Tensor:
        return tf.constant(limits, tf.int64)[bucket]

    return (
        examples.filter(lambda *example: (example[-1] >= 0) & (example[-1] <= bounds[-1]))
        .repeat()  # After the filter, so that it ends if no example is left.
        .group_by_window(
            bucket_of,
            lambda bucket, window: window.batch(limit_of(bucket)),
            window_size_func=limit_of,
        )
    )
