"""Every setting, read from the environment and checked once. `docs/settings.md` explains them."""

from __future__ import annotations

import difflib
import os
import re
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Callable, Mapping, TypeVar

from hvd_rasa.autostart import OFF, ON
from hvd_rasa.errors import HvdRasaError

T = TypeVar("T")
PREFIX = "HVD_RASA_"


@dataclass(frozen=True)
class TextFile:
    """Read with the settings, so that it reaches nodes that have no copy."""

    path: str
    text: str


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt])(?:i?b)?", text.lower())
    if not match or float(match[1]) == 0:
        raise ValueError("a size with its unit, such as 512M or 1.5G")
    return int(float(match[1]) * 1024 ** ("kmgt".index(match[2]) + 1))


def _whole_number(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch("[0-9]{1,9}", text) or int(text) < least:
            raise ValueError(f"a whole number, {least} or more")
        return int(text)

    return parse


def _seconds(least: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", text) or float(text) < least:
            raise ValueError(f"a number of seconds, {least} or more")
        return float(text)

    return parse


def _path(text: str) -> str:
    return os.path.abspath(os.path.expanduser(text))


def _text_file(text: str) -> TextFile:
    try:
        return TextFile(text, Path(_path(text)).read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeError) as error:
        raise ValueError(f"a file of UTF-8 text ({error})") from None


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return text.lower()

    return parse


def _setting(default: T, parse: Callable[[str], T], changes_model: bool = False) -> T:
    return field(default=default, metadata={"parse": parse, "changes_model": changes_model})


@dataclass(frozen=True)
class Settings:
    """The field `memory_budget` is the variable HVD_RASA_MEMORY_BUDGET, and so on."""

    memory_budget: int | None = _setting(None, _size)
    ranks: int | None = _setting(None, _whole_number(1))
    threads: int | None = _setting(None, _whole_number(1))
    transport: str = _setting("auto", _one_of("auto", "horovod", "mpi"))
    engine: str = _setting("auto", _one_of("auto", "native", "graph", "xla"))
    placement: str = _setting("auto", _one_of("auto", "split"))
    report: str | None = _setting(None, _path)
    snapshot_dir: str | None = _setting(None, _path)
    snapshot_seconds: float | None = _setting(None, _seconds(0.001))
    timeout: float = _setting(120.0, _seconds(2))
    audio_cache: int | None = _setting(None, _size)
    buckets: int = _setting(1, _whole_number(1))
    bad_clips: str = _setting("stop", _one_of("stop", "skip"))
    max_tokens: int | None = _setting(None, _whole_number(1), changes_model=True)
    batch_size: str = _setting("global", _one_of("global", "per-rank"), changes_model=True)
    warmup_epochs: int = _setting(1, _whole_number(0), changes_model=True)
    compression: str = _setting("none", _one_of("none", "bfloat16"), changes_model=True)
    precision: str = _setting("float32", _one_of("float32", "bfloat16"), changes_model=True)
    patience: int | None = _setting(None, _whole_number(1), changes_model=True)
    validation_file: TextFile | None = _setting(None, _text_file, changes_model=True)

    def changing_the_model(self) -> dict[str, Any]:
        """Returns the settings that change the trained model and differ from their defaults."""
        changed = {
            setting.name: getattr(self, setting.name)
            for setting in fields(self)
            if setting.metadata["changes_model"] and getattr(self, setting.name) != setting.default
        }
        return {name: x.text if isinstance(x, TextFile) else x for name, x in changed.items()}


def read_settings(environment: Mapping[str, str] = os.environ) -> Settings:
    known = {PREFIX + setting.name.upper(): setting for setting in fields(Settings)}
    values = {}
    for name, raw in environment.items():
        text = raw.strip()
        if name == "HVD_RASA" and text.lower() not in ("", *ON, *OFF):
            raise HvdRasaError(f"HVD_RASA={raw!r} is not valid: expected 1, 0, true or false.")
        if not name.startswith(PREFIX) or not text:
            continue
        if name not in known:
            if meant := _setting_like(name[len(PREFIX) :]):
                raise HvdRasaError(f"{name} is not a setting. Did you mean {PREFIX}{meant}?")
            continue
        try:
            values[known[name].name] = known[name].metadata["parse"](text)
        except ValueError as expected:
            raise HvdRasaError(f"{name}={raw!r} is not valid: expected {expected}.") from None
    return Settings(**values)


def _setting_like(name: str) -> str | None:
    """Finds a near miss. Other names are the user's own, or those of a Kubernetes service."""
    known = ["CACHE", *(setting.name.upper() for setting in fields(Settings))]
    if name in known:  # The tools that build environments read CACHE.
        return None
    name = name.upper()
    # PORT and REPO are no slips for REPORT, so the lengths must be close too.
    as_long = [x for x in known if abs(len(x) - len(name)) <= max(1, len(x) // 4)]
    slips = difflib.get_close_matches(name, as_long, cutoff=0.78)
    with_other_words = [x for x in known if f"_{x}_" in f"_{name}_" or x.startswith(f"{name}_")]
    return next(iter(slips + with_other_words), None)
