"""Runs commands on real ranks, with a time limit, and checks that no process is left."""

import os
import subprocess
import sys
import tempfile
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

import psutil

CHECKOUT = Path(__file__).parents[1]
# The limit only ends a hang, so it is far more than a command takes on an overloaded machine.
TIMEOUT = 1200


@dataclass
class Run:
    status: int
    output: str
    seconds: float

    def succeeded(self):
        assert self.status == 0, self.output[-8000:]
        return self


def mpirun(ranks):
    """With a set number of threads no rank is pinned, so two jobs' rank 0 need not share a core."""
    options = ["--oversubscribe", "--bind-to", "none", "-x", "HVD_RASA_THREADS=1"]
    return ["mpirun", *options, "-np", str(ranks)]


def horovodrun(ranks):
    return ["horovodrun", "-np", str(ranks)]


def supervised(*options):
    return ["env", "HVD_RASA_THREADS=1", "hvd-rasa", "run", *options]


class Started:
    """A command that is still running."""

    def __init__(self, command, cwd=None, timeout=TIMEOUT, **variables):
        self._mark, self._log = uuid.uuid4().hex, tempfile.TemporaryFile()  # noqa: SIM115
        environment = {
            **os.environ,
            "RASA_TELEMETRY_ENABLED": "false",
            "TF_CPP_MIN_LOG_LEVEL": "2",
            "PYTHONPATH": f"{CHECKOUT}:{CHECKOUT}/tests/start_up",
            # Horovod's thread and OpenMP's would spin on cores that other ranks need.
            "HOROVOD_CYCLE_TIME": "10",
            "OMP_WAIT_POLICY": "passive",
            "HVD_RASA_PLACEMENT": "split",  # Left to itself, each small model takes one rank.
            **{name: str(value) for name, value in variables.items()},
            "HOROVOD_STARTED_BY_TEST": self._mark,
        }
        self._start, self._timeout = time.monotonic(), timeout
        streams = {"stdin": subprocess.DEVNULL, "stdout": self._log, "stderr": self._log}
        self.launcher = subprocess.Popen(
            list(map(str, command)), cwd=cwd, env=environment, **streams
        )

    @property
    def output(self):
        return os.pread(self._log.fileno(), 1 << 26, 0).decode(errors="replace")

    def wait_until(self, condition):
        """`condition` is a function, or text that the output must come to hold."""
        while True:
            # This is asked first, since a command may meet the condition just as it ends.
            is_over = self.launcher.poll() is not None or self._seconds() > self._timeout
            if condition() if callable(condition) else condition in self.output:
                return
            if is_over:
                raise AssertionError(f"it ended too soon: {self.finish().output[-8000:]}")
            time.sleep(0.01)

    def rank(self, number):
        return next(
            process
            for process in _processes_marked(self._mark)
            if str(number) in map(process.info["environ"].get, ("OMPI_COMM_WORLD_RANK", "PMI_RANK"))
        )

    def finish(self, within=None):
        try:
            status = self.launcher.wait(within or self._timeout - self._seconds())
        except subprocess.TimeoutExpired:
            raise AssertionError(f"it did not end: {self.output[-8000:]}") from None
        finally:
            _, left = psutil.wait_procs(_processes_marked(self._mark), timeout=15)
            for process in left:
                process.kill()
        assert not left, f"processes outlived the command: {left}"
        return Run(status, self.output, self._seconds())

    def _seconds(self):
        return time.monotonic() - self._start


def run(command, cwd=None, timeout=TIMEOUT, **variables):
    return Started(command, cwd, timeout, **variables).finish()


def run_script(ranks, script, *arguments, **options):
    return run([*mpirun(ranks), sys.executable, script, *arguments], **options)


def run_tests(launcher, folder, tests, **variables):
    """Each rank is a pytest of its own. Tests are named in full, so that a rename is an error."""
    options = ["-xq", "--capture=no", "--tb=short", "-p", "no:cacheprovider"]
    names = [f"{folder}/{test}" for test in tests]
    command = [*launcher, sys.executable, "-m", "pytest", *options, *names]
    return run(command, CHECKOUT, 1800, PYTEST_DISABLE_PLUGIN_AUTOLOAD=1, **variables).succeeded()


def _processes_marked(mark):
    return [
        process
        for process in psutil.process_iter(["environ"])
        if (process.info["environ"] or {}).get("HOROVOD_STARTED_BY_TEST") == mark
    ]
