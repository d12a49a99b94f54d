import math
import os
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import threadpoolctl

from hvd_rasa.cluster import cores, devices, job, launcher, pinning
from hvd_rasa.cluster.cores import cores_near, divide_cores, share_of_cores
from hvd_rasa.cluster.devices import (
    Device,
    as_if_shared,
    available_memory,
    container_cores,
    have_own_cards,
)
from hvd_rasa.cluster.gpus import Gpu, parse_gpus
from hvd_rasa.cluster.pinning import Pin
from tests.ranks import run

TABLE = "0, GPU-aa, 100, 00000000:3B:00.0\n1, GPU-bb, 200, 00000000:AF:00.0\n"
SLICED = """GPU 0: NVIDIA A100-SXM4-40GB (UUID: GPU-aa)
GPU 1: NVIDIA A100-SXM4-40GB (UUID: GPU-bb)
  MIG 1c.3g.20gb  Device  0: (UUID: MIG-x)
  MIG 1g.5gb      Device  1: (UUID: MIG-y)
"""


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    """Claiming a device sets variables, which must not reach other tests."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("CUDA_", "SLURM_"))}
    monkeypatch.setattr(os, "environ", kept)


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.fixture
def two_sockets(tmp_path):
    """Four cores, which alternate between the sockets. CPUs n and n + 4 are one core."""
    for cpu in range(8):
        files = {
            "thread_siblings_list": f"{cpu % 4},{cpu % 4 + 4}\n",
            "core_siblings_list": "1,3,5,7\n" if cpu % 2 else "0,2,4,6\n",
        }
        write(tmp_path / f"sys/devices/system/cpu/cpu{cpu}/topology", files)
    return tmp_path


def test_cores_are_divided_among_the_ranks_that_may_use_them():
    eight = set(range(8))
    assert share_of_cores(eight, [eight] * 3, math.inf) == 2
    assert share_of_cores({0, 1}, [{0, 1}, {2, 3}], math.inf) == 2
    assert share_of_cores({0, 1}, [{0, 1}] * 8, math.inf) == 1
    assert share_of_cores(eight, [eight] * 2, quota=2) == 1


def test_ranks_are_bound_only_to_equal_parts_of_shared_cores(tmp_path):
    anywhere = [set(), set()]
    assert divide_cores([{0, 1, 4, 5}] * 2, anywhere, tmp_path) == [{0, 1}, {4, 5}]
    assert divide_cores([{0, 1, 2}] * 2, anywhere, tmp_path) == [{0, 1, 2}] * 2
    assert divide_cores([{0, 1}, {2, 3}], anywhere, tmp_path) == [{0, 1}, {2, 3}]


def test_ranks_share_no_physical_core_and_straddle_no_socket(two_sockets):
    def divided(ranks, cpus=range(8)):
        return divide_cores([set(cpus)] * ranks, [set()] * ranks, two_sockets)

    assert divided(2) == [{0, 2, 4, 6}, {1, 3, 5, 7}]
    assert divided(4) == [{0, 4}, {2, 6}, {1, 5}, {3, 7}]
    assert divided(8) == [{cpu} for cpu in (0, 4, 2, 6, 1, 5, 3, 7)]
    assert divided(2, [0, 4, 2, 6, 1, 3]) == [{0, 4, 2}, {6, 1, 3}]


def test_ranks_take_the_cores_near_their_gpus(two_sockets):
    write(two_sockets, {"sys/bus/pci/devices/0000:af:00.0/local_cpulist": "0-2,7\n"})
    assert cores_near(parse_gpus(TABLE, "", "1")[0].bus, two_sockets) == {0, 1, 2, 7}
    even, odd, all_ = {0, 2, 4, 6}, {1, 3, 5, 7}, set(range(8))
    assert divide_cores([all_] * 2, [odd, even], two_sockets) == [odd, even]
    assert divide_cores([all_] * 3, [odd, odd, even], two_sockets) == [odd, odd, even]
    crowded = divide_cores([all_] * 4, [odd, odd, odd, even], two_sockets)
    assert crowded == [{1, 5}, {3, 7}, {2, 6}, {0, 4}]


def test_threads_that_have_started_are_bound_too():
    before, done = os.sched_getaffinity(0), threading.Event()
    thread = threading.Thread(target=done.wait)
    thread.start()
    try:
        cores.bind_process({max(before)})
        assert os.sched_getaffinity(thread.native_id) == {max(before)}
    finally:
        done.set()
        cores.bind_process(before)


def test_the_limit_on_threads_reaches_a_blas_that_has_loaded():
    np.ones((2, 2)) @ np.ones(2)
    with threadpoolctl.threadpool_limits(2):
        cores.limit_threads(1)
        assert {pool["num_threads"] for pool in threadpoolctl.threadpool_info()} == {1}


def test_limits_of_a_containers_parents_bind(tmp_path):
    files = {
        "proc/self/cgroup": "0::/pod/box\n",
        "sys/fs/cgroup/pod/memory.max": "1000000\n",
        "sys/fs/cgroup/pod/box/memory.max": "max\n",
        "sys/fs/cgroup/pod/box/cpu.max": "150000 100000\n",
    }
    write(tmp_path, files)
    assert available_memory(tmp_path) == 1000000
    assert container_cores(tmp_path) == 1.5


@pytest.mark.parametrize(
    ("listing", "visible", "expected"),
    [
        ("", None, {"0": 100 << 20, "1": 200 << 20}),
        ("", "GPU-b, 0", {"1": 200 << 20, "0": 100 << 20}),
        ("", "0,-1,1", {"0": 100 << 20}),
        ("", "", {}),
        (SLICED, None, {"0": 100 << 20, "MIG-x": 20 * 10**9, "MIG-y": 5 * 10**9}),
        (SLICED, "MIG-y", {"MIG-y": 5 * 10**9}),
    ],
    ids=["all", "by UUID", "cut short", "none", "slices", "one slice"],
)
def test_visible_gpus_and_their_memory(listing, visible, expected):
    found = [(gpu.name, gpu.memory) for gpu in parse_gpus(TABLE, listing, visible)]
    assert found == list(expected.items())


def claim(monkeypatch, gpus):
    """Plays the first rank of a node whose ranks have these GPUs."""
    monkeypatch.setattr(cores, "limit_threads", lambda threads: None)
    node = SimpleNamespace(rank=0, size=len(gpus))
    node.allgather = lambda mine: gpus if mine is gpus[0] else [mine] * len(gpus)
    return devices.claim_device(node, 1, Pin(gpus[0]))


def test_a_gpus_memory_is_divided_only_among_the_ranks_that_use_it(monkeypatch):
    # As under `srun --gpus-per-task=1`, each rank knows its own as "0".
    first, second = (Gpu("0", uuid, uuid, 900) for uuid in ("GPU-aa", "GPU-bb"))
    assert claim(monkeypatch, [first, second]).memory == 900
    assert claim(monkeypatch, [first, second, first]).memory == 450


def test_nccl_suits_only_ranks_that_each_have_a_whole_card(monkeypatch):
    whole, one_slice, another = (claim(monkeypatch, [x]) for x in parse_gpus(TABLE, SLICED, None))
    assert have_own_cards([whole, one_slice])
    assert not have_own_cards([whole, whole])
    assert not have_own_cards([one_slice, another])
    assert not have_own_cards([whole, Device("node", 1, 1)])


def test_the_gpu_is_pinned_and_tried_before_mpi_starts(monkeypatch):
    def join():
        raise InterruptedError(tried, os.environ["CUDA_VISIBLE_DEVICES"])

    tried = []
    os.environ.update(PMIX_RANK="7", OMPI_COMM_WORLD_LOCAL_RANK="3", SLURM_LOCALID="0")
    monkeypatch.delitem(sys.modules, "tensorflow", raising=False)
    monkeypatch.setattr(pinning, "visible_gpus", lambda: parse_gpus(TABLE, "", None))
    monkeypatch.setattr(
        pinning, "_try_gpu", lambda: tried.append(os.environ["CUDA_VISIBLE_DEVICES"])
    )
    monkeypatch.setattr(launcher, "start_mpi", join)
    with pytest.raises(InterruptedError) as caught:
        job.current_job.__wrapped__()
    assert caught.value.args == (["1"], "1")

    del os.environ["OMPI_COMM_WORLD_LOCAL_RANK"], os.environ["SLURM_LOCALID"]
    assert launcher.local_rank() is None


def test_a_tensorflow_that_has_started_keeps_its_devices(monkeypatch):
    import tensorflow as tf

    tf.zeros(1)
    monkeypatch.setattr(pinning, "visible_gpus", lambda: parse_gpus(TABLE, "", None))
    chosen = [tf.config.PhysicalDevice("/physical_device:GPU:1", "GPU")]
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: chosen)
    assert pinning.pin_gpu(0).gpu.name == "1"
    chosen.clear()
    assert "before hvd_rasa.init()" in pinning.pin_gpu(0).fault


def test_a_failed_trial_is_explained_from_tensorflows_log():
    log = "".join(
        f"I dso_loader.cc:66] Could not load dynamic library '{name}'; dlerror: no such file\n"
        for name in ("libnvinfer.so.8", "libcudnn.so.8", "libcudnn.so.8")
    )
    assert pinning.explain(1, "it finds no GPU.", log) == "it cannot load libcudnn.so.8."
    log = "E cuda_dnn.cc:522] Loaded runtime CuDNN library: 9.2.1 but source was compiled with\n"
    assert "failed. (Loaded runtime CuDNN library: 9.2.1" in pinning.explain(1, "It failed.\n", log)
    assert pinning.explain(-6, "", "I start\nF no ptxas\n").endswith("status -6: F no ptxas")


@pytest.mark.slow
@pytest.mark.one_stack
def test_a_gpu_that_tensorflow_cannot_use_gives_one_warning_and_the_cpu(tmp_path):
    write(tmp_path, {"nvidia-smi": "#!/bin/sh\necho '99, GPU-aa, 1, 00000000:3B:00.0'\n"})
    (tmp_path / "nvidia-smi").chmod(0o755)
    script = (
        "import os; from hvd_rasa.cluster.job import current_job; job = current_job(); "
        "print([job.device.gpu, job.memory_budget > 1 << 20, os.environ['CUDA_VISIBLE_DEVICES']])"
    )
    path = f"{tmp_path}:{os.environ['PATH']}"
    output = run([sys.executable, "-c", script], PATH=path).succeeded().output
    assert output.count("warning: TENSORFLOW CANNOT USE THE GPU") == 1
    assert ", it cannot load libcud" in output or ", it finds no GPU" in output
    assert "[None, True, '']" in output


def test_a_plan_divides_the_node_as_its_ranks_would():
    alone = Device("a", 16, 64 << 30)
    assert as_if_shared(alone, [], 8) == [Device("a", 2, 8 << 30)] * 8
    cards = [Gpu(str(number), f"GPU-{number}", f"GPU-{number}") for number in range(2)]
    shared = as_if_shared(Device("a", 16, 64 << 30, "0", "GPU-0"), cards, 4)
    assert [(x.gpu, x.memory >> 30) for x in shared] == [("0", 32), ("1", 32)] * 2
