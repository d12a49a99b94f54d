"""Lingvo's reader of files, with an order that depends only on a seed.

Lingvo's threads race to fill its shuffling buffer and its buckets, so no two runs have the same
order, and there is no position from which to resume. This reads with `tf.data` instead, and keeps
the task's files, processor, buffer size and buckets.
"""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass, field
from typing import Callable, Sequence

import tensorflow as tf
from lingvo.core import ops, py_utils

from hvd_rasa.errors import HvdRasaError
from hvd_rasa.util.patching import Patch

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
        iterator = tf.compat.v1.data.make_initializable_iterator(batches.prefetch(2))
        tf.compat.v1.add_to_collection(INITIALIZERS, iterator.initializer)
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
