"""Stands in for `rasa.__main__` in a process that a launcher started."""

from __future__ import annotations

import importlib
import sys

from hvd_rasa.frameworks.rasa.commands.command import run_command


def main() -> None:
    _unregister()
    run_command()


def __getattr__(name: str) -> object:
    if name.startswith("__"):
        raise AttributeError(name)
    _unregister()
    return getattr(importlib.import_module("rasa.__main__"), name)


def _unregister() -> None:
    """Removes this stand-in from `sys.modules`, so that the next import finds Rasa's module."""
    if getattr(sys.modules.get("rasa.__main__"), "__file__", None) == __file__:
        del sys.modules["rasa.__main__"]


if __name__ == "__main__":
    main()
