"""What is installed beside this package, and how nodes differ. It does not import TensorFlow."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import sys
from fnmatch import fnmatch
from importlib import metadata
from pathlib import Path
from typing import Mapping, Sequence

from hvd_rasa.errors import HvdRasaError

BUILD_ADVICE = "Run: hvd-rasa build-horovod"
SUPPORTED_FRAMEWORKS = {
    "rasa": ("3.5.17", "3.6.*"),
    "TensorFlowASR": ("3.1.*",),
    "lingvo": ("0.13.*",),
}
_TENSORFLOWS = ("tensorflow", "tensorflow-cpu", "tensorflow-cpu-aws", "tensorflow-aarch64")
_OTHERS = ("hvd-rasa", "keras", "numpy", "horovod", "mpi4py", "rasa", "TensorFlowASR", "lingvo")
_MOST_NAMED = 20


def version_of(*names: str) -> str | None:
    """Returns the version of the first of these distributions that is installed."""
    for name in names:
        with contextlib.suppress(metadata.PackageNotFoundError):
            return metadata.version(name)
    return None


def tensorflow_version() -> str | None:
    return version_of(*_TENSORFLOWS)


def versions(with_horovod: bool = True) -> dict[str, str]:
    """Returns the versions of all the software that affects what a rank computes."""
    found = {"Python": "{}.{}".format(*sys.version_info), "tensorflow": tensorflow_version()}
    found.update({name: version_of(name) for name in _OTHERS if with_horovod or name != "horovod"})
    return {name: version for name, version in found.items() if version}


def package_folder(name: str) -> Path | None:
    spec = importlib.util.find_spec(name)
    return Path(spec.origin).parent if spec and spec.origin else None


def horovod_frameworks() -> dict[str, str]:
    """Returns the version of each framework that the installed Horovod was built for."""
    if folder := package_folder("horovod"):
        with contextlib.suppress(OSError, ValueError):
            return json.loads((folder / "metadata.json").read_text())
    return {}


def horovod_fault() -> str | None:
    if not package_folder("horovod"):
        return f"Horovod is not installed. {BUILD_ADVICE}"
    if not (built_for := horovod_frameworks().get("tensorflow")):
        return f"Horovod was built without TensorFlow. {BUILD_ADVICE}"
    installed = tensorflow_version()
    if installed and installed != built_for:
        mismatch = f"Horovod was built for TensorFlow {built_for}, but {installed} is installed."
        return f"{mismatch} {BUILD_ADVICE}"
    return None


def horovod_has_nccl() -> bool:
    """Reads the library, which would load only after TensorFlow."""
    folder = package_folder("horovod")
    libraries = folder.glob("tensorflow/mpi_lib*.so") if folder else ()
    return any(b"ncclAllReduce" in library.read_bytes() for library in libraries)


def framework_fault(name: str) -> str | None:
    version, supported = version_of(name), SUPPORTED_FRAMEWORKS[name]
    if not version:
        return f"{name} is not installed."
    if not any(fnmatch(version, pattern) for pattern in supported):
        return (
            f"{name} {version} is not supported, only {' and '.join(supported).replace('*', 'x')}."
        )
    return None


def differences(nodes: Sequence[str], by_rank: Sequence[Mapping[str, object]]) -> list[str]:
    """Returns a line for each difference. Text values are quoted, and others (digests) are not."""
    first, lines = by_rank[0], []
    for node, theirs in zip(nodes, by_rank):
        for name in {**first, **theirs}:
            if name not in theirs:
                lines.append(f"{node} lacks {name}")
            elif name not in first:
                lines.append(f"{node} has {name}, which {nodes[0]} lacks")
            elif theirs[name] != first[name] and isinstance(first[name], str):
                lines.append(f"{node} has {name} {theirs[name]}, and {nodes[0]} {first[name]}")
            elif theirs[name] != first[name]:
                lines.append(f"{node} has another {name} than {nodes[0]}")
    return list(dict.fromkeys(lines))


def require_alike(what: str, nodes: Sequence[str], by_rank: Sequence[Mapping[str, object]]) -> None:
    if lines := differences(nodes, by_rank):
        if len(lines) > _MOST_NAMED:
            lines[_MOST_NAMED:] = [f"and {len(lines) - _MOST_NAMED} more"]
        raise HvdRasaError("\n  ".join([f"Every node needs the same {what}, but:", *lines]))
