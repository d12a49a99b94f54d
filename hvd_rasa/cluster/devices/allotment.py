"""Gives each rank its share of its node's cores, memory and GPUs."""

from __future__ import annotations

import contextlib
import math
import os
import socket
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Iterator, Sequence

import psutil
from threadpoolctl import threadpool_limits

from hvd_rasa.cluster.collectives.group import Group
from hvd_rasa.cluster.devices.gpus import Gpu, Pin, pin_gpu
from hvd_rasa.util.console import counted

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TF_NUM_INTRAOP_THREADS")


@dataclass(frozen=True)
class Device:
    node: str
    threads: int
    memory: int  # Bytes that this rank may use: its share of the GPU's, or else of the node's.
    gpu: str | None = None  # The GPU on which TensorFlow runs.
    card: str | None = None  # The UUID of the card that holds that GPU.
    gpu_fault: str | None = None  # Why the rank has no GPU, although its node has one.
    host_memory: int = 0  # A rank with a GPU has this share of the node's bytes too.
    node_cores: int = 1  # How many of its node's ranks can run at once.


def claim_device(node: Group, threads: int | None, pin: Pin | None) -> Device:
    """Divides the node among its ranks. Must run before TensorFlow first uses a device."""
    pin = pin or pin_gpu(node.rank)
    gpu, gpus = pin.gpu, node.allgather(pin.gpu)
    if threads is None:
        near = [cores_near(theirs.bus) if theirs else set() for theirs in gpus]
        bound = divide_cores(node.allgather(allowed_cores()), near)
        threads = share_of_cores(bound[node.rank], bound, container_cores())
        if bound[node.rank] != allowed_cores():
            bind_process(bound[node.rank])
    limit_threads(threads)
    memory = min(node.allgather(available_memory())) // node.size
    count = len(set().union(*node.allgather(allowed_cores())))
    count = math.ceil(min(count, container_cores()))
    if not gpu:
        os.environ.setdefault("TF_NUM_INTEROP_THREADS", str(min(threads, 2)))
        return Device(socket.gethostname(), threads, memory, gpu_fault=pin.fault, node_cores=count)
    sharers = [theirs for theirs in gpus if theirs and theirs.uuid == gpu.uuid]
    # A GPU that does not give its memory, as on a Jetson, uses the node's.
    on_gpu = gpu.memory // len(sharers) or memory
    return Device(socket.gethostname(), threads, on_gpu, gpu.name, gpu.card, None, memory, count)


def as_if_shared(alone: Device, gpus: Sequence[Gpu], ranks: int) -> list[Device]:
    """Returns what so many ranks would get of the node that one rank has `alone`, for a plan."""
    threads = max(1, alone.threads // ranks)
    if not (alone.gpu and gpus):
        return [
            replace(alone, threads=threads, memory=alone.memory // ranks, node_cores=ranks)
        ] * ranks
    memory = alone.memory // math.ceil(ranks / len(gpus))
    cards = (gpus[rank % len(gpus)] for rank in range(ranks))
    each = replace(alone, threads=threads, memory=memory, host_memory=alone.host_memory // ranks)
    return [replace(each, gpu=gpu.name, card=gpu.card) for gpu in cards]


def have_own_cards(devices: Sequence[Device]) -> bool:
    """NCCL needs this. It refuses two ranks on a card, even in different MIG slices."""
    return len({device.card for device in devices} - {None}) == len(devices)


def unusable_gpus(devices: Sequence[Device]) -> str | None:
    """Returns one message for all the ranks that could not use their GPUs."""
    faults = dict.fromkeys(f"On {x.node}, {x.gpu_fault}" for x in devices if x.gpu_fault)
    ranks = counted(sum(bool(device.gpu_fault) for device in devices), "rank")
    choice = 'Set CUDA_VISIBLE_DEVICES="" to choose the CPU.'
    heading = f"TENSORFLOW CANNOT USE THE GPU, so {ranks} will run on the CPU."
    return "\n  ".join([heading, *faults, choice]) if faults else None


def allowed_cores() -> set[int]:
    """Only Linux binds processes to cores."""
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def share_of_cores(mine: set[int], by_rank: Sequence[set[int]], quota: float) -> int:
    """A core that several ranks may run on counts as a fraction for each of them."""
    share = sum(1 / sum(core in cores for cores in by_rank) for core in mine)
    return max(1, int(min(share, quota / len(by_rank)) + 1e-6))


def divide_cores(
    allowed: Sequence[set[int]], near: Sequence[set[int]], root: Path = Path("/")
) -> list[set[int]]:
    """Returns the CPUs to bind each rank to: whole physical cores, near its GPU if it has one.

    A step moves between threads several times, and unbound they wake on other ranks' cores. But
    cores that do not divide evenly stay shared, so that none is idle.
    """
    if any(theirs != allowed[0] for theirs in allowed):
        return list(allowed)  # The launcher has bound the ranks.
    free = _physical_cores(allowed[0], root)
    # Where only some cores have hyperthreads, equal numbers of cores would be unequal shares.
    if len(free) < len(allowed) or len(set(map(len, free))) > 1:
        free = [{cpu} for core in free for cpu in sorted(core)]
    each, left_over = divmod(len(free), len(allowed))
    if left_over:
        return [mine & nearby or mine for mine, nearby in zip(allowed, near)]
    taken: list[list[set[int]]] = [[] for _ in allowed]
    # Every rank takes what is near it before any takes what is far.
    for wishes in (near, allowed):
        for mine, wanted in zip(taken, wishes):
            mine += [core for core in free if core <= wanted][: each - len(mine)]
            free = [core for core in free if core not in mine]
    return [set().union(*mine) for mine in taken]


def cores_near(bus: str, root: Path = Path("/")) -> set[int]:
    """Returns the CPUs of the NUMA node that holds this PCI address, or none if unknown."""
    return _read_cpus(root / "sys/bus/pci/devices" / bus / "local_cpulist")


def bind_process(cpus: set[int]) -> None:
    """Linux binds one thread at a time, and MPI and BLAS have started theirs already."""
    for thread in psutil.Process().threads():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cpus)


def limit_threads(threads: int) -> None:
    for name in _THREAD_VARIABLES:
        os.environ[name] = str(threads)
    threadpool_limits(threads)  # NumPy's BLAS read the variables when it loaded.


def _physical_cores(cpus: set[int], root: Path) -> list[set[int]]:
    """Groups hyperthreads, and keeps each socket's cores together, as their numbers may not."""

    def place(cpu: int) -> tuple[int, ...]:
        folder = root / f"sys/devices/system/cpu/cpu{cpu}/topology"
        socket = _read_cpus(folder / "core_siblings_list") or {0}
        return min(socket), min(_read_cpus(folder / "thread_siblings_list") or {cpu})

    cores: dict[tuple[int, ...], set[int]] = {}
    for cpu in cpus:
        cores.setdefault(place(cpu), set()).add(cpu)
    return [cores[key] for key in sorted(cores)]


def _read_cpus(path: Path) -> set[int]:
    """Reads a list such as 0-3,8."""
    try:
        spans = [[int(end) for end in span.split("-")] for span in path.read_text().split(",")]
    except (OSError, ValueError):
        return set()
    return {cpu for span in spans for cpu in range(span[0], span[-1] + 1)}


def container_cores(root: Path = Path("/")) -> float:
    limits = [math.inf]
    for folder in _control_groups(root, "cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):
                quota, period = " ".join((folder / name).read_text() for name in names).split()
                limits.append(int(quota) / int(period))
    return min(limit for limit in limits if limit > 0)


def available_memory(root: Path = Path("/")) -> int:
    """Returns the node's free bytes, or the container's limit if that is less."""
    limits = [psutil.virtual_memory().available]
    for folder in _control_groups(root, "memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with contextlib.suppress(OSError, ValueError):
                limits.append(int((folder / name).read_text()))
    return min(limits)


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """Yields this process's cgroup folders (v1 or v2) and their parents, whose limits apply."""
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = Path(path.lstrip("/"))
                for level in (group, *group.parents):
                    yield root / "sys/fs/cgroup" / (controller if controllers else "") / level


def summarise(devices: Sequence[Device]) -> str:
    nodes: dict[str, list[str]] = {}
    for rank, device in enumerate(devices):
        kind = "CPU" if device.gpu is None else f"GPU {device.gpu}"
        nodes.setdefault(device.node, []).append(
            f"rank {rank} ({kind}, {counted(device.threads, 'thread')})"
        )
    lines = [f"  {node}: {', '.join(ranks)}" for node, ranks in nodes.items()]
    return "\n".join([f"{counted(len(devices), 'rank')} on {counted(len(nodes), 'node')}", *lines])
