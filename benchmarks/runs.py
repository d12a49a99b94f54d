"""Runs one command on a fresh copy of a project, and measures its time and memory."""

from __future__ import annotations

import contextlib
import json
import math
import os
import shutil
import statistics
import subprocess
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Callable, NamedTuple, Sequence

import psutil

_TIMEOUT = 2 * 3600
Edit = Callable[[Path], None]


class Row(NamedTuple):
    name: str  # What was timed. The others are seconds.
    stock: float
    ours: float

    @property
    def gain(self) -> float:
        return self.stock / self.ours


@dataclass
class Measured:
    seconds: float
    memory: int  # All processes together, with shared pages counted once.
    largest_process: int
    epochs: list[float] = field(default_factory=list)
    updates: int = 0
    report: Any = None
    scores: dict[str, float] = field(default_factory=dict)

    @property
    def steady_epoch(self) -> float:
        """The first includes tracing. The mean covers all sizes of the growing batch."""
        return statistics.mean(self.epochs[1:] or [math.nan])


def copy_project(source: Path, folder: Path, edits: Sequence[Edit]) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(source, folder, copy_function=shutil.copyfile)
    for path in [folder, *folder.rglob("*")]:
        path.chmod(0o755 if path.is_dir() else 0o644)
    for edit in edits:
        edit(folder)


def run_quietly(command: Sequence[str], folder: Path, **variables: str) -> Any:
    """For a job that times itself, whose core a watcher would share. Returns its `result.json`."""
    result, environment = folder / "result.json", {**os.environ, **variables}
    result.write_text("null")
    with open(folder / "log.txt", "a") as log:
        limited = ["timeout", str(_TIMEOUT), *command]
        if subprocess.call(limited, cwd=folder, env=environment, stdout=log, stderr=log):
            raise SystemExit(f"A job failed: see {log.name}")
    return json.loads(result.read_text())


def watch(
    command: Sequence[str], folder: Path, until: Callable[[], bool] = bool, /, **variables: str
) -> Measured:
    """Kills the command if `until` comes true before it has ended."""
    environment = {**os.environ, "RASA_TELEMETRY_ENABLED": "false", **variables}
    environment.pop("HVD_RASA", None)
    start, together, largest = time.perf_counter(), 0, 0
    with open(folder / "log.txt", "a") as log:
        limited = ["timeout", str(_TIMEOUT), *command]
        process = psutil.Popen(limited, cwd=folder, env=environment, stdout=log, stderr=log)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                sizes = [child.memory_info() for child in process.children(recursive=True)]
                shared = max((size.shared for size in sizes), default=0)
                together = max(together, shared + sum(size.rss - size.shared for size in sizes))
                largest = max([largest, *(size.rss for size in sizes)])
            if until():
                for each in [*process.children(recursive=True), process]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        each.kill()
                return Measured(time.perf_counter() - start, together, largest)
            time.sleep(0.25)
    if process.returncode:
        raise SystemExit(f"A command failed with status {process.returncode}: see {log.name}")
    return Measured(time.perf_counter() - start, together, largest)
