"""What the launcher's variables say about this process, before MPI has started."""

from __future__ import annotations

import os

# hvd_rasa.pth repeats these names, so that an unlaunched Python imports nothing of ours.
_MPI_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PMIX_RANK")
GLOO_ADVICE = (
    "Gloo is not supported: launch with `horovodrun --mpi` or `mpirun`. If Horovod lacks MPI, "
    "run: hvd-rasa build-horovod"
)


def under_mpi() -> bool:
    return any(os.environ.get(name) for name in _MPI_VARIABLES)


def under_gloo() -> bool:
    return bool(os.environ.get("HOROVOD_SIZE")) and not under_mpi()


def launched_ranks() -> int:
    """How many the launcher started, or 1 if it does not say."""
    return int(os.environ.get("OMPI_COMM_WORLD_SIZE") or os.environ.get("PMI_SIZE") or 1)
