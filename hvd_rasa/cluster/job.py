"""Joins this process to the job: MPI, the settings, a device, and the watch for failures."""

from __future__ import annotations

import atexit
import functools
import os
import sys
from dataclasses import dataclass, field
from types import ModuleType
from typing import Callable

from hvd_rasa.cluster import installation, launcher
from hvd_rasa.cluster.collectives.group import Group
from hvd_rasa.cluster.control.failure import FailureWatch, Stopper
from hvd_rasa.cluster.control.heartbeat import Heartbeat
from hvd_rasa.cluster.control.messages import Control
from hvd_rasa.cluster.devices.allocator import keep_freed_memory
from hvd_rasa.cluster.devices.allotment import Device, claim_device, have_own_cards, unusable_gpus
from hvd_rasa.cluster.devices.gpus import pin_before_mpi
from hvd_rasa.cluster.installation import require_alike
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.settings import Settings, read_settings
from hvd_rasa.util.console import logger


@dataclass(frozen=True)
class Job:
    world: Group
    node: Group  # The ranks that share this rank's memory.
    devices: list[Device]  # By rank.
    settings: Settings
    control: Control
    failures: FailureWatch
    stopper: Stopper
    # Called at exit, once every rank has ended without an error.
    after_success: list[Callable[[], object]] = field(default_factory=list)

    @property
    def device(self) -> Device:
        return self.devices[self.world.rank]

    @property
    def node_names(self) -> list[str]:
        return [device.node for device in self.devices]

    @property
    def memory_budget(self) -> int:
        """Bytes for one micro-batch, the same on all ranks. Half is left for weights and data."""
        return self._budget(min(device.memory for device in self.devices) // 2)

    @property
    def host_memory_budget(self) -> int:
        """The same for a model that trains on the CPU, although its ranks may have GPUs."""
        return self._budget(min(x.host_memory or x.memory for x in self.devices) // 2)

    @property
    def uses_horovod(self) -> bool:
        transport = self.settings.transport
        is_chosen = have_own_cards(self.devices) if transport == "auto" else transport == "horovod"
        return is_chosen and self.world.size > 1

    def _budget(self, half: int) -> int:
        # A power of two, so that free memory drifting between runs seldom changes the plan.
        return self.settings.memory_budget or 1 << (half.bit_length() - 1)


@functools.lru_cache(maxsize=None)
def current_job() -> Job:
    """The first call joins the job, and every rank must make it. Unlaunched, there is one rank."""
    world, control = Group(), Control()
    failures = FailureWatch(control)
    launchers = launcher.launcher_processes()
    try:
        launcher.refuse_unjoined_ranks()
        pin = pin_before_mpi()
        if launcher.under_mpi() and (everyone := launcher.start_mpi().COMM_WORLD).size > 1:
            world, control = Group(everyone.Dup()), Control(everyone.Dup())
            failures = FailureWatch(control)
        stopper = Stopper(control, failures, launchers)
        if control.peers or launchers:
            control.start()
        # Rank 0's settings hold everywhere: mpirun does not pass variables to other nodes.
        settings = world.broadcast(read_settings() if world.rank == 0 else None)
        node = world.on_this_node()
        devices = world.allgather(claim_device(node, settings.threads, pin))
        if world.rank == 0 and (warning := unusable_gpus(devices)):
            logger.warning(warning)
        job = Job(world, node, devices, settings, control, failures, stopper)
        atexit.register(_run_after_success, job)
        if world.size > 1:
            _check_installations(job)
            heartbeat = Heartbeat(control, job.node_names, settings.timeout, failures)
            atexit.register(heartbeat.stop)
            # This runs first at exit, so an early rank still watches for failures while it waits.
            atexit.register(world.barrier)
    except HvdRasaError as error:
        failures.fail(str(error))
    keep_freed_memory()
    return job


@functools.lru_cache(maxsize=None)
def horovod() -> ModuleType:
    """Starts `horovod.tensorflow`. All ranks call this, and only if needed: its thread spins."""
    job = current_job()
    # By default a call waits up to a millisecond for Horovod's next cycle, and then for the GPU.
    os.environ.setdefault("HOROVOD_CYCLE_TIME", "0.1")
    os.environ.setdefault("HOROVOD_ENABLE_ASYNC_COMPLETION", "1")
    os.environ["HOROVOD_DYNAMIC_PROCESS_SETS"] = "1"  # For the replicas of a pipeline's stage.
    try:
        import horovod.tensorflow as hvd
    except Exception as error:
        advice = installation.BUILD_ADVICE
        raise HvdRasaError(f"Horovod does not load ({error}). {advice}") from error
    hvd.init(job.world.comm)  # It works on its own duplicate of the communicator.
    if have_own_cards(job.devices) and hvd.nccl_built():
        from hvd_rasa.cluster.devices.trial import allreduce_fault

        if fault := allreduce_fault(hvd, "GPU"):
            raise HvdRasaError(f"{fault} HVD_RASA_TRANSPORT=mpi trains without NCCL.")
    return hvd


def _run_after_success(job: Job) -> None:
    # With several ranks a failure skips atexit, but a single rank gets here after an error too.
    if not (hasattr(sys, "last_value") or job.stopper.signal):
        for step in job.after_success:
            step()


def _check_installations(job: Job) -> None:
    fault = installation.horovod_fault() if job.uses_horovod else None
    faults, versions = zip(*job.world.allgather((fault, installation.versions(job.uses_horovod))))
    for node, fault in zip(job.node_names, faults):
        if fault:
            raise HvdRasaError(f"On {node}, {fault} (HVD_RASA_TRANSPORT=mpi trains without it.)")
    require_alike("packages", job.node_names, versions)
