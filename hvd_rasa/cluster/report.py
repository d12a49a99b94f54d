"""Where each rank's time and memory go: the JSON report, the closing summary, and status lines."""

from __future__ import annotations

import contextlib
import json
import math
import numbers
import os
import resource
import threading
import time
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Dict, Iterator, Mapping, TypedDict

import psutil

from hvd_rasa.cluster.job import current_job
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.util import notices
from hvd_rasa.util.console import counted, duration, show_status, silence
from hvd_rasa.util.files import whole_file

VERSION = 1
PHASES = ("preparation", "input", "compute", "communication", "waiting")
OUTSIDE_COMPONENTS = "command"
Report = Dict[str, Any]  # As JSON holds it: the whole file, or one rank's part.
# A span of the timeline lasts this long, or this share of the time so far, which keeps them few.
_SHORTEST_SPAN, _SPAN_SHARE = 0.25, 0.005
# Shorter jobs are mostly start-up, and there is little to gain.
_WORTH_ADVICE_SECONDS = 30
_WAITING_TOO_MUCH = 0.4
_SECONDS = 9  # A model's own lines of progress come sooner.
_SECONDS_ON_A_TERMINAL = 1
_POLL_SECONDS = 0.25


class TimelineSpan(TypedDict):
    component: str
    seconds: dict[str, float]  # By phase.


@dataclass
class Account:
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PHASES, 0.0))
    steps: int = 0
    examples: int = 0
    bytes_sent: int = 0
    epoch_seconds: list[float] = field(default_factory=list)
    peak_memory: int = 0
    snapshot_seconds: list[float] = field(default_factory=list)
    engine: str | None = None
    epoch_logs: list[dict[str, float | None]] = field(default_factory=list)

    def log_epoch(self, epoch: int, logs: Mapping[str, object]) -> None:
        figures = {key: float(x) for key, x in logs.items() if isinstance(x, numbers.Real)}
        finite = {key: x if math.isfinite(x) else None for key, x in figures.items()}
        self.epoch_logs.append({**finite, "epoch": epoch + 1})

    def as_json(self) -> dict[str, Any]:
        speed = self.examples / sum(self.epoch_seconds) if self.epoch_seconds else None
        return {**vars(self), "examples_per_second": speed}


class Stopwatch:
    """Charges every moment since the process started to one component and one phase."""

    def __init__(self) -> None:
        self.restart(time.time() - psutil.Process().create_time())

    def restart(self, seconds_ago: float = 0) -> None:
        self._accounts: dict[str, Account] = defaultdict(Account)
        self._component, self._phase, self._task = OUTSIDE_COMPONENTS, "preparation", "starting"
        self._start = self._since = self._span_end = time.perf_counter() - seconds_ago
        self._timeline: list[TimelineSpan] = []
        self.slow_paths: list[str] = []  # Each says what made a model slower than it could be.
        self.cache_hits: list[str] = []
        self.model: str | None = None
        self.heading = ""  # Such as the fold that this rank is working on.

    def elapsed(self) -> float:
        return time.perf_counter() - self._start

    def begin(self, task: str) -> None:
        """Names the work outside any component from now on, such as "reading the project"."""
        self._task = task

    def describe(self) -> str:
        if self._component != OUTSIDE_COMPONENTS:
            is_setting_up = self._phase == "preparation" and not self.account.steps
            verb = "setting up" if is_setting_up else "training"
            return f"{self.heading}{verb} {self._component}"
        is_waiting = self._phase == "waiting"
        return "other ranks are still at work" if is_waiting else self.heading + self._task

    @property
    def account(self) -> Account:
        return self._accounts[self._component]

    @contextlib.contextmanager
    def phase(self, phase: str, component: str | None = None) -> Iterator[None]:
        before = self._component, self._phase
        self._switch(component or self._component, phase)
        try:
            yield
        finally:
            self._switch(*before)

    @contextlib.contextmanager
    def saving_snapshot(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.account.snapshot_seconds.append(time.perf_counter() - start)

    def as_json(self) -> dict[str, Any]:
        self._switch(self._component, self._phase)
        self.account.peak_memory = peak_memory()
        components = {name: account.as_json() for name, account in self._accounts.items()}
        return {
            "peak_memory": peak_memory(),
            "components": components,
            "timeline": self._timeline,
            "slow_paths": self.slow_paths,
        }

    def _switch(self, component: str, phase: str) -> None:
        now = time.perf_counter()
        self.account.seconds[self._phase] += now - self._since
        if self._since >= self._span_end:
            self._timeline.append({"component": self._component, "seconds": {}})
            self._span_end = self._since + max(_SHORTEST_SPAN, _SPAN_SHARE * (now - self._start))
        span = self._timeline[-1]["seconds"]
        span[self._phase] = span.get(self._phase, 0) + now - self._since
        if component != self._component:
            self.account.peak_memory, self._span_end = peak_memory(), now
        self._component, self._phase, self._since = component, phase, now


stopwatch = Stopwatch()


def peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024)


def check_report_path(path: str | None) -> None:
    """Makes the report's folder now, so that a bad path fails before training and not after."""
    if not path:
        return
    folder = os.path.dirname(path)
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise HvdRasaError(
            f"HVD_RASA_REPORT={path}: {folder} cannot be made: {error.strerror}."
        ) from None
    if os.path.isdir(path):
        raise HvdRasaError(f"HVD_RASA_REPORT={path} is a folder. Name a file.")
    if os.path.exists(path) and not _is_replaceable(path):
        raise HvdRasaError(f"HVD_RASA_REPORT={path} exists, and is no report. Name another file.")
    if not os.access(folder, os.W_OK):
        raise HvdRasaError(f"HVD_RASA_REPORT={path}: {folder} is read-only.")


def _is_replaceable(path: str) -> bool:
    with contextlib.suppress(OSError, ValueError, TypeError):
        if os.path.isfile(path):
            text = Path(path).read_bytes()
            return not text or {"version", "ranks"} <= set(json.loads(text))
    return False


def own_report() -> Report:
    job = current_job()
    device = {name: getattr(job.device, name) for name in ("threads", "memory", "gpu")}
    return {"rank": job.world.rank, "host": job.device.node, **device, **stopwatch.as_json()}


def placement_of(ranks: list[Report]) -> dict[str, list[int]]:
    """Returns the ranks that trained each model."""
    teams = defaultdict(list)
    for rank in ranks:
        for name, account in rank["components"].items():
            if account["steps"] or account.get("engine"):
                teams[name].append(rank["rank"])
    return dict(teams)


def finish_report(ranks: list[Report]) -> Report:
    """For rank 0, with every rank's `own_report`. Writes the file if the setting asks for it."""
    report = {
        "version": VERSION,
        "wall_seconds": stopwatch.elapsed(),
        "model": stopwatch.model,
        "placement": placement_of(ranks),
        "cache_hits": stopwatch.cache_hits,
        "ranks": ranks,
    }
    if path := current_job().settings.report:
        with whole_file(path) as file:
            file.write(json.dumps(report, indent=1).encode() + b"\n")
    return report


def summarise_report(report: Report) -> str:
    ranks, first = report["ranks"], report["ranks"][0]["components"]
    wall = sum(sum(account["seconds"].values()) for account in first.values())
    made = f"trained {report['model']}" if report.get("model") else "finished"
    lines = [f"{made} in {duration(wall)} on {counted(len(ranks), 'rank')}"]
    outside = first[OUTSIDE_COMPONENTS]["seconds"]
    busy = sum(outside.values()) - outside["waiting"] - outside["compute"]
    lines.append(f"  starting, preparing and saving: {duration(busy)}")
    for name, team in placement_of(ranks).items():
        account = ranks[team[0]]["components"][name]
        total = sum(account["seconds"].values())
        shares = [
            f"{phase} {seconds / total:.0%}"
            for phase, seconds in account["seconds"].items()
            if seconds >= total / 20
        ]
        where = f"rank {team[0]}" if len(team) == 1 else counted(len(team), "rank")
        lines.append(f"  {name}: {duration(total)} on {where} ({', '.join(shares)})")
    if outside["compute"]:
        lines.append(f"  testing: {duration(outside['compute'])} on rank 0")
    if hits := report.get("cache_hits"):
        lines.append(f"  from the cache: {', '.join(hits)}")
    if advice := _advice(report, wall):
        lines.append(f"  advice: {advice}")
    return "\n".join(lines)


def _advice(report: Report, wall: float) -> str | None:
    ranks = report["ranks"]
    if slow_paths := [line for rank in ranks for line in rank.get("slow_paths", ())]:
        return slow_paths[0]
    waited = sum(x["seconds"]["waiting"] for rank in ranks for x in rank["components"].values())
    share = waited / (wall * len(ranks))
    if wall < _WORTH_ADVICE_SECONDS or len(ranks) == 1:
        return None
    if share < _WAITING_TOO_MUCH:
        return _too_small(ranks)
    enough = min(len(ranks) - 1, max(1, round((1 - share) * len(ranks))))
    return f"the ranks waited for {share:.0%} of their time, so try {counted(enough, 'rank')}."


def _too_small(ranks: list[Report]) -> str | None:
    for name, team in placement_of(ranks).items():
        seconds = ranks[team[0]]["components"][name]["seconds"]
        fixed = seconds["communication"] + seconds["waiting"]
        steps = fixed + seconds["compute"] + seconds["input"]
        if len(team) > 1 and steps >= _WORTH_ADVICE_SECONDS and fixed >= steps / 2:
            return (
                f"{name} is too small to gain from more ranks: communication and waiting took "
                f"{fixed / steps:.0%} of its steps' time."
            )
    return None


@contextlib.contextmanager
def breaking_silence() -> Iterator[None]:
    """For rank 0."""
    ended = threading.Event()
    longest = _SECONDS_ON_A_TERMINAL if notices.has_terminal() else _SECONDS

    def watch() -> None:
        while not ended.wait(_POLL_SECONDS):
            if silence.seconds() >= longest:
                elapsed = duration(stopwatch.elapsed())
                show_status(f"{stopwatch.describe()} ({elapsed} since the job began)")

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()
