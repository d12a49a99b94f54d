"""Takes over the `rasa` command of a launched process. `hvd_rasa.pth` calls `install`.

It imports almost nothing, since every Python process under a launcher runs it.
"""

from __future__ import annotations

import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from typing import Any

_OUR_MAIN = os.path.join(os.path.dirname(__file__), "hosts", "rasa", "entry.py")


class _MainFinder:
    """Gives our `main` in place of Rasa's, to the `rasa` script and to `python -m rasa` alike."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "rasa.__main__" or os.environ.get("HVD_RASA", "").strip() == "0":
            return None
        uninstall()
        return importlib.util.spec_from_file_location(name, _OUR_MAIN)


def install() -> None:
    uninstall()  # In a virtual environment Python may read a .pth file twice.
    sys.meta_path.insert(0, _MainFinder())


def uninstall() -> None:
    sys.meta_path = [finder for finder in sys.meta_path if not isinstance(finder, _MainFinder)]
