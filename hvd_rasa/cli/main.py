"""Parses the command line, and runs `hvd-rasa run` or passes on to another subcommand."""

from __future__ import annotations

import argparse
import signal
import sys

from hvd_rasa.cli import build_horovod, doctor, lingvo, plan, report
from hvd_rasa.cluster import launcher
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.run.mpirun import parse_hosts, read_hostfile
from hvd_rasa.run.supervisor import RESTARTS, Launch
from hvd_rasa.util.console import logger

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)


def main() -> int:
    parser = argparse.ArgumentParser(prog="hvd-rasa")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _add_run(commands)
    for command in (plan, report, doctor, build_horovod, lingvo):
        command.add_to(commands)
    arguments, others = parser.parse_known_args()
    arguments.others = others
    if others and "passes_on" not in arguments:
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    try:
        arguments.run(arguments)
    except HvdRasaError as error:
        logger.error(error)
        return 1
    return 0


def _add_run(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "run",
        help="start a command on several ranks, and again if one of them dies",
        epilog="For example: hvd-rasa run rasa train",
        allow_abbrev=False,
    )
    parser.add_argument(
        "-np", "--ranks", type=int, metavar="N", help="default: one for each GPU, or else each core"
    )
    where = parser.add_mutually_exclusive_group()
    where.add_argument("-H", "--hosts", help="nodes and their slots, as in node1:4,node2:4")
    where.add_argument("--hostfile", metavar="F", help="a file with lines such as: node1 slots=4")
    parser.add_argument(
        "--max-restarts", type=int, default=RESTARTS, metavar="K", help=f"default: {RESTARTS}"
    )
    parser.add_argument("--interface", metavar="NAME", help="the network that joins the nodes")
    parser.add_argument("--ssh-port", type=int, metavar="PORT")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> None:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise HvdRasaError("There is no command to run. For example: hvd-rasa run rasa train")
    if launcher.under_mpi():
        raise HvdRasaError("`hvd-rasa run` starts the ranks itself, so it needs no other launcher.")
    limits = {"-np": (arguments.ranks, 1), "--max-restarts": (arguments.max_restarts, 0)}
    for flag, (value, least) in limits.items():
        if value is not None and value < least:
            raise HvdRasaError(f"{flag} {value} is not valid: expected {least} or more.")
    slots = {} if arguments.hosts is None else parse_hosts(arguments.hosts)
    launch = Launch(
        command,
        arguments.ranks,
        slots if arguments.hostfile is None else read_hostfile(arguments.hostfile),
        arguments.max_restarts,
        arguments.interface,
        arguments.ssh_port,
        reads_stdin=True,
    )
    for number in _SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:  # As nohup leaves SIGHUP.
            signal.signal(number, launch.stop)
    sys.exit(launch.run().status)
