"""Compiles the kernels once for each kind of machine, and keeps them in the user's cache.

Compiling takes some seconds, so a job starts it in another process while Rasa reads the project.
Importing a module of kernels then waits for that process, and loads what it has made.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib
import importlib.metadata
import inspect
import os
import subprocess
import sys
import threading
from pathlib import Path
from typing import Callable, TypeVar

from filelock import FileLock

from hvd_rasa.util.files import cache_folder
from hvd_rasa.util.patching import replaced

_MODULES = ("tiles", "rows", "attention", "crf", "adam")
Result = TypeVar("Result")


def kernel(function: Callable[..., Result]) -> Callable[..., Result]:
    """Compiles `function` for the types that it is annotated with, which each call checks.

    It runs without the GIL.
    """
    import numba

    from hvd_rasa.kernels.vectors import OPTIONS, TYPES

    parameters = inspect.signature(function).parameters.values()
    signature = tuple(TYPES[each.annotation] for each in parameters)
    folder = _folder()
    with FileLock(folder / "lock") if folder else contextlib.nullcontext():  # noqa: SIM117
        with replaced(numba.config, "CACHE_DIR", str(folder)):
            compile_now = numba.njit([signature], nogil=True, cache=bool(folder), **OPTIONS)
            return compile_now(function)


@functools.lru_cache(maxsize=None)
def start_compiling() -> subprocess.Popen[bytes] | None:
    """Unless the cache has the kernels. The other process does not outlive this one."""
    if are_compiled() or not _folder():
        return None
    # A failure shows again, with its message, when a rank imports the kernels.
    command, quiet = [sys.executable, "-m", __name__], subprocess.DEVNULL
    environment = {**os.environ, "HVD_RASA": "0"}
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, env=environment
    )


def are_compiled() -> bool:
    folder = _folder()
    return bool(folder and (folder / "complete").exists())


def load_all() -> None:
    for name in _MODULES:
        importlib.import_module(f"{__package__}.{name}")
    if folder := _folder():
        (folder / "complete").touch()


@functools.lru_cache(maxsize=None)
def _folder() -> Path | None:
    """Named for all that the machine code depends on. Numba itself looks only at a kernel's file.

    It is None where the cache cannot be written, and each process then compiles for itself.
    """
    from llvmlite import binding

    about = [
        sys.version,
        importlib.metadata.version("numba"),
        binding.get_host_cpu_name(),
        binding.get_host_cpu_features().flatten(),
        sorted(item for item in os.environ.items() if item[0].startswith("NUMBA_")),
        [(str(x), x.read_text("utf-8")) for x in sorted(Path(__file__).parent.glob("*.py"))],
    ]
    folder = cache_folder() / "kernels" / hashlib.sha256(repr(about).encode()).hexdigest()[:16]
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder if os.access(folder, os.W_OK) else None


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(0)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, daemon=True).start()
    load_all()
