"""A dataset's clips. Each rank of a node decodes a share, and they allgather the metadata."""

from __future__ import annotations

import functools
import hashlib
import itertools
import os
import time
from dataclasses import dataclass
from typing import Iterator, NamedTuple, Sequence, Union

import numpy as np
import tensorflow as tf
from tensorflow_asr.configs import DatasetConfig
from tensorflow_asr.tokenizers import Tokenizer, WordPieceTokenizer

from hvd_rasa.batching.buckets import MicroBatch
from hvd_rasa.cluster.job import current_job
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.frameworks.asr.data import audio, manifest
from hvd_rasa.frameworks.asr.data.audio import AudioCache, Slot
from hvd_rasa.frameworks.asr.data.manifest import BadClip, ManifestEntry, read_manifest
from hvd_rasa.kernels.arrays import checksum
from hvd_rasa.util.console import logger

_SECONDS_BETWEEN_LINES = 10
_MOST_NAMED = 20
_Item = Union[ManifestEntry, manifest.Record, BadClip]


class Place(NamedTuple):
    file_number: int
    line: int  # In a TFRecord file, the record's number.
    text: str

    def __str__(self) -> str:
        return self.text


class Problem(NamedTuple):
    place: Place
    cause: str


class Clip(NamedTuple):
    place: Place
    path: str
    transcript: str
    samples: int
    labels: np.ndarray
    checksum: int
    slot: Slot | None  # None if it is not cached, and so is decoded for every use.


class Batch(NamedTuple):
    audio: tf.Tensor
    audio_lengths: tf.Tensor
    labels: tf.Tensor
    label_lengths: tf.Tensor
    present: tf.Tensor  # False for filler rows.
    width: tf.Tensor  # See `MicroBatch`. Outside a graph, all six are NumPy's.


@dataclass(frozen=True)
class Corpus:
    clips: Sequence[Clip]
    rate: int
    cache: AudioCache

    @functools.cached_property
    def digest(self) -> str:
        digest = hashlib.sha256()
        for clip in self.clips:
            digest.update(np.array([clip.checksum, len(clip.labels), *clip.labels], np.int64).data)
        return digest.hexdigest()

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        return np.array([(clip.samples, len(clip.labels)) for clip in self.clips]).reshape(-1, 2)

    def samples_of(self, clip: Clip) -> np.ndarray:
        if clip.slot:
            return self.cache.read(clip.slot, clip.samples)
        try:
            samples = audio.decode_file(clip.path, self.rate)
        except BadClip as problem:
            raise HvdRasaError(f"{clip.place}: {problem}") from None
        if checksum(samples) != clip.checksum:
            raise HvdRasaError(f"{clip.place}: {clip.path} has changed since training began")
        return samples

    def collate(self, micro_batch: MicroBatch) -> Batch:
        numbers, (rows, room, label_width), filler, width = micro_batch
        clips = [self.clips[n] for n in [*numbers, *[filler] * (rows - len(numbers))]]
        waves = np.zeros((rows, room), np.float32)
        labels = np.zeros((rows, label_width), np.int32)
        for row, clip in enumerate(clips):
            waves[row, : clip.samples] = self.samples_of(clip)
            labels[row, : len(clip.labels)] = clip.labels
        waves /= audio.FULL_SCALE
        lengths = np.array([(clip.samples, len(clip.labels)) for clip in clips], np.int32)
        present = np.arange(rows) < len(numbers)
        return Batch(waves, lengths[:, 0], labels, lengths[:, 1], present, np.int32(width))

    def as_records(self) -> Iterator[manifest.Record]:
        for clip in self.clips:
            yield clip.path, audio.encode_wav(self.samples_of(clip), self.rate), clip.transcript


def read_clips(
    dataset: DatasetConfig, record_files: Sequence[str], tokenizer: Tokenizer, cache: AudioCache
) -> tuple[list[Clip], list[Problem]]:
    """Reads `record_files` if there are any, and otherwise the dataset's manifests."""
    job = current_job()
    tokenize = tf.function(tokenizer.tokenize, [tf.TensorSpec([], tf.string)], autograph=False)
    tokenize = tokenize.get_concrete_function()
    clips, problems = [], []
    last_line = time.perf_counter()
    listed = itertools.islice(manifest_items(dataset), job.node.rank, None, job.node.size)
    for place, item in _in_records(dataset, record_files) if record_files else listed:
        try:
            path, samples, transcript = _decoded(item, dataset.sample_rate)
            labels = tokenize(tf.constant(transcript)).numpy()
            if not len(labels):
                raise BadClip("the transcript is empty")
            if not labels.all():
                raise BadClip(f"the vocabulary lacks {_unknown(tokenizer, transcript)}")
        except BadClip as problem:
            problems.append(Problem(place, str(problem)))
            continue
        slot = cache.add(samples)
        clips.append(Clip(place, path, transcript, len(samples), labels, checksum(samples), slot))
        if job.world.rank == 0 and time.perf_counter() - last_line > _SECONDS_BETWEEN_LINES:
            logger.info(f"decoding audio: at {place}")
            last_line = time.perf_counter()
    shares = job.node.allgather((clips, problems))
    clips = sorted((clip for share in shares for clip in share[0]), key=lambda clip: clip.place)
    return clips, [problem for share in shares for problem in share[1]]


def _unknown(tokenizer: Tokenizer, transcript: str) -> str:
    """The characters that become the blank label. With word pieces, whole words do."""
    text = tokenizer.normalize_text(transcript, tokenizer.decoder_config).numpy().decode()
    parts = dict.fromkeys(text.split() if isinstance(tokenizer, WordPieceTokenizer) else text)
    # A space is stripped if it stands alone.
    unknown = [part for part in parts if not all(tokenizer.tokenize(tf.constant(part)))] or [" "]
    return ", ".join(map(repr, unknown[:_MOST_NAMED])) + (", ..." if unknown[_MOST_NAMED:] else "")


def manifest_items(dataset: DatasetConfig) -> Iterator[tuple[Place, ManifestEntry | BadClip]]:
    if not isinstance(dataset.data_paths, list):
        raise HvdRasaError(f"data_paths must be a list of files, not {dataset.data_paths!r}.")
    for number, name in enumerate(map(str, dataset.data_paths)):
        try:
            with tf.io.gfile.GFile(os.path.expanduser(name), "rb") as file:
                content = file.read()
        except tf.errors.OpError as error:
            raise HvdRasaError(f"The manifest {name} cannot be read: {error.message}") from None
        for line, item in read_manifest(content, name):
            yield Place(number, line, f"{name}:{line}"), item


def _in_records(dataset: DatasetConfig, files: Sequence[str]) -> Iterator[tuple[Place, _Item]]:
    node = current_job().node
    for number, name in list(enumerate(files))[node.rank :: node.size]:
        for record, item in manifest.read_records(name, dataset):
            yield Place(number, record, f"{name}, record {record}"), item


def _decoded(item: _Item, rate: int) -> tuple[str, np.ndarray, str]:
    if isinstance(item, BadClip):
        raise item
    if not isinstance(item, ManifestEntry):
        return item[0], audio.decode_wav(item[1], rate), item[2]
    samples = audio.decode_file(item.path, rate)
    seconds = len(samples) / rate
    if abs(item.duration - seconds) > 0.1 + 0.05 * seconds:
        raise BadClip(f"the duration is given as {item.duration:g} s, but it is {seconds:.2f} s")
    return item.path, samples, item.transcript
