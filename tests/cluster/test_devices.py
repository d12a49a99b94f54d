import json
import math
import os
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import threadpoolctl

from hvd_rasa.cluster import job, launcher
from hvd_rasa.cluster.devices import allotment, gpus
from hvd_rasa.cluster.devices.allotment import (
    Device,
    as_if_shared,
    available_memory,
    container_cores,
    cores_near,
    divide_cores,
    have_own_cards,
    share_of_cores,
)
from hvd_rasa.cluster.devices.gpus import Gpu, Pin
from hvd_rasa.settings import Settings
from tests.nvml import pynvml
from tests.ranks import CHECKOUT, run

WHOLE, SLICED = [[100], [200]], [[100], [200, 20, None, 5]]


def on_cards(monkeypatch, cards, visible=None):
    monkeypatch.setattr(gpus, "pynvml", pynvml)
    os.environ["MOCK_CARDS"] = json.dumps(cards)
    if visible is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = visible
    return gpus.visible_gpus()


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


def test_ranks_take_the_cores_near_their_gpus(two_sockets, monkeypatch):
    write(two_sockets, {"sys/bus/pci/devices/0000:1b:00.0/local_cpulist": "0-2,7\n"})
    assert cores_near(on_cards(monkeypatch, WHOLE, "1")[0].bus, two_sockets) == {0, 1, 2, 7}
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
        allotment.bind_process({max(before)})
        assert os.sched_getaffinity(thread.native_id) == {max(before)}
    finally:
        done.set()
        allotment.bind_process(before)


def test_the_limit_on_threads_reaches_a_blas_that_has_loaded():
    np.ones((2, 2)) @ np.ones(2)
    with threadpoolctl.threadpool_limits(2):
        allotment.limit_threads(1)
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
    ("cards", "visible", "expected"),
    [
        (WHOLE, None, {"0": 100, "1": 200}),
        (WHOLE, "GPU-b, 0", {"1": 200, "0": 100}),
        (WHOLE, "0,-1,1", {"0": 100}),
        (WHOLE, "", {}),
        (SLICED, None, {"0": 100, "MIG-b0": 20, "MIG-b2": 5}),
        (SLICED, "MIG-b2", {"MIG-b2": 5}),
        ([None, [200], [None]], None, {"0": 200, "1": 0}),
        (None, "0", {}),
    ],
    ids=["all", "by UUID", "cut short", "none", "slices", "one slice", "withheld", "no driver"],
)
def test_visible_gpus_and_their_memory(cards, visible, expected, monkeypatch):
    found = [(gpu.name, gpu.memory) for gpu in on_cards(monkeypatch, cards, visible)]
    assert found == list(expected.items())


def claim(monkeypatch, by_rank):
    """Plays the first rank of a node whose ranks have these GPUs."""
    monkeypatch.setattr(allotment, "limit_threads", lambda threads: None)
    node = SimpleNamespace(rank=0, size=len(by_rank))
    node.allgather = lambda mine: by_rank if mine is by_rank[0] else [mine] * len(by_rank)
    return allotment.claim_device(node, 1, Pin(by_rank[0]))


def test_a_gpus_memory_is_divided_only_among_the_ranks_that_use_it(monkeypatch):
    # As under `srun --gpus-per-task=1`, each rank knows its own as "0".
    first, second = (Gpu("0", uuid, uuid, 900) for uuid in ("GPU-aa", "GPU-bb"))
    assert claim(monkeypatch, [first, second]).memory == 900
    assert claim(monkeypatch, [first, second, first]).memory == 450


def test_a_model_on_the_cpu_gets_a_budget_from_the_nodes_memory_and_not_the_cards(monkeypatch):
    monkeypatch.setattr(allotment, "available_memory", lambda: 9 << 30)
    device = claim(monkeypatch, [Gpu("0", "a", "a", 80 << 30), Gpu("1", "b", "b", 80 << 30)])
    made = job.Job(None, None, [device], Settings(), None, None, None)
    assert (made.memory_budget, made.host_memory_budget) == (32 << 30, 2 << 30)


def test_debians_ban_on_ucx_is_lifted_only_where_there_is_infiniband(tmp_path):
    write(tmp_path, {"etc/openmpi/openmpi-mca-params.conf": "mtl = ^ofi\npml = ^ucx\n"})
    assert not launcher.has_idle_infiniband(tmp_path)
    (tmp_path / "sys/class/infiniband/mlx5_0").mkdir(parents=True)
    assert launcher.has_idle_infiniband(tmp_path)
    write(tmp_path, {"etc/openmpi/openmpi-mca-params.conf": "# The site's own.\npml = cm\n"})
    assert not launcher.has_idle_infiniband(tmp_path)


def test_nccl_suits_only_ranks_that_each_have_a_whole_card(monkeypatch):
    whole, one_slice, another = (claim(monkeypatch, [x]) for x in on_cards(monkeypatch, SLICED))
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
    on_cards(monkeypatch, WHOLE)
    monkeypatch.setattr(
        gpus, "_try_gpu", lambda _: tried.append(os.environ["CUDA_VISIBLE_DEVICES"])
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
    on_cards(monkeypatch, WHOLE)
    chosen = [tf.config.PhysicalDevice("/physical_device:GPU:1", "GPU")]
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: chosen)
    assert gpus.pin_gpu(0).gpu.name == "1"
    chosen.clear()
    assert "before hvd_rasa.init()" in gpus.pin_gpu(0).fault


def test_a_failed_trial_is_explained_from_tensorflows_log():
    log = "".join(
        f"I dso_loader.cc:66] Could not load dynamic library '{name}'; dlerror: no such file\n"
        for name in ("libnvinfer.so.8", "libcudnn.so.8", "libcudnn.so.8")
    )
    gpu = Gpu("0", "a", "a", model="RTX 5090")
    assert gpus.explain(gpu, 1, "it finds no GPU.", log).startswith("it cannot load libcudnn.so.8.")
    log = "E cuda_dnn.cc:522] Loaded runtime CuDNN library: 9.2.1 but source was compiled with\n"
    assert "failed. (Loaded runtime CuDNN library" in gpus.explain(gpu, 1, "It failed.\n", log)
    assert gpus.explain(gpu, -6, "", "I start\nF no ptxas\n").endswith("status -6: F no ptxas")
    log = "W 'cuModuleLoadData(&module, data)' failed with 'CUDA_ERROR_INVALID_PTX'"
    fault = gpus.explain(gpu, 1, "It failed with CUDA_ERROR_INVALID_HANDLE.", log)
    assert "no kernels that run on this card (RTX 5090)" in fault and "To install" not in fault
    assert "driver is too old" in gpus.explain(gpu, 1, "CUDA driver version is insufficient", "")


@pytest.mark.slow
@pytest.mark.one_stack
def test_a_gpu_that_tensorflow_cannot_use_gives_one_warning_and_the_cpu():
    script = (
        "import os; from hvd_rasa.cluster.job import current_job; job = current_job(); "
        "print([job.device.gpu, job.memory_budget > 1 << 20, os.environ['CUDA_VISIBLE_DEVICES']])"
    )
    # No machine has a card 99.
    mock = {
        "PYTHONPATH": CHECKOUT / "tests/nvml",
        "MOCK_CARDS": "[[1]]",
        "CUDA_VISIBLE_DEVICES": 99,
    }
    output = run([sys.executable, "-c", script], **mock).succeeded().output
    assert output.count("warning: TENSORFLOW CANNOT USE THE GPU") == 1
    assert ", it cannot load libcud" in output or ", it finds no GPU" in output
    assert "[None, True, '']" in output


def test_a_plan_divides_the_node_as_its_ranks_would():
    alone = Device("a", 16, 64 << 30)
    assert as_if_shared(alone, [], 8) == [Device("a", 2, 8 << 30, node_cores=8)] * 8
    cards = [Gpu(str(number), f"GPU-{number}", f"GPU-{number}") for number in range(2)]
    shared = as_if_shared(Device("a", 16, 64 << 30, "0", "GPU-0"), cards, 4)
    assert [(x.gpu, x.memory >> 30) for x in shared] == [("0", 32), ("1", 32)] * 2
