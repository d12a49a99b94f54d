"""`hvd-rasa doctor`: checks each rank, times the links between them, and says what to mend.

A fault stops what is installed from working. What is only absent or slow gets a warning.
"""

from __future__ import annotations

import argparse
import os
import shutil
import statistics
import sys
import time
from dataclasses import dataclass, field
from typing import Sequence

import numpy as np

from hvd_rasa.cluster import installation, launcher
from hvd_rasa.cluster.collectives.group import Group
from hvd_rasa.cluster.devices.allotment import (
    Device,
    allowed_cores,
    claim_device,
    container_cores,
    have_own_cards,
)
from hvd_rasa.cluster.devices.gpus import INSTALL_ADVICE, pin_before_mpi, visible_gpus
from hvd_rasa.cluster.installation import differences
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.run.mpirun import search_path
from hvd_rasa.settings import read_settings
from hvd_rasa.util.console import counted, readable_size

_NO_MPI = "no MPI"
_LEAST_MEMORY = 1 << 30
_LEAST_BANDWIDTH = 100e6  # Bytes a second. A gigabit link carries 125e6.
_LARGE_MESSAGE = 16 << 20


@dataclass
class Findings:
    device: Device
    faults: list[str]
    versions: dict[str, str] = field(default_factory=installation.versions)
    warnings: list[str] = field(default_factory=list)
    mpi: str = _NO_MPI
    horovod: str = "not usable"
    horovod_loads: bool = False
    passed: list[str] = field(default_factory=list)  # The trials that worked on the device.


def add_to(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "doctor", help="check this node, or every rank if run under a launcher"
    )
    parser.set_defaults(run=lambda _: sys.exit(examine()))


def examine() -> int:
    world, library, faults = Group(), _NO_MPI, []
    gpus, pin = visible_gpus(), pin_before_mpi()
    has_mpi = launcher.under_mpi() or shutil.which("mpirun", path=search_path())
    try:
        if has_mpi:
            mpi = launcher.start_mpi()
            world = Group(mpi.COMM_WORLD)
            library = mpi.Get_library_version().split(",")[0].split("\n")[0].strip("\0")
    except HvdRasaError as error:
        faults.append(str(error))
    node = world.on_this_node()
    cores = min(len(set().union(*node.allgather(allowed_cores()))), container_cores())
    mine = Findings(claim_device(node, None, pin), faults, mpi=library)
    if not has_mpi:
        mine.warnings.append(f"with no MPI, a job has one rank. {launcher.MPI_ADVICE}")
    _check_software(mine)
    _check_device(mine)
    transport = os.environ.get("HVD_RASA_TRANSPORT", "").strip().lower()
    on_cards = have_own_cards(world.allgather(mine.device)) and max(world.size, len(gpus)) > 1
    needs_horovod = transport == "horovod" or bool(has_mpi and on_cards and transport != "mpi")
    _check_horovod(mine, needs_horovod)
    _check_share(mine, cores, node.allgather(mine.device))
    if all(world.allgather(mine.horovod_loads and library != _NO_MPI)):
        _check_allreduce(mine, world)
    by_rank = world.allgather(mine)
    links = _time_allreduce(world) if world.size > 1 else None
    versions = world.allgather(installation.versions(needs_horovod))
    faults = _by_node(by_rank, "faults") + [
        f"{line}. Install the same versions on every node."
        for line in differences([x.device.node for x in by_rank], versions)
    ]
    if world.rank == 0:
        _show(by_rank, links, faults)
    world.barrier()  # Otherwise another rank's exit status could end rank 0 before it has printed.
    return 1 if faults else 0


def _check_software(found: Findings) -> None:
    for check in (read_settings, launcher.refuse_unjoined_ranks):
        try:
            check()
        except HvdRasaError as error:
            found.faults.append(str(error))
    for name in installation.SUPPORTED_FRAMEWORKS:
        if name in found.versions and (fault := installation.framework_fault(name)):
            found.faults.append(f"{fault} Install that.")


def _check_device(found: Findings) -> None:
    if "tensorflow" not in found.versions:
        found.faults.append("TensorFlow is missing. Install it, or Rasa or TensorFlowASR.")
        return
    if fault := found.device.gpu_fault:
        kind = found.warnings if INSTALL_ADVICE in fault else found.faults
        kind.append(f"TensorFlow cannot use the GPU: {fault}")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    try:
        from hvd_rasa.cluster.devices.trial import TRIALS, device_faults
    except Exception as error:
        found.faults.append(f"TensorFlow does not load ({error}). Install it again.")
        return
    faults = device_faults("CPU" if found.device.gpu is None else "GPU")
    found.faults += faults.values()
    found.passed += [name for name in TRIALS if name not in faults]


def _check_horovod(found: Findings, is_needed: bool) -> None:
    if not (is_needed or installation.package_folder("horovod")):
        found.horovod = "not installed"
        return
    complaints = found.faults if is_needed else found.warnings
    if fault := installation.horovod_fault():
        complaints.append(fault)
        return
    try:
        import horovod.tensorflow as hvd
    except Exception as error:
        complaints.append(f"Horovod does not load ({error}). {installation.BUILD_ADVICE}")
        return
    built = {"MPI": hvd.mpi_built(), "NCCL": hvd.nccl_built(), "Gloo": hvd.gloo_built()}
    found.horovod = "built with " + ", ".join(name for name in built if built[name])
    found.horovod_loads = built["MPI"]
    if not built["MPI"]:
        complaints.append(f"Horovod was built without MPI. {installation.BUILD_ADVICE}")
    if found.device.gpu is not None and not built["NCCL"]:
        found.warnings.append(f"Horovod has no NCCL. {installation.BUILD_ADVICE} --device cuda")


def _check_allreduce(found: Findings, world: Group) -> None:
    """As in training, it runs on the GPUs only if each rank has a card of its own."""
    import horovod.tensorflow as hvd

    from hvd_rasa.cluster.devices.trial import allreduce_fault

    kind = "GPU" if have_own_cards(world.allgather(found.device)) else "CPU"
    hvd.init(world.comm)
    if fault := allreduce_fault(hvd, kind):
        found.faults.append(fault)
    else:
        found.passed.append("a Horovod allreduce")
    world.barrier()  # One rank's shutdown would fail a call that another has yet to finish.
    hvd.shutdown()  # Its thread spins, and would slow the timing of the links.


def _check_share(found: Findings, cores: float, devices: Sequence[Device]) -> None:
    ranks, on_gpus = len(devices), [device for device in devices if device.gpu is not None]
    if ranks > cores:
        found.warnings.append(
            f"{ranks} ranks share {counted(int(cores), 'core')}. Start fewer on this node."
        )
    elif ranks == 1 and launcher.under_mpi() and cores < (os.cpu_count() or 1):
        found.warnings.append(
            f"the rank may use {int(cores)} of {os.cpu_count()} cores. If no scheduler limits "
            "it, give mpirun `--bind-to none`."
        )
    if not have_own_cards(on_gpus):
        found.warnings.append(
            "ranks share a GPU, so gradients will go through the CPU. Start one for each GPU."
        )
    if found.device.memory < _LEAST_MEMORY:
        found.warnings.append("a rank has under 1 GiB of memory. Start fewer on this node.")


def _time_allreduce(world: Group) -> tuple[float, float]:
    """Returns allreduce's latency in seconds, and its bandwidth in bytes a second."""

    def seconds(size: int, repeats: int) -> float:
        ones, total, times = np.ones(size // 4, np.float32), np.empty(size // 4, np.float32), []
        for _ in range(repeats):
            start = time.perf_counter()
            world.comm.Allreduce(ones, total)
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    return seconds(4, 101), _LARGE_MESSAGE / seconds(_LARGE_MESSAGE, 7)


def _by_node(by_rank: Sequence[Findings], kind: str) -> list[str]:
    nodes: dict[str, dict[str, None]] = {}
    for found in by_rank:
        for line in getattr(found, kind):
            nodes.setdefault(line, {})[found.device.node] = None
    return [f"on {', '.join(names)}: {line}" for line, names in nodes.items()]


def _show(
    by_rank: Sequence[Findings], links: tuple[float, float] | None, faults: Sequence[str]
) -> None:
    first, warnings = by_rank[0], _by_node(by_rank, "warnings")
    print(", ".join(f"{name} {version}" for name, version in first.versions.items()))
    for rank, found in enumerate(by_rank):
        device = found.device
        print(
            f"rank {rank} on {device.node}: {'CPU' if device.gpu is None else f'GPU {device.gpu}'}",
            counted(device.threads, "thread"),
            readable_size(device.memory),
            found.mpi,
            f"Horovod {found.horovod}",
            sep=", ",
        )
        print(f"  ran {', '.join(found.passed) or 'nothing'}")
    if links:
        print(f"allreduce: latency {links[0] * 1e6:,.0f} us, bandwidth {links[1] / 1e6:,.0f} MB/s")
        if links[1] < _LEAST_BANDWIDTH:
            warnings.append("the link is slow. Choose a faster one with --interface.")
    elif first.mpi != _NO_MPI:
        print("To time the links between ranks, run: hvd-rasa run -np 2 hvd-rasa doctor")
    for line in [*(f"warning: {x}" for x in warnings), *(f"fault: {x}" for x in faults)]:
        print(line)
    print(f"{counted(len(faults), 'fault')} found", flush=True)
