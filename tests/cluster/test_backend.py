"""The choice of a backend, what Horovod's adds to a step, and its check that ranks are in step."""

import sys
from types import SimpleNamespace

import horovod.tensorflow as hvd
import pytest
import tensorflow as tf

from hvd_rasa.cluster.collectives import backend
from hvd_rasa.cluster.control.deadlock import Turns, Wait, find_mismatch
from hvd_rasa.cluster.devices.allotment import Device
from hvd_rasa.cluster.job import Job
from hvd_rasa.settings import Settings
from tests.ranks import mpirun, run

TWO_RANKS = SimpleNamespace(rank=0, size=2, barrier=lambda doing: None)


@pytest.fixture
def backend_on(monkeypatch):
    """Makes rank 0's backend in a job on these cards. It can be traced, but not run."""

    def make(cards, transport="auto"):
        devices = [Device("node", 1, 1, card and "0", card) for card in cards]
        job = Job(TWO_RANKS, None, devices, Settings(transport=transport), None, None, None)
        monkeypatch.setattr(backend, "current_job", lambda: job)
        monkeypatch.setattr(backend, "horovod", lambda: hvd)
        monkeypatch.setattr(backend, "horovod_calls", backend.HorovodCalls)
        return backend.backend_for(TWO_RANKS)

    return make


def operations(step):
    return tf.function(step).get_concrete_function(tf.TensorSpec([7])).graph.get_operations()


def collectives(step):
    return [op for op in operations(step) if op.type.startswith("Horovod")]


def test_ranks_that_share_a_card_keep_away_from_nccl(backend_on):
    assert isinstance(backend_on("ab"), backend.HorovodBackend)
    assert isinstance(backend_on("aa"), backend.MpiBackend)
    assert isinstance(backend_on([None, None]), backend.MpiBackend)
    for cards, device in {"ab": "", "aa": "/device:CPU:0"}.items():
        chosen = backend_on(cards, "horovod")
        (call,) = collectives(lambda x, chosen=chosen: chosen.allreduce("adding", x))
        assert call.device == device


def test_an_allreduce_takes_no_value_to_the_host(backend_on):
    chosen = backend_on("ab")
    step = operations(lambda x: chosen.allreduce("again", *chosen.allreduce("adding", x, x)))
    assert not [op for op in step if "PyFunc" in op.type]
    counters = [op for op in step if "Variable" in op.type]
    bounds = [op.inputs[1].op for op in step if op.type == "Slice"]
    assert counters and bounds and all("CPU" in op.device for op in counters + bounds)
    for op in step:
        for value in op.inputs if "CPU" in op.device else ():
            assert value.dtype == tf.resource or "CPU" in value.op.device, op


def test_compression_sends_16_bits_that_stay_on_the_device(backend_on):
    chosen = backend_on("ab")
    calls = collectives(lambda x: chosen.allreduce_compressed("adding", x, tf.bfloat16))
    assert [call.inputs[0].dtype for call in calls] == [tf.float16] * 2


def test_only_different_labels_at_the_same_turn_are_a_mismatch():
    adding = Wait(5, "adding", True)
    assert find_mismatch([None, adding, Wait(5, "exiting", False)]) == {1: "adding", 2: "exiting"}
    assert not find_mismatch([adding, adding, Wait(6, "exiting", False)])
    # `Lockstep.labels` lets ranks say different things.
    assert not find_mismatch([Wait(5, "out of batches", False), Wait(5, "training", False)])


def test_a_turn_counts_both_kinds_of_call_and_is_given_once_it_lasts():
    turns = Turns()
    turns.enter_barrier("starting")
    turns.leave_barrier()
    assert [turns.lasting(), turns.lasting()] == [None, None]
    turns.horovod = lambda: (3, "adding")
    assert [turns.lasting(), turns.lasting()] == [None, Wait(4, "adding", True)]


# Rank 0 is slow and eager, but in step until its last call.
OUT_OF_STEP = """
import time, hvd_rasa
hvd_rasa.init()
import tensorflow as tf
from hvd_rasa.cluster.collectives.backend import world_backend
def add(doing):
    return world_backend().allreduce(doing, tf.ones(2))[0]
world_backend()
if hvd_rasa.rank():
    tf.function(lambda: add("adding"))()
    tf.function(lambda: add("still training"))()
else:
    time.sleep(2)
    print("sum", add("adding").numpy(), flush=True)
    {}("validating")
"""


@pytest.mark.slow
@pytest.mark.one_stack
@pytest.mark.parametrize(
    "call", ["world_backend().ranks.barrier", pytest.param("add", marks=pytest.mark.thorough)]
)
def test_a_rank_that_waits_in_horovod_is_found_to_be_out_of_step(call):
    command = [*mpirun(2), sys.executable, "-c", OUT_OF_STEP.format(call)]
    done = run(command, timeout=120, HVD_RASA_TRANSPORT="horovod", HVD_RASA_TIMEOUT=5)
    message = "out of step: rank 0 is validating, but rank 1 is still training"
    assert done.status != 0 and done.output.count(message) == 1, done.output
    assert "sum [2. 2.]" in done.output
