"""`hvd-rasa plan`: shows how a project would be divided among ranks, without training it."""

from __future__ import annotations

import argparse

from hvd_rasa.cluster import launcher
from hvd_rasa.cluster.devices.allotment import as_if_shared
from hvd_rasa.cluster.devices.gpus import visible_gpus
from hvd_rasa.cluster.job import current_job
from hvd_rasa.errors import HvdRasaError


def add_to(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "plan",
        help="show how a project would be divided among ranks, without training",
        epilog="Other arguments go to `rasa train` (hvd-rasa plan -np 8 nlu -c other.yml), or to "
        "`tensorflow_asr train` if --config-path is among them.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "-np", "--ranks", type=int, default=2, metavar="N", help="ranks (default: 2)"
    )
    parser.set_defaults(run=run, passes_on=True)


def run(arguments: argparse.Namespace) -> None:
    if arguments.ranks < 1:
        raise HvdRasaError(f"-np {arguments.ranks} is not valid: expected 1 or more.")
    if launcher.under_mpi():
        raise HvdRasaError("`hvd-rasa plan` needs no launcher: give the number of ranks with -np.")
    gpus = visible_gpus()  # Joining the job hides all but one.
    job = current_job()
    cores = job.device.threads
    job.devices[:] = as_if_shared(job.device, gpus, arguments.ranks)
    if any(word.replace("_", "-").startswith("--config-path") for word in arguments.others):
        from hvd_rasa.frameworks.asr.command import import_framework

        import_framework()
        from hvd_rasa.frameworks.asr import planning as speech

        speech.show_plan(arguments.ranks, arguments.others)
    else:
        from hvd_rasa.frameworks.rasa.commands.planning import show_plan

        show_plan(arguments.ranks, cores, arguments.others)
