"""Decodes a clip to the 16-bit samples that stock trains on."""

from __future__ import annotations

import io
import os

import librosa
import numpy as np
import soundfile

from hvd_rasa.hosts.asr.data.manifest import BadClip

FULL_SCALE = 32768
LONGEST_SECONDS = 3600


def decode_file(path: str, rate: int) -> np.ndarray:
    location = os.path.expanduser(path)
    if not os.path.isfile(location):
        raise BadClip(f"{path} does not exist")
    try:
        wave = _read(location, rate)
    except BadClip:
        raise
    except Exception as error:
        raise BadClip(f"{path} is not readable audio ({error or type(error).__name__})") from None
    if not np.isfinite(wave).all():
        raise BadClip(f"{path} has samples that are not finite")
    scaled = wave.astype(np.float64) * FULL_SCALE
    rounded = np.trunc(scaled + np.copysign(0.5, scaled))
    return rounded.clip(-FULL_SCALE, FULL_SCALE - 1).astype(np.int16)


def _read(path: str, rate: int) -> np.ndarray:
    try:
        file = soundfile.SoundFile(path)
    except soundfile.LibsndfileError:
        return librosa.load(path, sr=rate)[0]  # It knows more formats.
    with file:
        if file.frames > LONGEST_SECONDS * file.samplerate:
            raise BadClip(f"{path} is longer than the limit of {LONGEST_SECONDS} s")
        # librosa gives the same, but takes seconds to load.
        if file.samplerate == rate:
            return file.read(dtype="float32", always_2d=True).mean(axis=1)
        return librosa.load(file, sr=rate)[0]


def decode_wav(content: bytes, rate: int) -> np.ndarray:
    try:
        samples, found = soundfile.read(io.BytesIO(content), dtype="int16", always_2d=True)
    except soundfile.LibsndfileError as error:
        raise BadClip(f"the audio is not readable ({error.error_string})") from None
    if found != rate:
        raise BadClip(f"the audio is at {found} Hz, and the config's sample_rate is {rate}")
    return np.ascontiguousarray(samples[:, 0])


def encode_wav(samples: np.ndarray, rate: int) -> bytes:
    file = io.BytesIO()
    soundfile.write(file, samples, rate, "PCM_16", format="WAV")
    return file.getvalue()
