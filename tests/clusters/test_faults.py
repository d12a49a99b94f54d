"""Ranks that fall silent, and signals. Faults within a training are tested with each host."""

import signal
import sys

import pytest

from tests.ranks import Started, mpirun, run

pytestmark = pytest.mark.slow
JOINS = "import ctypes, time, hvd_rasa; hvd_rasa.init(); print('joined', flush=True); "
WAITS = [sys.executable, "-c", JOINS + "time.sleep(100)"]


@pytest.mark.parametrize("rank", [0, 2])
def test_a_frozen_rank_is_named_once(rank):
    job = Started([*mpirun(3), *WAITS], HVD_RASA_TIMEOUT=4)
    job.wait_until(lambda: job.output.count("joined") == 3)
    job.rank(rank).suspend()
    done = job.finish(within=30)
    assert done.status != 0 and done.output.count("gave no sign of life for 4 s") == 1
    assert f"error: rank {rank} on " in done.output


def test_a_long_call_that_holds_pythons_lock_is_no_fault():
    script = JOINS + "ctypes.PyDLL(None).sleep(8 * hvd_rasa.rank())"
    run([*mpirun(2), sys.executable, "-c", script], HVD_RASA_TIMEOUT=3).succeeded()


def test_a_host_that_is_cut_off_is_named_and_no_rank_is_left(hosts):
    job = Started([*hosts.launcher("mpirun", 1), *WAITS], HVD_RASA_TIMEOUT=4)
    job.wait_until(lambda: job.output.count("joined") == 2)
    hosts.ip("beta", "link", "set", "link0", "down")
    done = job.finish(within=34)
    assert done.status != 0 and done.output.count("rank 1 on beta gave no sign of life") == 1


SAVES = """
from hvd_rasa.cluster.job import current_job
stopper = current_job().stopper
with stopper.catching_signals(), stopper.with_unsaved_work():
    print("training", flush=True)
    while not stopper.signal:
        time.sleep(0.01)
    time.sleep(hvd_rasa.rank())
    print("saved", flush=True)
    stopper.saved()
"""


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_to_one_rank_ends_the_job_once_all_have_saved(how):
    job = Started([*mpirun(3), sys.executable, "-c", f"{JOINS}\n{SAVES}"])
    job.wait_until(lambda: job.output.count("training") == 3)
    (job.launcher if how == signal.SIGUSR1 else job.rank(1)).send_signal(how)
    done = job.finish(within=30)
    assert done.status == 128 + how and done.output.count(f"stopped by {how.name}") == 1
    assert done.output.count("saved") == 3
