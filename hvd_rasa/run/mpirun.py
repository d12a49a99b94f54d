"""Divides a job's ranks among its nodes, and spells that for Open MPI 4, Open MPI 5 or MPICH."""

from __future__ import annotations

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path
from typing import Dict, Iterable, Mapping, Optional, Sequence

from hvd_rasa.cluster.devices.allotment import allowed_cores, available_memory, container_cores
from hvd_rasa.cluster.devices.gpus import visible_gpus
from hvd_rasa.cluster.launcher import MPI_ADVICE
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.util.console import counted, readable_size

Slots = Dict[str, Optional[int]]  # By node. None if the user has not said.
_LEAST_MEMORY = 3 << 29  # TensorFlow and a small model take about this much in every rank.
_NUMBER = "([1-9][0-9]*)"
# Open MPI writes `node1 slots=4`, and MPICH `node1:4`.
_ENTRY = re.compile(rf"(\w[\w.@-]*)(?::{_NUMBER}|\s+slots\s*=\s*{_NUMBER})?(?:\s+max.slots=\d+)?")
# What mpirun puts before each piece of a rank's output. Open MPI 5 adds a space.
TAGS = {
    "Open MPI 4": rb"\[\d+,(\d+)\]<std(?:out|err)>:",
    "Open MPI 5": rb"\[[^\[\]\s]*\d+,(\d+)\]<std(?:out|err)>: ",
    "MPICH": rb"\[rank (\d+)\]:",
}
_BLOCKING_SIGTERM = [sys.executable, "-m", "hvd_rasa.run.mpirun"]
# These describe one node or one shell, and would be wrong on another.
_NOT_PASSED = re.compile(
    r"HOME|HOSTNAME|TMPDIR|(OLD)?PWD|SHLVL|_|(SSH|SLURM|NVIDIA|XDG|OMPI_MCA|PRTE_MCA)_.*|.*\W.*"
)


def parse_hosts(text: str) -> Slots:
    return _collect(("-H", entry.strip()) for entry in text.split(","))


def read_hostfile(path: str) -> Slots:
    try:
        lines = Path(path).read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise HvdRasaError(f"The hostfile {path} cannot be read as UTF-8 text: {error}") from None
    entries = ((f"{path}, line {n}", x.partition("#")[0].strip()) for n, x in enumerate(lines, 1))
    if not (slots := _collect(entry for entry in entries if entry[1])):
        raise HvdRasaError(f"The hostfile {path} names no node.")
    return slots


def _collect(entries: Iterable[tuple[str, str]]) -> Slots:
    slots: Slots = {}
    for place, entry in entries:
        if not (match := _ENTRY.fullmatch(entry)):
            raise HvdRasaError(
                f"{place}: {entry!r} is not valid: expected NODE, NODE:SLOTS or NODE slots=SLOTS."
            )
        node, given = match[1], match[2] or match[3]
        count = int(given) if given else None
        # As in MPI, a node that is listed again gets more slots.
        slots[node] = (slots[node] or 1) + (count or 1) if node in slots else count
    return slots


def is_here(node: str) -> bool:
    return node in ("localhost", "127.0.0.1", socket.gethostname())


def fill(slots: dict[str, int], ranks: int) -> dict[str, int]:
    """Returns each node's ranks. One is filled before the next, which keeps traffic local."""
    if ranks > sum(slots.values()):
        have = counted(sum(slots.values()), "slot")
        raise HvdRasaError(f"-np {ranks} is too many, since the nodes have {have} in all.")
    taken: dict[str, int] = {}
    for node, count in slots.items():
        if left := ranks - sum(taken.values()):
            taken[node] = min(count, left)
    return taken


def capacity() -> tuple[int, str]:
    """Returns the number of ranks that suits this node, and the reason for it."""
    if gpus := visible_gpus():
        return len(gpus), "one for each GPU"
    cores = max(1, int(min(len(allowed_cores()), container_cores())))
    memory = available_memory()
    if (fitting := max(1, memory // _LEAST_MEMORY)) < cores:
        return fitting, f"as many as fit in {readable_size(memory)} of memory"
    return cores, "one for each core that the job can use, since there is no GPU"


if __name__ == "__main__":
    print("capacity:", *capacity())


def search_path() -> str:
    """mpi4py prefers an MPI in its own environment, even one that has not been activated."""
    scripts, path = sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)
    own = shutil.which("mpirun", path=scripts)
    return f"{scripts}:{path}" if own and scripts not in path.split(":") else path


@dataclass(frozen=True)
class Mpirun:
    kind: str  # A key of TAGS.
    interface: str | None
    ssh_port: int | None
    timeout: float  # The seconds after which the ranks take a silent node for lost.

    @classmethod
    def find(cls, interface: str | None, ssh_port: int | None, timeout: float) -> Mpirun:
        if not (mpirun := shutil.which("mpirun", path=search_path())):
            raise HvdRasaError(f"Several ranks need MPI, and there is no mpirun. {MPI_ADVICE}")
        said = subprocess.run([mpirun, "--version"], capture_output=True, text=True)
        if version := re.search(r"\((?:Open MPI|OpenRTE)\) (\d+)", said.stdout):
            kind = "Open MPI 5" if int(version[1]) >= 5 else "Open MPI 4"
        elif "HYDRA" in said.stdout:
            kind = "MPICH"
        else:
            raise HvdRasaError(
                f"{mpirun} is neither Open MPI's nor MPICH's. It says: "
                + (said.stdout + said.stderr).strip().partition("\n")[0]
            )
        return cls(kind, interface, ssh_port, timeout)

    def spell(
        self,
        ranks: int,
        nodes: Mapping[str, int],
        command: Sequence[str],
        environment: Mapping[str, str],
    ) -> tuple[list[str], dict[str, str]]:
        """Returns a command line and its environment. With no `nodes`, MPI places the ranks."""
        environment = {**self._variables(), **environment, "PATH": search_path()}
        # With this, Slurm 21.08 would give all the ranks of another node the CPUs of one task.
        environment.pop("SLURM_CPUS_PER_TASK", None)
        passed = [name for name in environment if not _NOT_PASSED.fullmatch(name)]
        if "SLURM_JOB_ID" in environment:  # Slurm gives each node its own GPUs.
            passed = [name for name in passed if name != "CUDA_VISIBLE_DEVICES"]
        hosts = ",".join(f"{node}:{count}" for node, count in nodes.items())
        # No rank is bound here, since each binds itself to its share of the cores.
        words = ["mpirun", "-np", str(ranks), "--wdir", os.getcwd(), "--bind-to", "none"]
        if self.kind == "MPICH":
            words += ["-prepend-pattern", "[rank %r]:", "-genvlist", ",".join(passed)]
            words += ["-hosts", hosts] if hosts else []
            words += ["-iface", self.interface] if self.interface else []
        else:
            # Without a list, each node of Slurm's allocation takes an equal share.
            mapping = "slot" if hosts else "node"
            words += ["--allow-run-as-root", "--map-by", f"{mapping}:OVERSUBSCRIBE"]
            words += ["--rank-by", "slot"]
            words += ["--output", "tag:raw"] if self.kind == "Open MPI 5" else ["--tag-output"]
            words += ["-H", hosts] if hosts else []
            words += [word for name in passed for word in ("-x", name)]
        first = _BLOCKING_SIGTERM if self.kind == "Open MPI 5" else []
        return [*first, *words, *command], environment

    def _variables(self) -> dict[str, str]:
        """The keep-alives make mpirun give up on a node just after the ranks have named it."""
        seconds, interval = int(self.timeout), int(self.timeout) // 100 + 2
        ssh = f"-p {self.ssh_port} " if self.ssh_port else ""
        ssh += f"-o ServerAliveInterval=5 -o ServerAliveCountMax={seconds // 5 + 3}"
        variables = {"NCCL_SOCKET_IFNAME": self.interface} if self.interface else {}
        if self.kind == "MPICH":
            return {**variables, "HYDRA_LAUNCHER_EXTRA_ARGS": ssh}
        alive = {"time": 2, "intvl": interval, "probes": (seconds + 8) // interval}
        tuned: dict[str, object] = {f"oob_tcp_keepalive_{name}": x for name, x in alive.items()}
        if self.kind == "Open MPI 5":  # Its releases differ in what they call the keep-alives.
            prefix, chooses_interface = "PRTE_MCA_", "prte_if_include"
            tuned.update({f"prte_keepalive_{name}": x for name, x in alive.items()})
            tuned["plm_ssh_args"] = ssh
            tuned["prte_launch_agent"] = " ".join([*_BLOCKING_SIGTERM, "prted"])
        else:
            prefix, chooses_interface = "OMPI_MCA_", "oob_tcp_if_include"
            tuned["plm_rsh_agent"] = f"ssh {ssh}"
        if self.interface:
            tuned[chooses_interface] = variables["OMPI_MCA_btl_tcp_if_include"] = self.interface
        return {**variables, **{prefix + name: str(value) for name, value in tuned.items()}}


if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python has set it to be ignored.
    os.execvp(sys.argv[1], sys.argv[1:])
