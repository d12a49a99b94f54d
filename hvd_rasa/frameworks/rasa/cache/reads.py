"""Notes the files, folders and variables that a component reads while it trains.

No key can know these beforehand. So they are stored with the result, which is used again only
while each of them is as it was.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.util
import os
import sys
import sysconfig
import threading
from pathlib import Path
from typing import Any, Iterator, Mapping

from hvd_rasa.frameworks.rasa import Stock
from hvd_rasa.snapshots.store import digest
from hvd_rasa.util.patching import Patch, attach, install

_STANDARD = sysconfig.get_paths()["stdlib"]
_INSTALLED = tuple(sysconfig.get_paths()[name] for name in ("purelib", "platlib"))
_SYSTEM = ("/dev/", "/proc/", "/sys/")
# These settings name folders that a component fills, and that other models share.
_FILLED = ("cache_dir", "tensorboard_log_directory")
_current = threading.local()  # Graph nodes take turns, each in a thread of its own.


def state_of(name: str) -> str:
    """A digest of a variable ("$NAME"), of the names in a folder ("NAME/*"), or of a path."""
    try:
        if name.startswith("$"):
            return digest(os.environ.get(name[1:]))
        if name.endswith("/*"):
            return digest(sorted(os.listdir(name[:-1])))
        if not os.path.isdir(name):
            return _of_file(name)
        files = (Path(top, x) for top, _, xs in os.walk(name, followlinks=True) for x in xs)
        return digest([[str(path), state_of(str(path))] for path in sorted(files)])
    except (OSError, ValueError):
        return ""


def is_in_project(file: str | None) -> bool:
    """Whether a module's file is the user's own, and not Python's or an installed package's."""
    ours = str(Path(__file__).parents[3]) + os.sep
    return file is not None and not file.startswith((_STANDARD, *_INSTALLED, ours, "<frozen"))


def _of_file(path: str) -> str:
    status = os.stat(path)
    return _of_contents(path, status.st_ino, status.st_ctime_ns) if os.path.isfile(path) else ""


@functools.lru_cache(maxsize=None)
def _of_contents(path: str, *version: int) -> str:
    """By its contents, so that a fresh checkout of the project keeps its cache."""
    hashed = hashlib.sha1()
    with open(path, "rb") as file:
        while chunk := file.read(1 << 20):
            hashed.update(chunk)
    return hashed.hexdigest()[:16]


class Reads:
    def __init__(self, module: str, config: Mapping[str, object], storage: Path | str) -> None:
        """For a component of that `module`. What is in `storage` is the graph's own. Compiled code
        opens its files unseen, so whatever path the config names counts as read."""
        self.found: dict[str, str] = {}
        self._package, self._storage = module.partition(".")[0], str(storage)
        self._written: set[str] = set()
        for setting, value in config.items():
            for text in value if isinstance(value, list) else [value]:
                if isinstance(text, str) and text and setting not in _FILLED:
                    self._note_setting(text, is_single=text is value)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        _install_hooks()
        with _noting_in(self):
            yield

    def _note_setting(self, text: str, is_single: bool) -> None:
        # A text such as "/" or "." is more likely a separator than a folder to be read.
        path = Path(os.path.abspath(os.path.expanduser(text)))
        holds_project = path in (Path.cwd(), *Path.cwd().parents)
        if not holds_project and (is_single or os.path.exists(path)):
            self._note(_name_of(path))

    def _note(self, name: str) -> None:
        if name not in self.found and name not in self._written:
            self.found[name] = state_of(name)

    def _note_file(self, path: str, flags: int) -> None:
        if path.endswith((".py", ".pyc")):
            # Tracing reads the source too, but a comment in it must not count.
            if not (_caller()[1].startswith("<frozen importlib") and is_in_project(path)):
                return
            with contextlib.suppress(ValueError):
                path = importlib.util.source_from_cache(path)
        if path.startswith((self._storage, *_SYSTEM)) or os.path.isdir(path):
            return
        if flags & os.O_ACCMODE == os.O_RDONLY:
            self._note(_name_of(path))
        else:
            self._written.add(_name_of(path))
            self.found.pop(_name_of(path), None)

    def _note_if_own(self, name: str) -> None:
        """Libraries list folders and read variables that differ in every run."""
        package, file = _caller()
        if (package == self._package != "rasa") or is_in_project(file):
            self._note(name)


def note_imports(stock: Stock, name: str, *args: object, **kwargs: object) -> object:
    """Wraps `class_from_module_path`. What the user's modules read as they are imported is left in
    them as one more table, for `keys.code_of` to find."""
    if "." not in name or name.startswith("rasa.") or name.rpartition(".")[0] in sys.modules:
        return stock(name, *args, **kwargs)
    reads, before = Reads(name, {}, os.devnull), set(sys.modules)
    with reads.watching():
        kind = stock(name, *args, **kwargs)
    found = [x for x in sorted(reads.found.items()) if is_in_project(x[0]) and x[0][-3:] != ".py"]
    for module in map(sys.modules.get, set(sys.modules) - before):
        if is_in_project(getattr(module, "__file__", None)):
            attach(module, "_hvd_rasa_reads", found)
    return kind


def unwatched() -> contextlib.AbstractContextManager[None]:
    """For our own files, such as snapshots."""
    return _noting_in(None)


@contextlib.contextmanager
def _noting_in(reads: Reads | None) -> Iterator[None]:
    before, _current.reads = getattr(_current, "reads", None), reads
    try:
        yield
    finally:
        _current.reads = before


@functools.lru_cache(maxsize=None)
def _install_hooks() -> None:
    """Python cannot remove an audit hook, so it is added only once a component needs it."""
    sys.addaudithook(_on_event)
    install([Patch(type(os.environ), "__getitem__", _on_variable)])


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in ("open", "os.listdir", "os.scandir") or isinstance(arguments[0], int):
        return
    if reads := getattr(_current, "reads", None):
        with unwatched():
            path = os.path.abspath(os.fsdecode(arguments[0] or "."))
            if event == "open":
                reads._note_file(path, arguments[2])
            elif not path.startswith(reads._storage):
                reads._note_if_own(f"{_name_of(path)}/*")


def _on_variable(stock: Stock, variables: object, name: str) -> object:
    if reads := getattr(_current, "reads", None):
        with unwatched():
            reads._note_if_own(f"${name}")
    return stock(variables, name)


def _caller() -> tuple[str, str]:
    """The package and the file of the code that asked the standard library to read."""
    frame = sys._getframe(1)
    while frame.f_back:
        module = frame.f_globals.get("__name__", "")
        file = frame.f_code.co_filename
        is_standard = file.startswith(_STANDARD) and not file.startswith(_INSTALLED)
        if not (is_standard or module in (__name__, Patch.__module__)):
            break
        frame = frame.f_back
    return module.partition(".")[0], file


def _name_of(path: str | Path) -> str:
    """Within the project it is relative, since copies of a project may share a cache."""
    relative = os.path.relpath(path)
    return str(path) if relative.startswith(("..", "$")) else relative
