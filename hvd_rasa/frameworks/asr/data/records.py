"""TensorFlowASR's TFRecord files."""

from __future__ import annotations

import os
import uuid
from typing import Iterable, Iterator

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow_asr.configs import DatasetConfig

from hvd_rasa.frameworks.asr.data.manifest import BadClip

Record = tuple[str, bytes, str]  # Path, WAV file and transcript.
_FIELDS = ("path", "audio", "transcript")


def record_files(dataset: DatasetConfig) -> list[str]:
    if not dataset.tfrecords_dir:
        return []
    folder = os.path.expanduser(dataset.tfrecords_dir)
    names = tf.io.gfile.listdir(folder) if tf.io.gfile.isdir(folder) else []
    ours = [name for name in names if name.startswith(dataset.stage) and name.endswith(".tfrecord")]
    return [os.path.join(folder, name) for name in sorted(ours, key=lambda x: (len(x), x))]


def read_records(path: str, dataset: DatasetConfig) -> Iterator[tuple[int, Record | BadClip]]:
    number = 0
    try:
        records = tf.compat.v1.io.tf_record_iterator(path, _options(dataset))
        for number, record in enumerate(records, 1):
            try:
                features = tf.train.Example.FromString(record).features.feature
                source, audio, transcript = (features[x].bytes_list.value[0] for x in _FIELDS)
                yield number, (source.decode(), audio, transcript.decode())
            except (DecodeError, IndexError, UnicodeDecodeError):
                yield number, BadClip(f"expected a record with {', '.join(_FIELDS)}")
    except tf.errors.OpError:
        yield number + 1, BadClip("the file is cut short or damaged from here on")


def write_records(dataset: DatasetConfig, count: int, records: Iterable[Record]) -> None:
    """Renames the files only when all are written, since stock would accept an incomplete set."""
    folder = os.path.expanduser(dataset.tfrecords_dir)
    tf.io.gfile.makedirs(folder)
    shards = np.array_split(np.arange(count), dataset.tfrecords_shards)
    paths = [os.path.join(folder, f"{dataset.stage}_{n + 1}.tfrecord") for n in range(len(shards))]
    remaining, partial = iter(records), f"{uuid.uuid4().hex}.partial"  # Two jobs may be writing.
    for path, shard in zip(paths, shards):
        with tf.io.TFRecordWriter(f"{path}.{partial}", _options(dataset)) as writer:
            for _, (source, audio, transcript) in zip(shard, remaining):
                example = tf.train.Example()
                for name, value in zip(_FIELDS, (source.encode(), audio, transcript.encode())):
                    example.features.feature[name].bytes_list.value.append(value)
                writer.write(example.SerializeToString())
    for path in paths:
        tf.io.gfile.rename(f"{path}.{partial}", path, overwrite=True)


def _options(dataset: DatasetConfig) -> tf.io.TFRecordOptions:
    return tf.io.TFRecordOptions(getattr(dataset, "tfrecords_compression_type", "GZIP"))
