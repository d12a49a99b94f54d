"""`init()` for a user's own script: joins the job, and makes an uncaught error end every rank."""

from __future__ import annotations

import atexit
import functools
import sys
import threading
from typing import Callable, NoReturn, SupportsIndex

from hvd_rasa.cluster.collectives.group import Lockstep
from hvd_rasa.cluster.control.failure import describe, kind_of
from hvd_rasa.cluster.devices.allotment import summarise
from hvd_rasa.cluster.job import current_job
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.util.console import logger
from hvd_rasa.util.patching import Patch, install


def init() -> None:
    """Joins the job. Call it on every rank, before TensorFlow computes anything."""
    world()
    if current_job().device.gpu and local_rank():
        _list_gpu_at_local_rank()
    if "tensorflow" in sys.modules:  # Otherwise the first optimizer, input or pipeline does this.
        from hvd_rasa.cluster.devices.onednn import avoid_reference_kernels

        avoid_reference_kernels()


def is_initialized() -> bool:
    """Whether this process has joined the job."""
    return world.cache_info().currsize > 0


def shutdown() -> None:
    """For scripts written for Horovod. A rank leaves the job at exit, so nothing is left to do."""


def rank() -> int:
    """This process's number in the job, from 0."""
    return world().rank


def size() -> int:
    """The number of ranks: 1 without a launcher."""
    return world().size


def local_rank() -> int:
    """This process's number among the ranks of its node."""
    world()
    return current_job().node.rank


def local_size() -> int:
    """The number of ranks on this process's node."""
    world()
    return current_job().node.size


def cross_rank() -> int:
    """This process's number among the ranks that have its local rank, of which a node has one."""
    return _across_nodes().index(rank())


def cross_size() -> int:
    """The number of nodes that have a rank with this process's local rank."""
    return len(_across_nodes())


def _across_nodes() -> list[int]:
    mine, nodes = local_rank(), [device.node for device in current_job().devices]
    return [number for number, node in enumerate(nodes) if nodes[:number].count(node) == mine]


@functools.lru_cache(maxsize=None)
def _list_gpu_at_local_rank() -> None:

    install(listing_at(local_rank()))


@functools.lru_cache(maxsize=None)
def world() -> Lockstep:
    job = current_job()
    ranks = Lockstep(job.world)
    if ranks.size > 1:
        sys.excepthook = _end_job
        sys.exit = _exit
        atexit.register(_leave, ranks)
        if ranks.rank == 0:
            logger.info(summarise(job.devices))
    return ranks


def _end_job(kind: type, error: BaseException, traceback: object) -> NoReturn:
    current_job().failures.fail(describe(error), kind=kind_of(error))


def _leave(ranks: Lockstep) -> None:
    try:
        ranks.barrier("exiting")
    except HvdRasaError as error:
        current_job().failures.fail(str(error))


class _FailingExit(SystemExit):
    """Python has no hook for an uncaught SystemExit, but it does read `code` to get the status."""

    @property
    def code(self) -> object:  # type: ignore[override]
        code = self.args[0]
        if sys._getframe().f_back is None:  # No caller is left, so nothing caught this.
            status = code if isinstance(code, int) else 1
            current_job().failures.fail(f"the script called sys.exit({code!r})", status)
        return code


def _exit(status: object = None, /) -> NoReturn:
    failing = status not in (None, 0) and threading.current_thread() is threading.main_thread()
    raise (_FailingExit if failing else SystemExit)(status)


class _OwnDevice(list):
    """A list of one device, which is also found at the place that it had among the node's."""

    local_rank = 0

    def __getitem__(self, index: SupportsIndex | slice) -> object:  # type: ignore[override]
        return super().__getitem__(0 if index == self.local_rank else index)


def listing_at(local_rank: int, kind: str = "GPU") -> list[Patch]:
    """Keeps `gpus[hvd.local_rank()]` in a Horovod script working once a rank has one GPU."""
    import tensorflow as tf

    def listed(stock: Callable[..., list[object]], device_type: str | None = None) -> list[object]:
        devices = stock(device_type)
        if device_type != kind or len(devices) != 1:
            return devices
        own = _OwnDevice(devices)
        own.local_rank = local_rank
        return own

    return [Patch(x, "list_physical_devices", listed) for x in (tf.config, tf.config.experimental)]
