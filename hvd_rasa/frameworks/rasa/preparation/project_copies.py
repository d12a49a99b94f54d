"""Checks that all nodes have the same copy of the project, before Rasa reads rank 0's."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import inspect
import itertools
import json
import os
from pathlib import Path
from typing import Any, Callable, Iterator, Sequence

from rasa.shared.importers.importer import TrainingDataImporter
from rasa.shared.utils.io import read_yaml_file

from hvd_rasa.cluster.control.remote_calls import run_everywhere
from hvd_rasa.cluster.installation import require_alike
from hvd_rasa.cluster.job import current_job
from hvd_rasa.frameworks.rasa.graph.runner import leads_other_ranks
from hvd_rasa.util.console import logger
from hvd_rasa.util.patching import Patch

_SUFFIXES = (".yml", ".yaml", ".json", ".py")


def patches() -> list[Patch]:
    """For one training, whose first importer names the project's files."""
    calls = itertools.count()

    def load(stock: Callable[..., object], *args: object, **kwargs: object) -> object:
        job = current_job()
        if leads_other_ranks() and job.node.size < job.world.size and next(calls) == 0:
            given = inspect.signature(stock).bind(*args, **kwargs).arguments
            data = given.get("training_data_paths") or []
            data = [given.get("domain_path"), *([data] if isinstance(data, (str, Path)) else data)]
            sources = [*filter(None, data), *_modules(given.get("config") or {})]
            _compare(given.get("config_path"), sources)
        return stock(*args, **kwargs)

    return [Patch(TrainingDataImporter, "load_from_dict", load)]


def _compare(config: str | None, sources: Sequence[str]) -> None:
    own_digests = functools.partial(_own_digests, config, sources)
    copies = zip(current_job().node_names, run_everywhere(own_digests))
    by_node = {node: digests for node, digests in copies if digests is not None}
    for node in list(by_node)[1:]:
        if not by_node[node]:
            logger.info(f"{node} has no copy of the project, and gets its data from rank 0")
            del by_node[node]
    require_alike("project", list(by_node), list(by_node.values()))


def _own_digests(config: str | None, sources: Sequence[str]) -> dict[str, bytes] | None:
    if current_job().node.rank != 0:
        return None
    contents = {os.path.relpath(path): _digest(path.read_bytes()) for path in _files(sources)}
    if config and os.path.isfile(config):
        contents[os.path.relpath(config)] = _digest(_normalised(Path(config)))
    return contents


def _files(sources: Sequence[str]) -> Iterator[Path]:
    for source in map(Path, sources):
        inside = (Path(top, x) for top, _, xs in os.walk(source, followlinks=True) for x in xs)
        for path in sorted(inside) if source.is_dir() else [source]:
            if path.suffix in _SUFFIXES and path.is_file():
                yield path


def _modules(config: dict[str, Any]) -> list[str]:
    """The paths at which the code of the project's own components may be."""
    components = [each for key in ("pipeline", "policies") for each in config.get(key) or []]
    names = [str(each.get("name", "")) for each in components if isinstance(each, dict)]
    tops = sorted({name.partition(".")[0] for name in names if "." in name} - {""})
    return [path for top in tops for path in (top, f"{top}.py")]


def _normalised(config: Path) -> bytes:
    """Leaves out the id, empty keys and comments that training adds, on rank 0's node alone."""
    with contextlib.suppress(Exception):
        values = {key: value for key, value in read_yaml_file(config).items() if value is not None}
        return json.dumps({**values, "assistant_id": None}, sort_keys=True, default=str).encode()
    return config.read_bytes()


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).digest()
