"""What surrounds every training of Rasa's on this job, be it a command or a call from Python."""

from __future__ import annotations

import contextlib
import gc
import os
import re
from typing import Iterator

from hvd_rasa.cluster.control.failure import describe, use_scratch_folder
from hvd_rasa.cluster.control.remote_calls import rank0_server, run_everywhere
from hvd_rasa.cluster.devices.allotment import summarise
from hvd_rasa.cluster.installation import framework_fault
from hvd_rasa.cluster.job import current_job
from hvd_rasa.cluster.report import (
    breaking_silence,
    check_report_path,
    finish_report,
    own_report,
    stopwatch,
    summarise_report,
)
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.frameworks.rasa import logs
from hvd_rasa.frameworks.rasa.engines import trains_with_kernels
from hvd_rasa.frameworks.rasa.fit import snapshot_service
from hvd_rasa.kernels import compiler
from hvd_rasa.util.console import logger
from hvd_rasa.util.patching import Patch


@contextlib.contextmanager
def on_this_job(takes_snapshots: bool) -> Iterator[None]:
    """A collective."""
    job = current_job()
    rank0_server()
    if job.node.rank == job.node.size - 1 and trains_with_kernels():
        compiler.start_compiling()
    with contextlib.ExitStack() as stack:
        if takes_snapshots:
            snapshot_service.start()
            stack.callback(snapshot_service.close)
            stack.enter_context(job.stopper.catching_signals())
        if job.world.rank == 0:
            if fault := framework_fault("rasa"):
                raise HvdRasaError(f"{fault} HVD_RASA=0 runs it as stock.")
            check_report_path(job.settings.report)
            stack.enter_context(breaking_silence())
        yield


def take_over_process() -> None:
    """For a process that does nothing but train."""
    job = current_job()
    use_scratch_folder(job.failures)
    # Rasa sets these before TensorFlow starts, and would undo this rank's share of the node.
    for name in ("TF_GPU_MEMORY_ALLOC", "TF_INTRA_OP_PARALLELISM_THREADS"):
        if os.environ.pop(name, None) and job.world.rank == 0:
            logger.warning(f"{name} is ignored, since each rank takes its own part of the node")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    # Imports and parsing make millions of lasting objects, which each garbage collection visits.
    gc.set_threshold(200_000, 20, 100)


def load_patches() -> list[Patch]:
    """Imports TensorFlow and most of Rasa."""
    announce()
    with logs.importing():
        from hvd_rasa.frameworks.rasa.commands.patches import training_patches

    stopwatch.begin("reading the project")
    return training_patches()


def announce() -> None:
    if current_job().world.rank == 0:
        logger.info(summarise(current_job().devices))


def conclude() -> None:
    """For rank 0, after a success."""
    report = finish_report(run_everywhere(own_report))
    if report["model"] or report["placement"]:
        logger.info(summarise_report(report))


def readable(error: BaseException) -> str:
    """Rasa's graph wraps what a node raises. Errors that are meant for users need no traceback."""
    chain = [error]
    while chain[-1].__cause__:
        chain.append(chain[-1].__cause__)
    for cause in chain:
        if isinstance(cause, HvdRasaError):
            return str(cause)
        if any(kind.__name__ == "RasaException" for kind in type(cause).__mro__):
            return f"{type(cause).__name__}: {cause}"
    description = describe(error)
    if not description.startswith("\n"):
        return description
    # Above a traceback, put a line that says what failed, and in which graph node if Rasa knows.
    node = re.search(r"graph component for node (?:train_)?(\S+)\.$", str(error))
    fault = chain[1] if node and chain[1:] else error
    return f"{node[1] if node else 'the command'} failed with {type(fault).__name__}:{description}"
