"""Describes what a fit will read, without reading a batch, so that other data is not resumed.

A batch would not do, since augmentation and shuffling change it in every run. So this follows a
dataset, a sequence or a generator back to its arrays, and to the files whose names it holds.
"""

from __future__ import annotations

import contextlib
import glob
import inspect
import os
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Iterable, Iterator

import numpy as np
import tensorflow as tf

from hvd_rasa.cluster.ranks import world
from hvd_rasa.compat import keras
from hvd_rasa.compat.datasets import held_by, holds_generator
from hvd_rasa.data_parallel.input.shard import sharding_of, stages_after_shard
from hvd_rasa.data_parallel.user_code import is_users, names_in
from hvd_rasa.kernels.arrays import checksum

_CHUNK = 1 << 24
_OBJECT_STORES = ("gs://", "s3://", "hdfs://")
_NUMBERS, _TEXT = (int, float, np.number), (str, bytes, os.PathLike)


def describe_contents(data: object, snapshots: str) -> list[str]:
    """A collective. It is the same for any order of the files, and any division among ranks."""
    lines: set[str] = set()
    files: set[str] = set()
    for thing in _values_behind(data):
        if isinstance(thing, str):
            files.update(_files_named(thing, Path(snapshots).resolve()))
        elif thing.dtype.kind in "USO" and thing.size and _is_file(thing.flat[0]):
            files.update(map(os.fsdecode, thing.flat))
        elif thing.ndim:
            # An order that the data has drawn for itself is no part of its contents.
            is_order = thing.ndim == 1 and thing.dtype.kind == "i"
            is_order = is_order and np.array_equal(np.sort(thing), np.arange(len(thing)))
            lines.add(f"{thing.shape} {0 if is_order else checksum(thing):08x}")
    ranks = world()
    by_rank = ranks.allgather("listing the data's files", files)

    def is_mine(path: str) -> bool:
        """Each file is read once, by one of the ranks that have it."""
        able = [rank for rank, theirs in enumerate(by_rank) if path in theirs]
        return able[zlib.crc32(os.fsencode(path)) % len(able)] == ranks.rank

    with ThreadPoolExecutor() as pool:
        lines.update(pool.map(_describe_file, filter(is_mine, files)))
    return sorted(set().union(*ranks.allgather("describing the data", lines)))


def _values_behind(data: object) -> Iterator[str | np.ndarray]:
    stack, seen = [data], {}
    while stack:
        thing = stack.pop()
        if id(thing) in seen:
            continue
        seen[id(thing)] = thing  # It holds each object, so that no id is used again.
        if isinstance(thing, _TEXT):
            yield os.fsdecode(thing)
        elif isinstance(thing, np.ndarray) and thing.dtype != object:
            yield thing
        elif isinstance(thing, np.ndarray) and not thing.ndim:
            stack.append(thing.item())
        elif isinstance(thing, np.ndarray):
            stack.append(thing.ravel().tolist())
        elif isinstance(thing, (list, tuple)) and _are_all(_NUMBERS, thing):
            yield np.array(thing)
        elif isinstance(thing, (list, tuple)) and _are_all(_TEXT, thing):
            yield np.array(list(map(os.fsdecode, thing)), object)
        else:
            stack += _members(thing)


def _are_all(kinds: tuple[type, ...], values: Iterable[object]) -> bool:
    return all(isinstance(value, kinds) for value in values)


def _members(thing: Any) -> Iterable[object]:
    if isinstance(thing, dict):
        return [list(thing.items())] if _are_all(_NUMBERS, thing.values()) else thing.values()
    if isinstance(thing, (list, tuple)):  # Such as a path and its label.
        return [*thing, [repr(thing)]] if _are_all(_NUMBERS + _TEXT, thing) else thing
    if isinstance(thing, tf.Tensor):
        has_values = hasattr(thing, "numpy") and thing.dtype not in (tf.variant, tf.resource)
        return [thing.numpy()] if has_values else []
    if hasattr(type(thing), "to_numpy"):  # Of pandas.
        return [thing.to_numpy()] if thing.ndim == 1 else [column for _, column in thing.items()]
    if isinstance(thing, tf.data.Dataset):
        sharding = sharding_of(thing) if not stages_after_shard(thing) else None
        return [sharding.source.given] if sharding else held_by(thing)
    if isinstance(thing, (tf.RaggedTensor, tf.SparseTensor)):
        return tf.nest.flatten(thing, expand_composites=True)
    if inspect.isgenerator(thing):
        frame = thing.gi_frame
        names = thing.gi_code.co_names
        return [frame.f_locals, [frame.f_globals.get(x) for x in names]] if frame else []
    if inspect.ismethod(thing):
        return [thing.__func__, thing.__self__]
    if inspect.isfunction(thing):  # TensorFlow's own hold a user's generator in their closures.
        named = [thing.__globals__.get(x) for x in names_in(thing)] if is_users(thing) else []
        return [*named, thing.__defaults__, *_closure_of(thing)]
    is_holder = isinstance(thing, keras.utils.Sequence) or holds_generator(thing)
    is_model = isinstance(thing, (type, tf.Module, keras.layers.Layer, keras.callbacks.Callback))
    if is_holder or (is_users(type(thing)) and not is_model):
        return [getattr(thing, "__dict__", None), getattr(type(thing), "__getitem__", None)]
    # A partial function, or an open file, such as one of HDF5.
    names = ("func", "args", "keywords", "file", "filename")
    return [getattr(thing, name, None) for name in names if hasattr(type(thing), name)]


def _closure_of(function: Any) -> Iterator[object]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The name is not bound yet.
            yield cell.cell_contents


def _is_file(text: str | bytes) -> bool:
    path = os.fsdecode(text)
    if not path.startswith(_OBJECT_STORES):
        return os.path.isfile(path)
    with contextlib.suppress(tf.errors.OpError):
        return tf.io.gfile.exists(path)
    return False


def _files_named(text: str, snapshots: Path) -> list[str]:
    """A path, a pattern or a folder. A folder that the job itself writes to is not its data."""
    if not os.path.isdir(text):
        is_pattern = "*" in text and os.path.isdir(os.path.dirname(text).rstrip("/*"))
        return list(filter(_is_file, glob.glob(text) if is_pattern else [text]))
    if any(Path(text).resolve() in (path, *path.parents) for path in (snapshots, Path.cwd())):
        return []
    paths = (os.path.join(root, name) for root, _, names in os.walk(text) for name in names)
    return list(filter(_is_file, paths))


def _describe_file(path: str) -> str:
    """An object store gives a new time to every new version, and reading it all would cost."""
    try:
        if path.startswith(_OBJECT_STORES):
            status = tf.io.gfile.stat(path)
            return f"{path} {status.length} {status.mtime_nsec}"
        total = 0
        with open(path, "rb") as file:
            while chunk := file.read(_CHUNK):
                total = zlib.crc32(chunk, total)
    except (OSError, tf.errors.OpError):  # If it is data, reading a batch will say what is wrong.
        return path
    return f"{path} {total:08x}"
