"""The cache's place, and files that appear whole or not at all."""

from __future__ import annotations

import contextlib
import os
import uuid
from pathlib import Path
from typing import BinaryIO, Iterator

from hvd_rasa.errors import HvdRasaError


def cache_folder() -> Path:
    """Where what has been compiled is kept."""
    of_user = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("HVD_RASA_CACHE") or Path(of_user, "hvd-rasa")).absolute()


@contextlib.contextmanager
def whole_file(path: str | Path) -> Iterator[BinaryIO]:
    """Writes `path` atomically, through O_TMPFILE where possible, so that a kill leaves nothing."""
    path = Path(path)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        nameless = _open_nameless(path.parent)
        with open(partial if nameless is None else nameless, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            if nameless is not None:
                # `src_dir_fd` makes Python call linkat, which can follow the link in /proc.
                os.link(f"/proc/self/fd/{nameless}", partial, src_dir_fd=nameless)
        partial.replace(path)
    except OSError as error:
        raise HvdRasaError(f"{path} cannot be written: {error.strerror or error}.") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _open_nameless(folder: Path) -> int | None:
    try:
        return os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666)
    except (AttributeError, OSError):  # Only Linux has it, and not on every file system.
        return None
