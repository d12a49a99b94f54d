"""Lists the node's GPUs, and leaves a rank one that TensorFlow has been seen to use, or else none.

The list comes from NVML, since TensorFlow would claim every GPU if it were asked. CUDA reads
CUDA_VISIBLE_DEVICES once, and an MPI that is aware of CUDA starts it. So a rank pins its GPU before
MPI starts, if the launcher says which of the node's ranks it is.
"""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
import sys
from dataclasses import dataclass, replace
from typing import Any, Sequence

import pynvml

from hvd_rasa.cluster import launcher

INSTALL_ADVICE = 'To install what it needs, see "GPUs" in docs/install.md.'
_TRIAL = [sys.executable, "-m", "hvd_rasa.cluster.devices.trial"]
# On a card that is newer than TensorFlow, the driver first compiles the kernels.
_TRIAL_SECONDS = 900
# TensorFlow 2.12 also looks for TensorRT, which training does not need.
_MISSING_LIBRARY = re.compile(r"Could not load dynamic library '(?!libnvinfer)([^']+)'")
_NO_KERNELS = re.compile(r"INVALID_PTX|NO_BINARY_FOR_GPU|no kernel image|required Cuda capability")
_OLD_DRIVER = re.compile(r"driver version is insufficient|UNSUPPORTED_PTX_VERSION")
_CAUSE = re.compile(r"(failed call to cuInit|Loaded runtime CuDNN|Can't find libdevice).*")


@dataclass(frozen=True)
class Gpu:
    """A card, or a MIG slice of one."""

    name: str  # What selects it in CUDA_VISIBLE_DEVICES. Under Slurm, every rank may have a "0".
    uuid: str
    card: str  # The UUID of the whole card.
    memory: int = 0  # Free bytes, or 0 if unknown.
    bus: str = ""  # The card's PCI address, as Linux writes it.
    model: str = "unknown"


@dataclass(frozen=True)
class Pin:
    gpu: Gpu | None = None
    fault: str | None = None  # Why the rank has no GPU, although its node has one.


def visible_gpus() -> list[Gpu]:
    cards: list[list[Gpu]] = []
    with contextlib.suppress(pynvml.NVMLError):  # There may be no driver.
        pynvml.nvmlInit()
        for index in range(pynvml.nvmlDeviceGetCount()):
            with contextlib.suppress(pynvml.NVMLError):  # A scheduler may keep a card from us.
                cards.append(_parts_of(pynvml.nvmlDeviceGetHandleByIndex(index), str(len(cards))))
    return select_gpus(cards, os.environ.get("CUDA_VISIBLE_DEVICES")) if cards else []


def select_gpus(cards: Sequence[Sequence[Gpu]], visible: str | None) -> list[Gpu]:
    """Each card is given as its slices, or else as itself."""
    everything = [gpu for parts in cards for gpu in parts]
    if visible is None:
        return everything
    chosen: list[Gpu] = []
    for name in visible.replace(" ", "").split(","):
        if not name.isdigit() and not name.startswith(("GPU-", "MIG-")):
            break  # CUDA reads no further either, so "-1" and "none" hide every GPU.
        if name.isdigit() and int(name) < len(cards):
            chosen += cards[int(name)]
        else:
            matches = [x for x in everything if x.uuid.startswith(name) or x.card.startswith(name)]
            # A name that is not listed stays, so that the trial of it tells the user.
            chosen += matches or [Gpu(name, name, name)]
    return chosen


def driver_cuda() -> int | None:
    """Returns the latest major version of CUDA that the driver runs, if there is a driver."""
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        return pynvml.nvmlSystemGetCudaDriverVersion() // 1000
    return None


def _parts_of(handle: Any, name: str) -> list[Gpu]:
    uuid, bus = pynvml.nvmlDeviceGetUUID(handle), ""
    with contextlib.suppress(pynvml.NVMLError):  # A GPU on the processor's chip has no address.
        bus = pynvml.nvmlDeviceGetPciInfo(handle).busId[-12:].lower()
    card = Gpu(name, uuid, uuid, _free_memory(handle), bus, pynvml.nvmlDeviceGetName(handle))
    slices = []
    with contextlib.suppress(pynvml.NVMLError):  # Most cards have no MIG.
        for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
            with contextlib.suppress(pynvml.NVMLError):  # Nor is every place taken.
                part = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index)
                uuid = pynvml.nvmlDeviceGetUUID(part)
                slices.append(replace(card, name=uuid, uuid=uuid, memory=_free_memory(part)))
    return slices or [card]


def _free_memory(handle: Any) -> int:
    with contextlib.suppress(pynvml.NVMLError):
        return pynvml.nvmlDeviceGetMemoryInfo(handle).free
    return 0


def pin_before_mpi() -> Pin | None:
    """Returns None if only MPI can tell this rank's place on its node."""
    local_rank = launcher.local_rank()
    return None if local_rank is None else pin_gpu(local_rank)


def pin_gpu(local_rank: int) -> Pin:
    if not (gpus := visible_gpus()):
        return Pin()
    if "tensorflow" in sys.modules:
        from hvd_rasa.compat.graphs import gpus_in_use

        # It is too late to choose, and TensorFlow may hold all the memory that a trial would need.
        if (in_use := gpus_in_use()) is not None:
            if in_use:
                return Pin(gpus[in_use[0] % len(gpus)])
            return Pin(fault="the script had set it up without one before hvd_rasa.init().")
    index = local_rank % len(gpus)
    os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    os.environ["CUDA_VISIBLE_DEVICES"] = gpus[index].name
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    if fault := _try_gpu(gpus[index]):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if "tensorflow" in sys.modules:
        _narrow_tensorflow(None if fault else index)
    return Pin(fault=fault) if fault else Pin(gpus[index])


def _narrow_tensorflow(index: int | None) -> None:
    """A script that has listed the devices has started CUDA, which then ignores the variable."""
    import tensorflow as tf

    listed = tf.config.list_physical_devices("GPU")
    kept = [listed[index % len(listed)]] if listed and index is not None else []
    tf.config.set_visible_devices(kept, "GPU")


def _try_gpu(gpu: Gpu) -> str | None:
    """Uses another process, since a missing library can abort it and a GPU cannot be given back."""
    logs = {"TF_CPP_MIN_LOG_LEVEL": "0", "TF_CPP_VMODULE": "dso_loader=1"}
    try:
        done = subprocess.run(
            _TRIAL,
            env={**os.environ, **logs, "HVD_RASA": "0"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TRIAL_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"a trial of it did not end in {_TRIAL_SECONDS} s."
    return explain(gpu, done.returncode, done.stdout, done.stderr) if done.returncode else None


def explain(gpu: Gpu, status: int, verdict: str, log: str) -> str:
    """TensorFlow's exceptions seldom give the cause, which is in its log."""
    if _NO_KERNELS.search(verdict + log):
        return (
            f"it has no kernels that run on this card ({gpu.model}), and no library brings them. "
            'See "Cards and drivers" in docs/install.md.'
        )
    if _OLD_DRIVER.search(verdict + log):
        return f"the driver is too old for it, since it runs only CUDA {driver_cuda()}."
    if missing := dict.fromkeys(_MISSING_LIBRARY.findall(log)):
        return f"it cannot load {', '.join(missing)}. {INSTALL_ADVICE}"
    last_line = log.strip().rpartition("\n")[2]
    fault = verdict.strip() or f"a trial of it ended with status {status}: {last_line}"
    cause = _CAUSE.search(log)
    return f"{fault} ({cause[0]})" if cause else fault
