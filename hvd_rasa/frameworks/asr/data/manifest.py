"""The files that list a dataset's clips: a manifest, and TensorFlowASR's TFRecord files.

A manifest has PATH, DURATION and TRANSCRIPT, and is read as editors and spreadsheets save it.
"""

from __future__ import annotations

import codecs
import math
import os
import re
import uuid
from dataclasses import dataclass
from typing import Iterable, Iterator

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow_asr.configs import DatasetConfig

from hvd_rasa.errors import HvdRasaError

LONGEST_LINE = 100_000
_COLUMNS = ["PATH", "DURATION", "TRANSCRIPT"]
Record = tuple[str, bytes, str]  # Path, WAV file and transcript.
_FIELDS = ("path", "audio", "transcript")


class BadClip(Exception):
    """What is wrong with one clip."""


@dataclass(frozen=True)
class ManifestEntry:
    path: str
    duration: float
    transcript: str


def read_manifest(content: bytes, name: str) -> Iterator[tuple[int, ManifestEntry | BadClip]]:
    """Each clip's line number, and what the line says or what is wrong with it."""
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = content.decode(*("utf-16", "replace") if wide else ("utf-8-sig", "surrogateescape"))
    lines = [row for row in enumerate(re.split("\r\n|\r|\n", text), 1) if row[1].strip()]
    if lines and _is_header(lines[0][1]):
        number, header = lines.pop(0)
        _check_header(header, f"{name}:{number}")
    for number, line in lines:
        try:
            yield number, _entry(line)
        except BadClip as problem:
            yield number, problem


def _is_header(line: str) -> bool:
    """Stock skips any first line. A clip's line has a number, or at least a file's name."""
    cells = _cells(line)
    return not re.search(r"/|\.\w", cells[0]) and math.isnan(_number("".join(cells[1:2])))


def _check_header(line: str, where: str) -> None:
    names = [unquoted(cell).upper() for cell in line.strip().split("\t")]
    reordered = sorted(names) == sorted(_COLUMNS) and names != _COLUMNS
    if len(names) != len(_COLUMNS) or reordered:
        raise HvdRasaError(
            f"{where}: expected the columns {', '.join(_COLUMNS)}, in that order and separated by "
            f"tabs, but the header is {line[:200]!r}."
        )


def _entry(line: str) -> ManifestEntry:
    if len(line) > LONGEST_LINE:
        raise BadClip(f"the line has {len(line):,} characters, and the limit is {LONGEST_LINE:,}")
    if re.search("[\0\udc80-\udcff]", line):
        raise BadClip("the line is not UTF-8 text")
    cells = _cells(line)
    if len(cells) < 2:
        raise BadClip(f"expected {', '.join(_COLUMNS)}, separated by tabs")
    if not 0 < _number(cells[1]) < math.inf:
        raise BadClip(f"the duration {cells[1][:40]!r} is not a positive number of seconds")
    return ManifestEntry(cells[0], _number(cells[1]), "".join(cells[2:]))


def _cells(line: str) -> list[str]:
    return [unquoted(cell) for cell in line.split("\t", 2)]


def unquoted(cell: str) -> str:
    quoted = re.fullmatch(r'"((?:[^"]|"")*)"', cell.strip())
    return quoted[1].replace('""', '"') if quoted else cell.strip()


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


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
