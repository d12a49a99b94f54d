"""Stands in for NVML, when its folder is on PYTHONPATH.

MOCK_CARDS is a JSON list with an entry for each card: its free bytes, and then those of its MIG
slices. Wherever there is null, NVML raises an error.
"""

import json
import os
from types import SimpleNamespace


class NVMLError(Exception):
    pass


def _known(value):
    if value is None:
        raise NVMLError
    return value


def _cards():
    return _known(json.loads(os.environ["MOCK_CARDS"]))


def _handle(index):
    memory, *slices = _known(_cards()[index])
    letter = "abcdefgh"[index]
    return SimpleNamespace(uuid=f"GPU-{letter}", memory=memory, slices=slices, index=index)


def _slice(card, index):
    return SimpleNamespace(uuid=f"MIG-{card.uuid[-1]}{index}", memory=_known(card.slices[index]))


globals().update(
    nvmlInit=_cards,
    nvmlSystemGetCudaDriverVersion=lambda: 12080,
    nvmlDeviceGetCount=lambda: len(_cards()),
    nvmlDeviceGetHandleByIndex=_handle,
    nvmlDeviceGetName=lambda card: "Mock GPU",
    nvmlDeviceGetUUID=lambda card: card.uuid,
    nvmlDeviceGetPciInfo=lambda card: SimpleNamespace(busId=f"00000000:{card.index}B:00.0"),
    nvmlDeviceGetMemoryInfo=lambda card: SimpleNamespace(free=_known(card.memory)),
    nvmlDeviceGetMaxMigDeviceCount=lambda card: _known(len(card.slices) or None),
    nvmlDeviceGetMigDeviceHandleByIndex=_slice,
)
