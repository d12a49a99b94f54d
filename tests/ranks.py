"""Runs commands on real ranks, with a time limit, and checks that no process is left."""

import os
import subprocess
import sys
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

import psutil

CHECKOUT = Path(__file__).parents[1]


@dataclass
class Run:
    status: int
    output: str
    seconds: float

    def succeeded(self):
        assert self.status == 0, self.output[-8000:]
        return self


def mpirun(ranks):
    return ["mpirun", "--oversubscribe", "--bind-to", "none", "-np", str(ranks)]


def horovodrun(ranks):
    return ["horovodrun", "-np", str(ranks)]


def run(command, cwd=None, timeout=600, **variables):
    mark = uuid.uuid4().hex
    environment = {
        **os.environ,
        "RASA_TELEMETRY_ENABLED": "false",
        "TF_CPP_MIN_LOG_LEVEL": "2",
        "PYTHONPATH": str(CHECKOUT),
        "STARTED_BY_TEST": mark,
        **{name: str(value) for name, value in variables.items()},
    }
    start = time.monotonic()
    try:
        done = subprocess.run(
            [str(word) for word in command],
            cwd=cwd,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=timeout,
        )
    finally:
        _, left = psutil.wait_procs(_processes_marked(mark), timeout=3)
        for process in left:
            process.kill()
    assert not left, f"processes outlived the command: {left}"
    return Run(done.returncode, done.stdout, time.monotonic() - start)


def run_script(ranks, script, *arguments, **options):
    return run([*mpirun(ranks), sys.executable, script, *arguments], **options)


def _processes_marked(mark):
    return [
        process
        for process in psutil.process_iter(["environ"])
        if (process.info["environ"] or {}).get("STARTED_BY_TEST") == mark
    ]
