"""Names the hosts whose packages or files are not rank 0's."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from hvd_rasa.errors import HvdRasaError

_MOST_NAMED = 20


def differences(hosts: Sequence[str], everyones: Sequence[Mapping[str, Any]]) -> list[str]:
    """Both are by rank. Values that are text are shown, and others are taken for digests."""
    first, lines = everyones[0], []
    for host, theirs in zip(hosts, everyones):
        for name in {**first, **theirs}:
            if name not in theirs:
                lines.append(f"{host} lacks {name}")
            elif name not in first:
                lines.append(f"{host} has {name}, which {hosts[0]} lacks")
            elif theirs[name] != first[name] and isinstance(first[name], str):
                lines.append(f"{host} has {name} {theirs[name]}, and {hosts[0]} {first[name]}")
            elif theirs[name] != first[name]:
                lines.append(f"{host} has another {name} than {hosts[0]}")
    return list(dict.fromkeys(lines))


def require_alike(what: str, hosts: Sequence[str], everyones: Sequence[Mapping[str, Any]]) -> None:
    if lines := differences(hosts, everyones):
        more = [f"and {len(lines) - _MOST_NAMED} more"] * (len(lines) > _MOST_NAMED)
        listing = "\n  ".join([*lines[:_MOST_NAMED], *more])
        raise HvdRasaError(f"Every host needs the same {what}, but:\n  {listing}")
