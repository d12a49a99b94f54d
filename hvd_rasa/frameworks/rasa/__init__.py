"""Rasa 3.6. A launched `rasa` starts in `commands/`, where `patches.py` lists what is replaced."""

from typing import Any, Callable

Stock = Callable[..., Any]  # The function of Rasa's that a patch replaces, and is given first.
