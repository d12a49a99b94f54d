"""Writes and reads Rasa's model archive in one pass, with a quicker gzip than Python's."""

from __future__ import annotations

import contextlib
import json
import os
import tarfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Callable, Iterator

from isal import igzip, isal_zlib
from rasa.engine.storage import local_model_storage
from rasa.engine.storage.local_model_storage import MODEL_ARCHIVE_METADATA_FILE, LocalModelStorage
from rasa.engine.storage.storage import ModelMetadata

from hvd_rasa.cluster.installation import version_of
from hvd_rasa.cluster.report import stopwatch
from hvd_rasa.frameworks.rasa import Stock
from hvd_rasa.util.files import whole_file
from hvd_rasa.util.patching import Patch, installed, replaced

_OPTIONS: Any = {"copybufsize": 1 << 20, "dereference": True}
# After any of these, stock reads the archive and says in its own words what is wrong.
_UNREADABLE: Any = (OSError, EOFError, tarfile.TarError, isal_zlib.error)


def patches() -> list[Patch]:
    return [
        Patch(LocalModelStorage, "_extract_archive_to_directory", _extract),
        Patch(LocalModelStorage, "metadata_from_archive", _read_metadata),
    ]


def write_archive(storage: LocalModelStorage, path: Path, *args: object) -> ModelMetadata:
    """Rasa's `create_model_package`, but quick and atomic."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)  # Another job may be making it too.
    # Stock first copies all the weights, only to have them beside the metadata.
    linking = SimpleNamespace(copytree=lambda source, to: os.symlink(Path(source).absolute(), to))
    writing = replaced(local_model_storage, "TarSafe", SimpleNamespace(open=_writing))
    signing = installed([Patch(ModelMetadata, "as_dict", _signed)])
    with writing, signing, replaced(local_model_storage, "shutil", linking):
        return storage.create_model_package(path, *args)


def _signed(stock: Stock, metadata: ModelMetadata) -> dict[str, object]:
    """Stock reads only the keys that it knows."""
    return {**stock(metadata), "hvd_rasa_version": version_of("hvd-rasa") or "unknown"}


@contextlib.contextmanager
def _writing(path: Path, mode: str) -> Iterator[object]:
    def add(folder: Path, arcname: str) -> None:
        # The metadata comes first, since Rasa often wants nothing else.
        for name in sorted(os.listdir(folder), key=lambda x: x != MODEL_ARCHIVE_METADATA_FILE):
            tar.add(folder / name, name)

    stopwatch.begin("writing the model")
    stopwatch.model = str(path)
    # zlib's quickest level takes several times as long, and compresses no better.
    with whole_file(path) as file, igzip.IGzipFile("", "wb", 1, file) as stream:  # noqa: SIM117
        with tarfile.open(fileobj=stream, mode="w", **_OPTIONS) as tar:
            yield SimpleNamespace(add=add)


@contextlib.contextmanager
def _reading(path: str | Path) -> Iterator[tarfile.TarFile]:
    with igzip.open(path) as stream, tarfile.open(fileobj=stream, mode="r:", **_OPTIONS) as tar:
        yield tar


def _extract(stock: Stock, path: str | Path, folder: Path) -> None:
    """Stock unzips it all twice, the first time to see that nothing leads out of the folder."""
    try:
        with _reading(path) as tar:
            for member in tar:
                name = Path(member.name)
                if name.is_absolute() or ".." in name.parts or not _is_plain(member):
                    raise tarfile.ExtractError(member.name)
                tar.extract(member, folder, set_attrs=member.isfile())
    except _UNREADABLE:
        stock(path, folder)
    LocalModelStorage._assert_not_rasa2_archive(folder)


def _is_plain(member: tarfile.TarInfo) -> bool:
    return member.isfile() or member.isdir()


def _read_metadata(
    stock: Callable[..., ModelMetadata], kind: type, model_archive_path: str | Path
) -> ModelMetadata:
    """Stock unpacks all the weights for this."""
    with contextlib.suppress(*_UNREADABLE), _reading(model_archive_path) as tar:
        for member in tar:
            if member.name == MODEL_ARCHIVE_METADATA_FILE and (file := tar.extractfile(member)):
                return ModelMetadata.from_dict(json.load(file))
    return stock(kind, model_archive_path)
