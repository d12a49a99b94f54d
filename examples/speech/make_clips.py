"""make_clips.py FOLDER: writes clips of a whistled language, in which each letter is a tone."""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np
import soundfile

WORDS = ["go", "stop", "left", "right", "up", "down", "yes", "no"]
LETTERS = " abcdefghijklmnopqrstuvwxyz"


def whistle(text: str, random: np.random.Generator, rate: int = 16000) -> np.ndarray:
    tones = []
    for letter in text:
        time = np.arange(int(random.uniform(0.09, 0.13) * rate)) / rate
        pitch = 300 * 1.1 ** LETTERS.index(letter) * random.uniform(0.99, 1.01)
        tones.append(np.sin(2 * np.pi * pitch * time) * np.hanning(len(time)))
    wave = random.uniform(0.2, 0.6) * np.concatenate(tones)
    return wave + random.normal(0, 0.005, len(wave))


def write_clips(folder: Path, name: str, count: int, most_words: int = 3) -> None:
    """The manifest's paths are relative to `folder`."""
    random = np.random.default_rng(list(name.encode()))
    (folder / name).mkdir(parents=True, exist_ok=True)
    lines = ["PATH\tDURATION\tTRANSCRIPT"]
    for number in range(count):
        text = " ".join(random.choice(WORDS, random.integers(1, most_words + 1)))
        wave, path = whistle(text, random), f"{name}/{number}.wav"
        soundfile.write(folder / path, wave, 16000)
        lines.append(f"{path}\t{len(wave) / 16000:.2f}\t{text}")
    (folder / f"{name}.tsv").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    write_clips(Path(sys.argv[1]), "train", 400)
    write_clips(Path(sys.argv[1]), "test", 8)
