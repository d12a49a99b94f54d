"""Chooses the ranks of a job, starts it, and starts it again whenever a rank has died."""

from __future__ import annotations

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Sequence

from hvd_rasa.cluster.launcher import MPI_ADVICE, refuse_unjoined_ranks
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.run.attempt import Attempt, Ending
from hvd_rasa.run.mpirun import TAGS, Mpirun, Slots, capacity, fill, is_here, search_path
from hvd_rasa.settings import read_settings
from hvd_rasa.util import notices
from hvd_rasa.util.console import counted, logger

RESTARTS = 3
_SECONDS_TO_ANSWER = 30


class Outcome(NamedTuple):
    status: int
    cause: str  # Of a failure. It has been shown already.


@dataclass
class Launch:
    command: Sequence[str]
    ranks: int | None = None
    slots: Slots = field(default_factory=dict)  # Empty for this node, or for Slurm's allocation.
    max_restarts: int = RESTARTS
    interface: str | None = None
    ssh_port: int | None = None
    reads_stdin: bool = False

    def __post_init__(self) -> None:
        self._settings, self._job = read_settings(), uuid.uuid4().hex
        self._attempt: Attempt | None = None
        self._signal, self._folder = 0, ""

    def run(self) -> Outcome:
        with tempfile.TemporaryDirectory(prefix="hvd-rasa-run-") as self._folder:
            return self._run_attempts()

    def _run_attempts(self) -> Outcome:
        refuse_unjoined_ranks()
        slots, ranks = self._choose_ranks()
        for restarts in range(self.max_restarts + 1):
            if self._signal:
                return Outcome(128 + self._signal, "stopped")
            ending = self._run_once(ranks, fill(slots, ranks) if slots else {}, restarts)
            if self._signal or not ending.status:
                return self._conclude(ending, None)
            is_error = ending.failure and ending.failure.kind == notices.ERROR
            is_settled = is_error or (ending.death and restarts == self.max_restarts)
            answers = {} if is_settled else self._ask_nodes(slots)
            gone = [node for node, answer in answers.items() if isinstance(answer, str)]
            death = f"{', '.join(gone)} no longer answers" if gone else ending.death
            left = {node: count for node, count in slots.items() if node not in gone}
            if not death or restarts == self.max_restarts or (slots and not left):
                break
            slots, ranks = left, min(ranks, sum(left.values()) or ranks)
            logger.warning(
                f"{death.rstrip('.')}. The job starts again from its last snapshot, on "
                f"{counted(ranks, 'rank')} (restart {restarts + 1} of {self.max_restarts})."
            )
        return self._conclude(ending, death)

    def stop(self, number: int, frame: object = None) -> None:
        """Fits `signal.signal`."""
        self._signal = self._signal or number
        if self._attempt:
            self._attempt.stop(number)

    @cached_property
    def _mpirun(self) -> Mpirun:
        return Mpirun.find(self.interface, self.ssh_port, self._settings.timeout)

    def _choose_ranks(self) -> tuple[dict[str, int], int]:
        """Returns each node's slots, and the number of ranks."""
        ranks = self.ranks or self._settings.ranks
        if not self.slots:
            if not ranks:
                if not shutil.which("mpirun", path=search_path()):
                    ranks, why = 1, f"it uses threads, since there is no MPI. {MPI_ADVICE}"
                elif tasks := os.environ.get("SLURM_NTASKS"):
                    ranks, why = int(tasks), "Slurm's tasks"
                else:
                    ranks, why = capacity()
                logger.info(f"starting {counted(ranks, 'rank')}: {why}")
            return {}, ranks
        slots, answers = {}, self._ask_nodes(self.slots)
        for node, given in self.slots.items():
            answer = answers.get(node) or capacity()
            if isinstance(answer, str):
                raise HvdRasaError(f"{node} does not run {sys.executable} with hvd-rasa: {answer}")
            if not (given or ranks):
                logger.info(f"starting {counted(answer[0], 'rank')} on {node}: {answer[1]}")
            slots[node] = given or (-(-ranks // len(self.slots)) if ranks else answer[0])
        return slots, ranks or sum(slots.values())

    def _ask_nodes(self, nodes: Slots | dict[str, int]) -> dict[str, tuple[int, str] | str]:
        """Returns the capacity of each node but this one, or else why it has not answered."""
        others = [node for node in nodes if not is_here(node)]
        with ThreadPoolExecutor(32) as pool:
            return dict(zip(others, pool.map(self._ask, others)))

    def _ask(self, node: str) -> tuple[int, str] | str:
        """Goes through mpirun, so that it reaches the node as the job does."""
        question = [sys.executable, "-m", capacity.__module__]
        words, environment = self._mpirun.spell(1, {node: 1}, question, os.environ)
        # mpirun gets a SIGINT first, at which it ends the ssh that it has started.
        done = subprocess.run(
            ["timeout", "--signal=INT", "--kill-after=3", str(_SECONDS_TO_ANSWER), *words],
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        answer = re.sub(TAGS[self._mpirun.kind].decode(), "", done.stdout)
        if found := re.search(r"capacity: (\d+) (.*)", answer):
            return int(found[1]), found[2].strip()
        lines = (line for line in done.stderr.splitlines() if line.strip("- "))
        return next(lines, f"it did not answer in {_SECONDS_TO_ANSWER} s.")

    def _run_once(self, ranks: int, nodes: dict[str, int], restarts: int) -> Ending:
        may_restart = restarts < self.max_restarts
        is_tty = sys.stderr.isatty()
        me = notices.Supervisor(self._job, os.getpid(), restarts, may_restart, is_tty, self._folder)
        quiet = {"TF_CPP_MIN_LOG_LEVEL": "2", "PYTHONUNBUFFERED": "1"}
        environment = {**quiet, **os.environ, notices.VARIABLE: json.dumps(me)}
        words, tag, is_local = list(self.command), None, all(map(is_here, nodes))
        if is_local and not (words[0].startswith("-") or shutil.which(words[0])):
            raise HvdRasaError(f"{words[0]}: no such command.")
        if ranks == 1 and is_local and not words[0].startswith("-"):  # One rank needs no MPI.
            environment["HVD_RASA"] = environment.get("HVD_RASA") or "1"
        else:
            words, environment = self._mpirun.spell(ranks, nodes, words, environment)
            tag = TAGS[self._mpirun.kind]
        self._attempt = attempt = Attempt(words, environment, tag, self.reads_stdin)
        if self._signal:
            attempt.stop(self._signal)
        try:
            return attempt.wait()
        except BaseException:  # Such as Ctrl-C in a notebook. The job must not train on unseen.
            attempt.stop(signal.SIGTERM)
            attempt.wait()
            raise
        finally:
            self._attempt = None

    def _conclude(self, ending: Ending, death: str | None) -> Outcome:
        status = 128 - ending.status if ending.status < 0 else ending.status
        failure = ending.failure
        if self._signal and status:
            is_theirs = failure and failure.kind == notices.STOPPED
            name = signal.Signals(self._signal).name
            cause = failure.text.partition(".")[2] if failure and is_theirs else ""
            status, cause = 128 + self._signal, f"stopped by {name}.{cause}"
        elif failure and failure.kind == notices.ERROR and not death:
            return Outcome(status, failure.text)
        elif death:
            cause = f"{death.rstrip('.')}. The job ends, since it has no restart or no node left."
        else:
            sys.stderr.write("".join(f"{line}\n" for line in ending.said))
            if not status:
                return Outcome(0, "")
            cause = f"{self.command[0]} ended with status {status}."
        logger.error(cause)
        return Outcome(status, cause)
