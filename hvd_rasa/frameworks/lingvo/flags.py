"""The command's flags, and what those of Lingvo's `trainer` mean when a rank is one device."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple, Sequence

from hvd_rasa.cluster.devices.allotment import Device
from hvd_rasa.errors import HvdRasaError, whole_number
from hvd_rasa.util.console import counted


class TrainerFlags(NamedTuple):
    model: str
    logdir: str
    checkout: str | None = None
    model_params_override: str = ""
    mode: str = "sync"
    run_locally: str | None = None
    worker_gpus: int | None = None
    worker_split_size: int | None = None
    steps: int | None = None
    schedule: str = "1f1b"
    recompute: bool = False

    @property
    def folder(self) -> Path:
        """Where checkpoints and summaries go."""
        return Path(self.logdir, "train").absolute()

    def check(self, ranks: int) -> None:
        """Raises for all that can be told without loading TensorFlow."""
        if self.mode != "sync":
            raise HvdRasaError(f"--mode={self.mode} is not supported, only --mode=sync.")
        for name in ("steps", "worker_gpus", "worker_split_size"):
            if (value := getattr(self, name)) is not None:
                whole_number(f"--{name}", value, 1)
        gpus, size = self.worker_gpus, self.worker_split_size or 1
        if gpus and gpus % size:
            raise HvdRasaError(
                f"--worker_gpus={gpus} is not a multiple of --worker_split_size={size}."
            )
        if gpus and gpus != ranks:
            raise HvdRasaError(
                f"--worker_gpus={gpus} disagrees with the job's {counted(ranks, 'rank')}, each of "
                f"which drives one device. Launch it with horovodrun -np {gpus}."
            )
        if ranks % size:
            raise HvdRasaError(
                f"--worker_split_size={size} disagrees with the job's {counted(ranks, 'rank')}. "
                f"Launch it with horovodrun -np {size}, or a multiple of that."
            )

    def batches(self, ranks: int) -> int:
        """How many of the task's batches make a step. In Lingvo, each replica has a whole one."""
        return ranks // self._split_size if self._split_size else 1

    def cells_by_stage(self, cells: int) -> list[range]:
        """Divides the task's cells, of which it has one for each of its `splits`."""
        stages = self._split_size or cells
        if stages > cells:
            raise HvdRasaError(
                f"--worker_split_size={stages} is more than the {counted(cells, 'split')} of "
                f"{self.model}, so a rank would have no layers."
            )
        cuts = [cells * stage // stages for stage in range(stages + 1)]
        return list(map(range, cuts, cuts[1:]))

    def missing_gpus(self, devices: Sequence[Device]) -> str | None:
        """This is only a warning, since Lingvo also runs on the CPU what has no GPU to run on."""
        gpus = {(device.node, device.gpu) for device in devices if device.gpu}
        if self.run_locally != "gpu" or len(gpus) == len(devices):
            return None
        on_cpu = sum(not device.gpu for device in devices)
        outcome = f"{counted(on_cpu, 'rank')} will use the CPU" if on_cpu else "ranks will share"
        return (
            f"--run_locally=gpu asks for a GPU for each rank, but the job has "
            f"{counted(len(gpus), 'GPU')}, so {outcome}."
        )

    @property
    def _split_size(self) -> int | None:
        """Lingvo's default is 1. With neither of its worker flags, the task decides."""
        return self.worker_split_size or (1 if self.worker_gpus else None)
