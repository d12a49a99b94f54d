"""Keeps the line `gpus[hvd.local_rank()]` of a Horovod script working once a rank has one GPU."""

from __future__ import annotations

from typing import Callable, SupportsIndex

from hvd_rasa.util.patching import Patch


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
