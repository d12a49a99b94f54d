"""Takes over the `rasa` command of a launched process. `hvd_rasa.pth` calls `install`.

It imports almost nothing, since every Python process under a launcher runs it.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec
from typing import Any


class _RasaWatcher:
    """Sees the import of `rasa` before NumPy or TensorFlow have read their thread settings."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name == "rasa":
            sys.meta_path.remove(self)
            if _is_rasa_command():
                from hvd_rasa.hosts.rasa.command import run_command

                sys.exit(run_command())
        return None


def _is_rasa_command() -> bool:
    if sys.argv[0] != "-m":
        return os.path.basename(sys.argv[0]) == "rasa"
    # Python is still looking for the module to run, whose name stands before the arguments.
    with open("/proc/self/cmdline", "rb") as words:
        module = words.read().split(b"\0")[-len(sys.argv) - 1]
    return module in (b"rasa", b"-mrasa", b"rasa.__main__")


def install() -> None:
    # In a virtual environment Python may read a .pth file twice.
    installed = any(isinstance(finder, _RasaWatcher) for finder in sys.meta_path)
    if os.environ.get("HVD_RASA", "").strip() != "0" and not installed:
        sys.meta_path.insert(0, _RasaWatcher())
