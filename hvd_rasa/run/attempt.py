"""Runs mpirun once: shows its output, passes a signal on to the ranks, and tells how it ended.

The output is shown as whole lines with no rank prefixes, and one progress bar.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import selectors
import shutil
import signal
import subprocess
import sys
import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Callable, Iterator, Mapping, NamedTuple, Sequence, TextIO

import psutil

from hvd_rasa.cluster.launcher import MPI_VARIABLES
from hvd_rasa.run.mpirun import TAGS
from hvd_rasa.util.console import bar, duration
from hvd_rasa.util.notices import ERROR, LOST, MARK, PROGRESS, STOPPED, Notice

_RULE = b"-" * 74
_POLL_SECONDS = 0.1
_SECONDS_TO_SAVE = 30  # The ranks give each other 25.
_SECONDS_TO_END = 8
# The ways in which the three launchers say that a signal has ended a rank.
_KILLED = re.compile(r"(?:rank (\d+) [\s\S]{0,200}?exited\s+on\s+signal|\(signal) (\d+)")
# TensorFlow prints these as it loads, whatever TF_CPP_MIN_LOG_LEVEL says.
_NOISE = re.compile(
    r"All log messages before absl::InitializeLog|computation placer already registered"
    r"|Unable to register cu(DNN|FFT|BLAS) factory|oneDNN custom operations are on"
)


@dataclass
class Ending:
    status: int = 0
    failure: Notice | None = None  # The first that a rank told of.
    said: list[str] = field(default_factory=list)  # By mpirun itself.

    @property
    def death(self) -> str | None:
        """Describes it if a rank died. An error of the user's is no death, and would come again."""
        killed = _KILLED.search("\n".join(self.said))
        kind = self.failure.kind if self.failure else None
        if self.failure and kind == LOST:
            return self.failure.text
        # After an error, MPICH kills the other ranks and reports that.
        if killed and (kind != ERROR or self.status > 128):
            return f"{f'rank {killed[1]}' if killed[1] else 'a rank'} {_died_of(int(killed[2]))}"
        if self.status < 0:
            return f"the job {_died_of(-self.status)}"
        if kind == STOPPED:
            return "the ranks were stopped by a signal"
        return None


def _died_of(number: int) -> str:
    hint = ", as happens when memory runs out" if number == signal.SIGKILL else ""
    return f"was ended by signal {number} ({signal.strsignal(number)}){hint}"


class Attempt:
    def __init__(
        self, words: Sequence[str], environment: Mapping[str, str], tag: bytes | None, stdin: bool
    ) -> None:
        # In a session of its own, mpirun does not see Ctrl-C, at which it would kill the ranks.
        self._process = process = subprocess.Popen(
            words,
            env=environment,
            stdin=None if stdin else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        self._is_mpirun, self._screen, self._ending = bool(tag), Screen(), Ending()
        self._ending_signal = signal.SIGINT if tag == TAGS["Open MPI 5"] else signal.SIGTERM
        self._streams = selectors.DefaultSelector()
        for pipe, shown in ((process.stdout, sys.stdout), (process.stderr, sys.stderr)):
            assert pipe
            self._streams.register(pipe, selectors.EVENT_READ, (Lines(tag), shown))
        self._steps: list[tuple[float, Callable[[], object]]] = []  # What to do when, to end it.
        self._is_stopping = False

    def wait(self) -> Ending:
        """It can be called again after an exception, such as KeyboardInterrupt."""
        while self._process.poll() is None:
            self._read(_POLL_SECONDS)
            if self._steps and time.monotonic() >= self._steps[0][0]:
                self._steps.pop(0)[1]()
        while self._read(_POLL_SECONDS):
            pass
        for key in list(self._streams.get_map().values()):
            self._close(key)
        self._screen.draw("")
        self._ending.status = self._process.returncode
        return self._ending

    def stop(self, number: int) -> None:
        """Gives the ranks time for a snapshot. A second call does not."""
        if self._is_stopping:
            self._end_after(0)
            return
        self._is_stopping = True
        # mpirun kills the ranks a second after a SIGTERM, so that goes straight to those on this
        # node, which tell the others. It does pass SIGUSR1 on and wait.
        ranks = self._ranks_here() if number != signal.SIGUSR1 else []
        for rank in ranks:
            with contextlib.suppress(psutil.Error):
                rank.terminate()
        if not ranks:
            self._process.send_signal(signal.SIGUSR1)
        self._end_after(_SECONDS_TO_SAVE)

    def _end_after(self, seconds: float) -> None:
        when = time.monotonic() + seconds
        end = functools.partial(self._process.send_signal, self._ending_signal)
        self._steps = [(when, end), (when + _SECONDS_TO_END, self._kill)]

    def _kill(self) -> None:
        for process in self._family():
            with contextlib.suppress(psutil.Error):
                process.kill()

    def _family(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.Error):
            top = psutil.Process(self._process.pid)
            return [top, *top.children(recursive=True)]
        return []

    def _ranks_here(self) -> list[psutil.Process]:
        if not self._is_mpirun:
            return self._family()[:1]
        parents = {}
        for process in self._family():
            with contextlib.suppress(psutil.Error):
                if any(map(process.environ().get, MPI_VARIABLES)):
                    parents[process] = process.parent()
        return [process for process, parent in parents.items() if parent not in parents]

    def _read(self, seconds: float) -> bool:
        """Returns whether anything came."""
        ready = self._streams.select(seconds)
        for key, _ in ready:
            if not (chunk := os.read(key.fd, 1 << 16)):
                self._close(key)
            for each in key.data[0].add(chunk) if chunk else ():
                self._take(each, key)
        unfinished = (key.data[0].unfinished() for key in self._streams.get_map().values())
        self._screen.draw(self._screen.progress() or max(unfinished, default=""))
        return bool(ready)

    def _close(self, key: selectors.SelectorKey) -> None:
        self._streams.unregister(key.fileobj)
        for pipe in (self._process.stdout, self._process.stderr):
            if pipe and pipe is key.fileobj:
                pipe.close()
        for line in key.data[0].end():
            self._take(line, key)

    def _take(self, each: Line | Notice, key: selectors.SelectorKey) -> None:
        if isinstance(each, Line):
            if each.is_from_rank:
                self._screen.write(each.text, key.data[1])
            else:
                self._ending.said.append(each.text)
        elif each.kind == PROGRESS:
            self._screen.note(each)
        elif not self._ending.failure:
            self._ending.failure = each
            if not self._is_stopping:  # mpirun may wait for ever for a node that is gone.
                self._end_after(0 if each.kind == LOST else _SECONDS_TO_SAVE)


class Line(NamedTuple):
    text: str
    is_from_rank: bool


class Lines:
    """One of mpirun's two streams, in which pieces of the ranks' lines arrive in any order."""

    def __init__(self, tag: bytes | None) -> None:
        """Without a `tag`, the stream is that of a single rank."""
        self._tag = re.compile(tag) if tag else None
        self._tail = self._writer = b""
        # It tags only the first line of each write, and rules off its own messages with dashes.
        self._tags_writes = tag == TAGS["Open MPI 5"]
        self._begun: dict[bytes, bytes] = defaultdict(bytes)  # By rank. mpirun's own has none.

    def add(self, chunk: bytes) -> Iterator[Line | Notice]:
        *whole, self._tail = (self._tail + chunk).split(b"\n")
        for line in whole:
            rank = self._sort(line)
            text, mark, notice = self._begun.pop(rank).partition(MARK.encode())
            if mark:
                self._begun[rank] = text
                yield Notice(*json.loads(notice))
            elif not _NOISE.search(shown := _as_shown(text)):
                yield Line(shown, bool(rank))

    def end(self) -> Iterator[Line]:
        self._sort(self._tail)
        for rank, text in self._begun.items():
            if text and MARK.encode() not in text:
                yield Line(_as_shown(text), bool(rank))

    def unfinished(self) -> str:
        """Such as a prompt, or a bar of the user's own."""
        tail = self._tag.sub(b"", self._tail) if self._tag else self._tail
        return _as_shown(tail.partition(MARK[:1].encode())[0])

    def _sort(self, line: bytes) -> bytes:
        """Adds each piece to its rank's line, and returns the rank of the last."""
        pieces = (
            [b"" if line == _RULE else self._writer, *self._tag.split(line)]
            if self._tag
            else [b"0", line]
        )
        for rank, piece in zip(pieces[::2], pieces[1::2]):
            self._begun[rank] += piece
        self._writer = pieces[-2] if self._tags_writes and not line.endswith(_RULE) else b""
        return pieces[-2]


def _as_shown(text: bytes) -> str:
    """Of a line that redraws itself, only the last state counts."""
    last = text.rstrip(b"\r\b").rpartition(b"\r")[2]
    return last.replace(b"\b", b"").decode(errors="replace")


class Screen:
    """On a terminal, the last line shows the progress of the job, and what is training."""

    def __init__(self) -> None:
        self.is_terminal = sys.stderr.isatty()
        self._models: dict[str, Notice] = {}
        self._status = self._drawn = ""

    def write(self, line: str, stream: TextIO) -> None:
        self.draw("")
        stream.write(line + "\n")
        stream.flush()

    def note(self, notice: Notice) -> None:
        if not notice.name:
            self._status = notice.text
            return
        self._models[notice.name], self._status = notice, ""
        models = self._models.values()
        # A model that has ended has no text. Rounding may keep the last from reaching 1.
        if not any(model.text for model in models) and max(x.done for x in models) > 0.9999:
            self._models.clear()

    def progress(self) -> str:
        if not (models := list(self._models.values())):
            return self._status
        if not (training := [model for model in models if model.text]):
            done = max(model.done for model in models)
            return f"{bar(done)} {done:.0%}, {self._status}".rstrip(", ")
        done = sum(model.done for model in training) / len(training)
        left = [model.seconds_left for model in training if model.seconds_left is not None]
        texts = [f"{duration(max(left))} left"] if left else []
        return f"{bar(done)} {done:.0%}, {', '.join([*texts, *(x.text for x in training)])}"

    def draw(self, status: str) -> None:
        if self.is_terminal and status != self._drawn:
            sys.stderr.write(f"\r\x1b[K{status[: shutil.get_terminal_size().columns - 1]}")
            sys.stderr.flush()
            self._drawn = status
