"""Decodes a clip to the 16-bit samples that stock trains on, and keeps those on the node's disk."""

from __future__ import annotations

import io
import os
import re
import shutil
import stat
import tempfile
from typing import NamedTuple

import librosa
import numpy as np
import soundfile

from hvd_rasa.cluster.collectives.group import Group
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.frameworks.asr.data.manifest import BadClip

FULL_SCALE = 32768
LONGEST_SECONDS = 3600

_UNKNOWN_LENGTH = 2**63 - 1  # This is libsndfile's count of frames when it finds none.
# Some encoders write a header that is slightly off, and stock trains on their files.
_MOST_MISSING_SECONDS = 0.1
# libsndfile shortens a chunk that runs past the end of the file, and says so only in its log.
_SHORTENED_CHUNK = re.compile(
    r"^ *(?:data|SSND|Data Size|riff|Riff size) *: (\d+) \(should be (\d+)\)", re.MULTILINE
)
# A program that writes to a pipe cannot go back to the header, and leaves at least this size in it.
_PLACEHOLDER_SIZE = 0x7F000000
_SIGNATURES = {
    "WAV": re.compile(rb"RIFF"),
    "FLAC": re.compile(rb"fLaC"),
    "Ogg": re.compile(rb"OggS"),
    "AIFF": re.compile(rb"FORM"),
    "SPHERE": re.compile(rb"NIST_1A"),
    "MP3": re.compile(rb"ID3|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]"),
}
_USUAL_LIMIT = 32 << 30


def decode_file(path: str, rate: int) -> np.ndarray:
    try:
        wave = _read(os.path.expanduser(path), rate)
    except BadClip as cause:
        raise BadClip(f"{path} {cause}") from None
    except Exception as error:
        cause_or_kind = str(error) or type(error).__name__
        raise BadClip(f"{path} is not readable audio ({cause_or_kind})") from None
    scaled = wave.astype(np.float64) * FULL_SCALE
    rounded = np.trunc(scaled + np.copysign(0.5, scaled))
    return rounded.clip(-FULL_SCALE, FULL_SCALE - 1).astype(np.int16)


def decode_wav(content: bytes, rate: int) -> np.ndarray:
    if not content:
        raise BadClip("the audio is empty")
    try:
        with soundfile.SoundFile(io.BytesIO(content)) as file:
            samples, found = _read_whole(file, "int16"), file.samplerate
    except soundfile.LibsndfileError:
        raise BadClip(f"the audio is not readable ({_why_unreadable(content)})") from None
    except BadClip as cause:
        raise BadClip(f"the audio {cause}") from None
    if found != rate:
        raise BadClip(f"the audio is at {found} Hz, and the config's sample_rate is {rate}")
    return np.ascontiguousarray(samples[:, 0])


def encode_wav(samples: np.ndarray, rate: int) -> bytes:
    file = io.BytesIO()
    soundfile.write(file, samples, rate, "PCM_16", format="WAV")
    return file.getvalue()


def _read(path: str, rate: int) -> np.ndarray:
    """From here on, a BadClip's text has no subject: the public functions put the path first."""
    start = _first_bytes(path)
    try:
        file = soundfile.SoundFile(path)
    except soundfile.LibsndfileError:
        wave, found = _read_other_format(path, start)
    else:
        with file:
            wave, found = _read_whole(file, "float32").mean(axis=1), file.samplerate
    if not np.isfinite(wave).all():
        raise BadClip("has samples that are not finite")
    # librosa takes seconds to load, so it is used only where it is needed.
    return wave if found == rate else librosa.resample(wave, orig_sr=found, target_sr=rate)


def _first_bytes(path: str) -> bytes:
    try:
        mode = os.stat(path).st_mode
        if stat.S_ISDIR(mode):
            raise BadClip("is a folder")
        if not stat.S_ISREG(mode):  # Opening a named pipe would wait for ever.
            raise BadClip("is not a regular file")
        with open(path, "rb") as file:
            start = file.read(32)
    except FileNotFoundError:
        if os.path.islink(path):
            raise BadClip(f"is a link to {os.path.realpath(path)}, which does not exist") from None
        raise BadClip("does not exist") from None
    except OSError as error:
        raise BadClip(f"cannot be read ({error.strerror})") from None
    if not start:
        raise BadClip("is empty")
    return start


def _read_whole(file: soundfile.SoundFile, dtype: str) -> np.ndarray:
    """Returns frames x channels."""
    if file.frames == _UNKNOWN_LENGTH:
        if file.format == "OGG":  # Ogg keeps the length in its last page.
            raise BadClip("is cut short or damaged: it does not end with a whole Ogg page")
        raise BadClip("has no length in its header, and must be encoded again")
    _check_length(file.frames, file.samplerate)
    try:
        samples = file.read(file.frames, dtype=dtype, always_2d=True)
    except soundfile.LibsndfileError:
        raise BadClip("is cut short or damaged: it cannot be decoded to its end") from None
    held, stated = len(samples) / file.samplerate, _stated_frames(file) / file.samplerate
    if stated - held > _MOST_MISSING_SECONDS:
        raise BadClip(f"is cut short: it holds {held:.2f} s, and its header says {stated:.2f} s")
    _check_length(len(samples), file.samplerate)
    return samples


def _check_length(frames: int, rate: float) -> None:
    if not frames:
        raise BadClip("has a header but no samples")
    if frames > LONGEST_SECONDS * rate:
        raise BadClip(f"is longer than the limit of {LONGEST_SECONDS} s")


def _stated_frames(file: soundfile.SoundFile) -> float:
    """The length that the header gives, or 0 if it gives none."""
    if file.format == "MP3":
        return file.frames if isinstance(file.name, str) and _has_xing_header(file.name) else 0
    if chunk := _SHORTENED_CHUNK.search(file.extra_info):
        stated, held = map(int, chunk.groups())
        if held < stated < _PLACEHOLDER_SIZE:
            return file.frames * stated / held
    return file.frames


def _has_xing_header(path: str) -> bool:
    """Without a Xing header, an MP3's length is only a guess from its first frame's bit rate."""
    with open(path, "rb") as file:
        tag = file.read(10)
        # An ID3 tag may come first. Its size has seven bits in each of four bytes.
        size = sum(byte << 7 * place for place, byte in enumerate(reversed(tag[6:])))
        file.seek(10 + size if tag.startswith(b"ID3") else 0)
        return re.search(b"Xing|Info", file.read(48)) is not None


def _read_other_format(path: str, start: bytes) -> tuple[np.ndarray, float]:
    """librosa falls back on ffmpeg or GStreamer, if one is installed."""
    try:
        wave, found = librosa.load(path, sr=None, duration=LONGEST_SECONDS + 1)
    except Exception:
        raise BadClip(f"is not readable audio ({_why_unreadable(start)})") from None
    _check_length(len(wave), found)
    return wave, found


def _why_unreadable(content: bytes) -> str:
    """libsndfile's own text misleads: it says that an MP3 with a broken header does not exist."""
    for name, signature in _SIGNATURES.items():
        if signature.match(content):
            return f"it starts as {name}, but is cut short, damaged or in an unsupported encoding"
    return f"no installed decoder knows a format that starts with {content[:32]!r}"


class Slot(NamedTuple):
    file: int
    offset: int


class AudioCache:
    def __init__(self, node: Group, limit: int | None) -> None:
        """`limit` is in bytes, for the whole node."""
        if limit is None:
            free = shutil.disk_usage(tempfile.gettempdir()).free
            limit = node.broadcast(min(_USUAL_LIMIT, free // 2))
        self.limit: int = limit
        self._node, self._used = node, 0
        # The files are unlinked as soon as all are open, so even a killed job leaves none behind.
        with tempfile.NamedTemporaryFile(prefix="hvd-rasa-audio-") as mine:
            self._files = [os.open(name, os.O_RDWR) for name in node.allgather(mine.name)]
            node.barrier()

    def add(self, samples: np.ndarray) -> Slot | None:
        """Returns where the samples were stored, or None if the cache is full."""
        if self._used + samples.nbytes > self.limit // self._node.size:
            return None
        slot = Slot(self._node.rank, self._used)
        try:
            with open(self._files[slot.file], "wb", closefd=False) as file:
                file.write(samples.tobytes())
        except OSError as error:
            raise HvdRasaError(
                f"The audio cache in {tempfile.gettempdir()} cannot be written ({error.strerror}). "
                "Lower HVD_RASA_AUDIO_CACHE, or set TMPDIR."
            ) from None
        self._used += samples.nbytes
        return slot

    def read(self, slot: Slot, samples: int) -> np.ndarray:
        return np.frombuffer(os.pread(self._files[slot.file], 2 * samples, slot.offset), np.int16)
