"""Joins this process to the job: MPI, the settings, a device, and the watch for failures."""

from __future__ import annotations

import atexit
import ctypes
import functools
import os
from dataclasses import dataclass
from typing import Any

from hvd_rasa.cluster import launcher
from hvd_rasa.cluster.devices import Device, claim_device
from hvd_rasa.cluster.failure import FailureWatch
from hvd_rasa.cluster.group import Group
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.settings import Settings, read_settings


@dataclass(frozen=True)
class Job:
    world: Group
    host: Group  # The ranks that share this rank's memory.
    devices: list[Device]  # By rank.
    settings: Settings
    failures: FailureWatch

    @property
    def device(self) -> Device:
        return self.devices[self.world.rank]

    @property
    def memory_budget(self) -> int:
        """Bytes for one micro-batch, the same on all ranks. Half is left for weights and data."""
        half = min(device.memory for device in self.devices) // 2
        # A power of two, so that free memory drifting between runs seldom changes the plan.
        return self.settings.memory_budget or 1 << (half.bit_length() - 1)


@functools.lru_cache(maxsize=None)
def current_job() -> Job:
    """The first call joins the job, and every rank must make it. Unlaunched, there is one rank."""
    world, failures = _start_mpi() if launcher.under_mpi() else (Group(), FailureWatch())
    try:
        if launcher.under_gloo():
            raise HvdRasaError("Gloo is not supported: launch with `horovodrun --mpi` or `mpirun`.")
        # Rank 0's settings hold everywhere: mpirun does not pass variables to other hosts.
        settings = world.broadcast(read_settings() if world.rank == 0 else None)
    except HvdRasaError as error:
        failures.fail(str(error))
    host = world.on_this_host()
    devices = world.allgather(claim_device(host, settings.threads))
    _keep_freed_memory()
    return Job(world, host, devices, settings, failures)


@functools.lru_cache(maxsize=None)
def horovod() -> Any:
    """`horovod.tensorflow`, started on all ranks. Only on demand: its thread polls without rest."""
    job = current_job()
    try:
        import horovod.tensorflow as hvd
    except Exception as error:
        raise HvdRasaError(
            f"Horovod is missing, or was built for another TensorFlow ({error}). "
            "Run: hvd-rasa build-horovod"
        ) from error
    hvd.init(job.world.comm)  # It works on its own duplicate of the communicator.
    return hvd


def _start_mpi() -> tuple[Group, FailureWatch]:
    # Open MPI cannot tell when horovodrun puts more ranks on a host than it has cores.
    os.environ.setdefault("OMPI_MCA_mpi_yield_when_idle", "1")
    from mpi4py import MPI

    if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
        raise HvdRasaError("This MPI library was built without MPI_THREAD_MULTIPLE.")
    if MPI.COMM_WORLD.size == 1:
        return Group(), FailureWatch()
    failures = FailureWatch(MPI.COMM_WORLD.Dup())
    world = Group(MPI.COMM_WORLD.Dup())
    atexit.register(failures.stop)
    # Runs first: ranks that finish early keep listening, and asleep, until all have finished.
    atexit.register(world.barrier)
    return world, failures


def _keep_freed_memory() -> None:
    """glibc returns large blocks to the kernel, so that every step would fault them in again."""
    trim_threshold, mmap_threshold, arena_max = -1, -3, -8
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt:
        mallopt(mmap_threshold, 32 << 20)
        mallopt(trim_threshold, 256 << 20)
        mallopt(arena_max, 2)
