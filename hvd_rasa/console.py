"""What the user sees. Launchers tag and buffer output by line, so only whole lines are written."""

from __future__ import annotations

import sys


def say(message: str) -> None:
    sys.stderr.write(f"hvd-rasa: {message}\n")
    sys.stderr.flush()


def readable_size(size: float) -> str:
    if size >= 2**30:
        return f"{size / 2**30:.1f} GiB"
    return f"{size / 2**20:.1f} MiB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
