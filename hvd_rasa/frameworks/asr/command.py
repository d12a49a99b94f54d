"""`tensorflow_asr` under a launcher: `train` and `test` on all ranks, others on rank 0."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import logging
import os
import re
from pathlib import Path
from typing import Callable, Mapping, Sequence

import psutil

from hvd_rasa.cluster.control.failure import ending_job_on_failure, exit_is_failure
from hvd_rasa.cluster.devices.allocator import keep_huge_blocks, pool_tensors
from hvd_rasa.cluster.installation import framework_fault
from hvd_rasa.cluster.job import current_job
from hvd_rasa.cluster.ranks import world
from hvd_rasa.cluster.report import (
    breaking_silence,
    check_report_path,
    finish_report,
    own_report,
    summarise_report,
)
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.frameworks.asr.flags import (
    Flags,
    SaveFlags,
    narrow_devices,
    read_flags,
    read_save_flags,
    read_test_flags,
)
from hvd_rasa.util.console import logger

_XLA_CACHE = re.compile(r"""--tf_xla_persistent_cache_directory=("[^"]*"|'[^']*'|\S*)""")


def run_command(arguments: Sequence[str]) -> None:
    """Returns only on success."""
    work, mistake = _run_stock, None
    if arguments and not {"-h", "--help"} & set(arguments):
        try:
            work = _work_for(arguments[0], arguments[1:])
        except HvdRasaError as error:
            mistake = error  # It is raised below, where the ranks can agree to show it once.
    job = current_job()
    os.environ["HVD_RASA"] = "0"  # A child process must not join the job as a rank.
    with ending_job_on_failure(job.failures):
        if mistake:
            raise mistake
        work()


def _work_for(command: str, arguments: Sequence[str]) -> Callable[[], None]:
    if command == "train":
        flags = read_flags(arguments)
        narrow_devices(flags.device_type, flags.devices)
        return functools.partial(_train, flags)
    if command == "test":
        given = read_test_flags(arguments)
        narrow_devices(given["device_type"], given.get("devices"))
        return functools.partial(_test, given, given["bs"])
    if command == "save":
        return functools.partial(_save, read_save_flags(arguments))
    return _run_stock


def _run_stock() -> None:
    job = current_job()
    if job.world.rank == 0:
        if job.world.size > 1:
            logger.info("this command runs once, on rank 0")
        importlib.import_module("tensorflow_asr.scripts").main()


def import_framework() -> None:
    if fault := framework_fault("TensorFlowASR"):
        raise HvdRasaError(f"{fault} HVD_RASA=0 runs it as stock.")
    if current_job().world.rank:
        logging.disable(logging.WARNING)
    if current_job().device.gpu is None:
        _ignore_xla_cache()
    importlib.import_module("tensorflow_asr")
    from hvd_rasa.cluster.devices.onednn import avoid_reference_kernels

    avoid_reference_kernels()


def _ignore_xla_cache() -> None:
    """The CPU programs that TensorFlow 2.19 reads back from that folder give wrong losses."""
    flags = os.environ.get("TF_XLA_FLAGS", "")
    if os.path.isfile(flags):  # XLA reads them from the file.
        flags = Path(flags).read_text()
    if _XLA_CACHE.search(flags):
        os.environ["TF_XLA_FLAGS"] = _XLA_CACHE.sub("", flags).strip()
        if current_job().world.rank == 0:
            logger.info("--tf_xla_persistent_cache_directory is ignored on CPUs")


def _train(flags: Flags) -> None:
    job = current_job()
    world()
    _require_gpu_if(flags.device_type == "gpu" or bool(flags.devices and not flags.device_type))
    if job.device.gpu is None:
        pool_tensors(psutil.virtual_memory().total)
        keep_huge_blocks()
    if job.world.rank == 0:
        check_report_path(job.settings.report)
    with breaking_silence() if job.world.rank == 0 and flags.verbose else contextlib.nullcontext():
        gc.disable()  # Until the first update. Importing and tracing make millions of objects.
        import_framework()
        from hvd_rasa.frameworks.asr.training import train

        with exit_is_failure("The model or a callback"):
            train(flags)
    reports = job.world.gather(own_report())
    if job.world.rank == 0:
        logger.info(summarise_report(finish_report(reports)))


def _test(flags: Mapping[str, object], batch_size: int) -> None:
    world()
    _require_gpu_if(flags["device_type"] == "gpu")
    import_framework()
    from hvd_rasa.frameworks.asr.scoring import score

    score(flags, batch_size)


def _save(flags: SaveFlags) -> None:
    if current_job().world.rank == 0:
        import_framework()
        from hvd_rasa.frameworks.asr.saving import save

        save(flags)


def _require_gpu_if(is_asked_for: bool) -> None:
    device = current_job().device
    if is_asked_for and device.gpu is None:
        raise HvdRasaError(f"The flags ask for a GPU, and {device.node} has none.")
