"""Reads a manifest of PATH, DURATION and TRANSCRIPT, as editors and spreadsheets save it."""

from __future__ import annotations

import codecs
import math
import re
from dataclasses import dataclass
from typing import Iterator

from hvd_rasa.errors import HvdRasaError

LONGEST_LINE = 100_000
_COLUMNS = ["PATH", "DURATION", "TRANSCRIPT"]


class BadClip(Exception):
    """What is wrong with one clip."""


@dataclass(frozen=True)
class ManifestEntry:
    path: str
    duration: float
    transcript: str


def read_manifest(content: bytes, name: str) -> Iterator[tuple[int, ManifestEntry | BadClip]]:
    """Each clip's line number, and what the line says or what is wrong with it."""
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = content.decode(*("utf-16", "replace") if wide else ("utf-8-sig", "surrogateescape"))
    lines = [row for row in enumerate(re.split("\r\n|\r|\n", text), 1) if row[1].strip()]
    if lines and _is_header(lines[0][1]):
        number, header = lines.pop(0)
        _check_header(header, f"{name}:{number}")
    for number, line in lines:
        try:
            yield number, _entry(line)
        except BadClip as problem:
            yield number, problem


def _is_header(line: str) -> bool:
    """Stock skips any first line. A clip's line has a number, or at least a file's name."""
    cells = _cells(line)
    return not re.search(r"/|\.\w", cells[0]) and math.isnan(_number("".join(cells[1:2])))


def _check_header(line: str, where: str) -> None:
    names = [unquoted(cell).upper() for cell in line.strip().split("\t")]
    reordered = sorted(names) == sorted(_COLUMNS) and names != _COLUMNS
    if len(names) != len(_COLUMNS) or reordered:
        raise HvdRasaError(
            f"{where}: expected the columns {', '.join(_COLUMNS)}, in that order and separated by "
            f"tabs, but the header is {line[:200]!r}."
        )


def _entry(line: str) -> ManifestEntry:
    if len(line) > LONGEST_LINE:
        raise BadClip(f"the line has {len(line):,} characters, and the limit is {LONGEST_LINE:,}")
    if re.search("[\0\udc80-\udcff]", line):
        raise BadClip("the line is not UTF-8 text")
    cells = _cells(line)
    if len(cells) < 2:
        raise BadClip(f"expected {', '.join(_COLUMNS)}, separated by tabs")
    if not 0 < _number(cells[1]) < math.inf:
        raise BadClip(f"the duration {cells[1][:40]!r} is not a positive number of seconds")
    return ManifestEntry(cells[0], _number(cells[1]), "".join(cells[2:]))


def _cells(line: str) -> list[str]:
    return [unquoted(cell) for cell in line.split("\t", 2)]


def unquoted(cell: str) -> str:
    quoted = re.fullmatch(r'"((?:[^"]|"")*)"', cell.strip())
    return quoted[1].replace('""', '"') if quoted else cell.strip()


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
