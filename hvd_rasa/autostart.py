"""Takes over the `rasa` or `tensorflow_asr` command of a launched process, and `rasa.train`.

`hvd_rasa.pth` calls `install`. It imports almost nothing, since every launched Python runs it.
"""

from __future__ import annotations

import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Sequence

ON, OFF = ("1", "true", "yes", "on"), ("0", "false", "no", "off")  # The values of HVD_RASA.
_SPEECH_MODULES = ("tensorflow_asr", "tensorflow_asr.scripts", "tensorflow_asr.scripts.train")


class _MainFinder:
    """An import hook that puts our `main` in place of the framework's, also for `python -m`."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if is_turned_off():
            return None
        if name == "rasa.__main__":
            uninstall()
            return importlib.util.spec_from_file_location(name, _entry("rasa"))
        if name in _SPEECH_MODULES and _runs_speech_command():
            folders: list[str] | None = None if name.endswith(".train") else []
            return importlib.util.spec_from_file_location(
                name, _entry("asr"), submodule_search_locations=folders
            )
        return None


class _TrainingFinder:
    """An import hook that has Rasa's functions for training patched as soon as they exist."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        if name != "rasa.model_training" or is_turned_off():
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and spec.origin:
            spec.loader = _TrainingLoader(name, spec.origin)
        return spec


class _TrainingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        importlib.import_module("hvd_rasa.frameworks.rasa.commands.calls").take_over(module)


def install() -> None:
    # In a virtual environment Python may read a .pth file twice.
    others = [x for x in sys.meta_path if not isinstance(x, (_MainFinder, _TrainingFinder))]
    sys.meta_path = [_MainFinder(), _TrainingFinder(), *others]


def uninstall() -> None:
    """Lets the next import find the framework's own `main`."""
    sys.meta_path = [finder for finder in sys.meta_path if not isinstance(finder, _MainFinder)]


def is_turned_off() -> bool:
    return os.environ.get("HVD_RASA", "").strip().lower() in OFF


def _entry(framework: str) -> str:
    return os.path.join(os.path.dirname(__file__), "frameworks", framework, "entry.py")


def _runs_speech_command() -> bool:
    """Tells the command from a user's own script, which must import the real package."""
    if sys.argv[0] == "-m":
        return _SPEECH_MODULES[-1] in getattr(sys, "orig_argv", ())
    return os.path.basename(sys.argv[0]) == "tensorflow_asr"
