"""The `tensorflow_asr` command under a launcher: `train` on all ranks, any other on rank 0."""

from __future__ import annotations

import contextlib
import importlib
import logging
import os
from typing import Sequence

import psutil

from hvd_rasa.cluster.allocator import keep_huge_blocks, pool_tensors
from hvd_rasa.cluster.failure import ending_job_on_failure, exit_is_failure
from hvd_rasa.cluster.installation import framework_fault
from hvd_rasa.cluster.job import current_job
from hvd_rasa.cluster.ranks import world
from hvd_rasa.cluster.report import check_report_path, finish_report, own_report
from hvd_rasa.cluster.silence import breaking_silence
from hvd_rasa.cluster.summary import summarise_report
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.frameworks.asr.flags import Flags, narrow_devices, read_flags
from hvd_rasa.util.console import logger


def run_command(arguments: Sequence[str]) -> None:
    """Returns only on success."""
    flags = mistake = None
    if arguments[:1] == ["train"] and not {"-h", "--help"} & set(arguments):
        try:
            flags = read_flags(arguments[1:])
            narrow_devices(flags)
        except HvdRasaError as error:
            mistake = error  # It is raised below, where the ranks can agree to show it once.
    job = current_job()
    os.environ["HVD_RASA"] = "0"  # A child process must not join the job as a rank.
    with ending_job_on_failure(job.failures):
        if mistake:
            raise mistake
        if flags:
            _train(flags)
        elif job.world.rank == 0:
            if job.world.size > 1:
                logger.info("this command runs once, on rank 0")
            importlib.import_module("tensorflow_asr.scripts").main()


def import_framework() -> None:
    if fault := framework_fault("TensorFlowASR"):
        raise HvdRasaError(f"{fault} HVD_RASA=0 runs it as stock.")
    if current_job().world.rank:
        logging.disable(logging.WARNING)
    importlib.import_module("tensorflow_asr")


def _train(flags: Flags) -> None:
    job = current_job()
    world()
    asked_for = flags.device_type or ("gpu" if flags.devices else None)
    if asked_for == "gpu" and job.device.gpu is None:
        raise HvdRasaError(f"The flags ask for a GPU, and {job.device.node} has none.")
    if job.device.gpu is None:
        pool_tensors(psutil.virtual_memory().total)
        keep_huge_blocks()
    if job.world.rank == 0:
        check_report_path(job.settings.report)
    with breaking_silence() if job.world.rank == 0 and flags.verbose else contextlib.nullcontext():
        import_framework()
        from hvd_rasa.frameworks.asr.training import train

        with exit_is_failure("The model or a callback"):
            train(flags)
    reports = job.world.gather(own_report())
    if job.world.rank == 0:
        logger.info(summarise_report(finish_report(reports)))
