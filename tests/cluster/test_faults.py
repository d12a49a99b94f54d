"""Ranks that fall silent, and signals. Faults within a training are tested with each framework."""

import os
import re
import signal
import sys
import time

import psutil
import pytest

from tests.ranks import Started, horovodrun, mpirun, run

pytestmark = [pytest.mark.slow, pytest.mark.one_stack]
JOINS = "import ctypes, os, time, hvd_rasa; hvd_rasa.init(); print('joined', flush=True); "
WAITS = [sys.executable, "-c", JOINS + "time.sleep(1000)"]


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


def test_a_node_that_is_cut_off_is_named_and_no_rank_is_left(nodes):
    job = Started([*nodes.launcher("mpirun", 1), *WAITS], HVD_RASA_TIMEOUT=4)
    job.wait_until(lambda: job.output.count("joined") == 2)
    nodes.ip("beta", "link", "set", "link0", "down")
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


def test_ranks_save_and_end_when_horovodrun_has_gone():
    job = Started([*horovodrun(2), sys.executable, "-c", f"{JOINS}\n{SAVES}"])
    job.wait_until(lambda: job.output.count("training") == 2)
    ranks = [job.rank(0), job.rank(1)]
    job.launcher.terminate()
    assert not psutil.wait_procs(ranks, timeout=30)[1]
    output = job.finish().output
    assert output.count("saved") == 2 and output.count("since the launcher has gone") == 1


def test_a_job_outlives_the_shell_that_put_it_in_the_background(tmp_path):
    script = JOINS + "\nwhile not os.path.exists('go on'): time.sleep(0.05)\n"
    # The sleep gives the ranks time to look for their launcher a few times.
    script += "time.sleep(3); print('finished', flush=True)"
    shell = ["sh", "-c", '"$@" & sleep 1000', "sh"]
    job = Started([*shell, *horovodrun(2), sys.executable, "-c", script], tmp_path)
    job.wait_until(lambda: job.output.count("joined") == 2)
    ranks = [job.rank(0), job.rank(1)]
    (sleeper,) = [x for x in psutil.Process(job.launcher.pid).children() if x.name() == "sleep"]
    sleeper.terminate()
    job.launcher.wait()
    (tmp_path / "go on").touch()
    assert not psutil.wait_procs(ranks, timeout=30)[1]
    assert job.finish().output.count("finished") == 2


DEADLOCKS = {
    "own MPI call": """
from mpi4py import MPI
def own_barrier():
    MPI.COMM_WORLD.barrier()
""",
    "Horovod": """
import tensorflow as tf
weight, optimizer = tf.Variable(1.0), hvd_rasa.DistributedOptimizer("sgd")
step = tf.function(lambda: optimizer.apply_gradients([(tf.constant(1.0), weight)]))
def own_barrier():
    step()
for _ in range(3):
    step()
""",
}
# Rank 0 must not exit: Horovod would then shut down, which gives rank 1 an error at once.
PARTS = """
from hvd_rasa.cluster.job import current_job
def our_barrier():
    current_job().world.barrier()
own_barrier() if hvd_rasa.rank() else our_barrier()
"""


@pytest.mark.parametrize("kind", DEADLOCKS)
def test_a_deadlock_is_named_with_where_each_rank_waits(kind, tmp_path):
    (tmp_path / "job.py").write_text(JOINS + DEADLOCKS[kind] + PARTS)
    command = [*mpirun(2), sys.executable, tmp_path / "job.py"]
    done = run(command, HVD_RASA_TIMEOUT=3, HVD_RASA_TRANSPORT="horovod")
    assert done.status != 0 and done.output.count("deadlock: the ranks have waited") == 1
    assert re.search(r"rank 0: .*in our_barrier \(.*job.py:", done.output)
    # The drift check goes by the clock, so rank 1 may wait in it before it reaches Horovod.
    assert re.search(r"rank 1: .*in own_barrier \(.*job.py:", done.output)


WORKS_THEN_SLEEPS = """
if hvd_rasa.rank():
    end = time.time() + 5
    while time.time() < end:
        pass
    print("worked", flush=True)
    open("gate").read()
"""


def test_a_rank_that_sleeps_gets_a_warning_and_one_that_works_gets_none(tmp_path):
    os.mkfifo(tmp_path / "gate")
    command = [*mpirun(2), sys.executable, "-c", JOINS + WORKS_THEN_SLEEPS]
    job = Started(command, tmp_path, HVD_RASA_TIMEOUT=2)
    job.wait_until(lambda: "worked" in job.output and "no rank has moved" in job.output)
    time.sleep(3)  # This leaves time for a second warning.
    (tmp_path / "gate").write_text("")
    output = job.finish().succeeded().output
    assert output.count("no rank has moved") == output.rpartition("worked")[2].count("no rank") == 1
