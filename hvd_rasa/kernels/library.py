"""Loads the build of `native/` that suits this processor, and calls it with checked arrays."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import math
from pathlib import Path
from typing import Any, Callable

import numpy as np

from hvd_rasa.errors import HvdRasaError

# Best first, with the processor flags that each needs. setup.py compiles them.
BUILDS = {"avx512": {"avx512f", "avx512dq"}, "avx2": {"avx2", "fma"}, "portable": set()}

# Arrays: F float32, I int32, L int64. Numbers: n int64, d double, k a 64-bit key or address.
_SIGNATURES = {
    "to_tiles": "FnnF",
    "to_rows": "FnnF",
    "linear": "nIIIFFFnnnnF",
    "reorder": "FInF",
    "linear_gradient": "nIIIFFnnnFF",
    "layer_norm": "FFFdnnFFF",
    "layer_norm_gradient": "FFFFnnFFF",
    "dropout": "FFndkF",
    "gelu_dropout": "FndkF",
    "attention": "FFFInnnndkF",
    "attention_gradient": "FFFInnnndkFFFF",
    "look_up": "LLFnInFnnF",
    "look_up_gradient": "LLFnIFnF",
    "adam": "FFFIFnnIFddddF",
    "pulse": "kkkkInnn",
}
_ARRAYS = {"F": np.dtype(np.float32), "I": np.dtype(np.int32), "L": np.dtype(np.int64)}
_NUMBERS = {"n": ctypes.c_int64, "d": ctypes.c_double, "k": ctypes.c_uint64}


def usable_builds() -> list[str]:
    flags = set(Path("/proc/cpuinfo").read_text().split())
    return [name for name, needs in BUILDS.items() if needs <= flags]


class Library:
    """Has a method for each kernel."""

    def __init__(self, build: str) -> None:
        module = importlib.util.find_spec(f"hvd_rasa.kernels._{build}")
        if module is None:
            raise HvdRasaError("The compiled kernels are missing: install hvd-rasa again with pip.")
        self._shared_object = ctypes.CDLL(module.origin)

    def __getattr__(self, name: str) -> Callable[..., int]:
        signature, function = _SIGNATURES[name], getattr(self._shared_object, name)
        function.argtypes = [_NUMBERS.get(code, ctypes.c_void_p) for code in signature]
        function.restype = ctypes.c_int64
        arrays = [(at, _ARRAYS[code]) for at, code in enumerate(signature) if code in _ARRAYS]

        def call(*arguments: Any) -> int:
            plain = list(arguments)
            for at, dtype in arrays:
                if (array := arguments[at]) is not None:
                    if array.dtype != dtype or not array.flags.c_contiguous:
                        raise TypeError(f"Argument {at} of {name} must be contiguous {dtype}.")
                    plain[at] = array.ctypes.data
            return function(*plain)

        setattr(self, name, call)
        return call


@functools.lru_cache(maxsize=None)
def native() -> Library:
    return Library(usable_builds()[0])


def empty(*shape: int) -> np.ndarray:
    """Float32 on a cache line's boundary: vectors load faster, and TensorFlow needs no copy."""
    size = math.prod(shape)
    spare = np.empty(size + 16, np.float32)
    skip = -spare.ctypes.data % 64 // 4
    return spare[skip : skip + size].reshape(shape)


def zeros(*shape: int) -> np.ndarray:
    array = empty(*shape)
    array.fill(0)
    return array
