"""Run on three ranks by test_cluster.py."""

import sys
import time

from hvd_rasa.cluster.job import current_job

job = current_job()
sys.excepthook = lambda kind, error, _: job.failures.fail(f"{kind.__name__}: {error}")

import numpy as np
import psutil

from hvd_rasa.cluster.collectives.group import Group
from hvd_rasa.cluster.collectives.shared_memory import share

world = job.world

if world.rank == 0:
    time.sleep(2)
before = time.process_time()
world.barrier()
assert time.process_time() - before < 0.4, "a waiting rank spins"


def private_memory():
    info = psutil.Process().memory_info()
    return info.rss - info.shared


two_nodes = Group(world.comm.Split(int(world.rank == 1)))
for node in (job.node, two_nodes):
    data = {"large": np.arange(1 << 24), "none": np.empty(0)} if world.rank == 1 else None
    before = private_memory()
    shared = share(data, 1, world, node)
    assert shared["large"].sum() == (1 << 23) * ((1 << 24) - 1) and shared["none"].size == 0
    assert private_memory() - before < 1 << 24, "a rank holds its own copy"

from hvd_rasa.cluster.collectives.group import Lockstep

assert Lockstep(world).comm is Lockstep(world).comm is not world.comm

from hvd_rasa.cluster.control import remote_calls


def square_slowly(number):
    time.sleep(0.1)
    return number**2, world.rank


def helper():
    return square_slowly if world.rank == 1 else None


remote_calls.rank0_server()
if world.rank == 0:
    squares, workers = zip(*remote_calls.map_with_help(square_slowly, helper, range(40)))
    assert squares == tuple(x**2 for x in range(40)) and set(workers) == {0, 1}
remote_calls.help_until_all_wait()
taken = world.allgather(list(remote_calls.claims("models", [3, 0, 2, 1])))
assert sorted(sum(taken, [])) == [0, 1, 2, 3]
