"""What a snapshot holds of Keras callbacks: what each has come to remember since training began."""

from __future__ import annotations

import contextlib
import inspect
import numbers
from collections import deque
from typing import Dict, Iterator, Mapping, Sequence, Tuple

import numpy as np
import tensorflow as tf

from hvd_rasa.compat import keras
from hvd_rasa.data_parallel.user_code import describe_code, is_users
from hvd_rasa.snapshots.store import Snapshot, digest

Arrays = Dict[str, np.ndarray]
_Place = Tuple[object, str]  # An object, and its attribute.
# What Keras's own callbacks and Rasa's remember. The rest is open files and the like.
_STOCK_MEMORY = (
    *("best", "best_epoch", "best_weights", "cooldown_counter", "stopped_epoch", "wait"),
    *("epoch", "history"),
)
_SET_BY_KERAS = ("model", "_model", "params")
_SEQUENCES = {"list": list, "tuple": tuple, "set": set, "deque": deque}
_RATE_SETTINGS = ("monitor", "factor", "patience", "min_delta", "cooldown", "min_lr")


class _NotPlain(Exception):
    """The value is no number, text or array, nor a container of those."""


class CallbackState:
    def __init__(self, callbacks: Sequence[keras.callbacks.Callback]) -> None:
        """Call it after `on_train_begin`. What stays as it is then, a new run makes again."""
        self._callbacks = dict(_named(callbacks))
        self._outside = dict(x for each in _named(callbacks) for x in _outer_variables(*each))
        self._at_start = {name: _summary(x, arrays) for name, x, arrays in self._attributes()}

    def capture(self) -> tuple[dict[str, object], Arrays]:
        """Each attribute's outline, as JSON can hold it, and the arrays that the outlines name."""
        outlines, arrays = {}, {}
        for name, outline, own in self._attributes():
            if _summary(outline, own) != self._at_start.get(name):
                outlines[name] = outline
                arrays.update(own)
        return outlines, arrays

    def restore(self, snapshot: Snapshot) -> None:
        outlines = snapshot.metadata.get("callbacks")
        for name, outline in (
            _first_outlines(snapshot.arrays) if outlines is None else outlines
        ).items():
            owner, _, attribute = name.partition("/")
            holder, attribute = self._outside.get(name, (self._callbacks.get(owner), attribute))
            if holder is not None:
                current = _value_of(holder, attribute)
                setattr(holder, attribute, _decoded(outline, snapshot.arrays, current))

    def _attributes(self) -> Iterator[tuple[str, object, Arrays]]:
        places = dict(self._outside)
        for owner, callback in self._callbacks.items():
            for attribute in list(vars(callback)):
                is_own = is_users(type(callback)) and attribute not in _SET_BY_KERAS
                if is_own or attribute in _STOCK_MEMORY:
                    places[f"{owner}/{attribute}"] = callback, attribute
        for name, place in places.items():
            arrays: Arrays = {}
            try:
                outline = _encoded(_value_of(*place), name, arrays)
            except _NotPlain:
                continue
            yield name, outline, arrays


def _outer_variables(
    owner: str, callback: keras.callbacks.Callback
) -> Iterator[tuple[str, _Place]]:
    """Those of closures and modules that a callback's functions name, and so may keep state in."""
    members = {name: x for kind in type(callback).__mro__[::-1] for name, x in vars(kind).items()}
    for method, function in {**members, **vars(callback)}.items():
        if inspect.isfunction(function) and is_users(function):
            code, module = function.__code__, inspect.getmodule(function)
            for name, cell in zip(code.co_freevars, function.__closure__ or ()):
                yield f"{owner}/{method}.{name}", (cell, "cell_contents")
            for name in code.co_names if module else ():
                if name in vars(module):
                    yield f"{owner}/{method}.{name}", (module, name)


def _value_of(holder: object, attribute: str) -> object:
    with contextlib.suppress(AttributeError, ValueError):  # It has no value yet.
        return getattr(holder, attribute)
    return None


def callback_digests(callbacks: Sequence[keras.callbacks.Callback]) -> dict[str, str]:
    """Of the user's code in each, and of the settings of those that set the learning rate."""
    found = {}
    for name, callback in _named(callbacks):
        lines: list[object] = list(describe_code(type(callback)))
        if isinstance(callback, keras.callbacks.LearningRateScheduler):
            lines += describe_code(callback.schedule)
        elif isinstance(callback, keras.callbacks.ReduceLROnPlateau):
            lines += [getattr(callback, setting) for setting in _RATE_SETTINGS]
        found[f"callback {name.replace(' 0', '')}"] = digest(lines)
    return found


def _named(
    callbacks: Sequence[keras.callbacks.Callback],
) -> Iterator[tuple[str, keras.callbacks.Callback]]:
    """By class, since some ranks may have callbacks that others lack."""
    kinds = [type(callback).__name__ for callback in callbacks]
    for place, (kind, callback) in enumerate(zip(kinds, callbacks)):
        yield f"{kind} {kinds[:place].count(kind)}", callback


def _summary(outline: object, arrays: Arrays) -> str:
    return digest([outline, [hash(array.tobytes()) for array in arrays.values()]])


def _encoded(value: object, name: str, arrays: Arrays) -> object:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, dict):
        return {"dict": _encoded(list(value.items()), name, arrays)}
    for kind, sequence in _SEQUENCES.items():
        if isinstance(value, sequence):
            return {kind: [_encoded(x, f"{name}/{place}", arrays) for place, x in enumerate(value)]}
    is_tensor = hasattr(value, "numpy") and hasattr(value, "shape")
    if not (is_tensor or isinstance(value, (numbers.Number, np.generic, np.ndarray))):
        raise _NotPlain
    arrays[name] = np.asarray(value)
    if arrays[name].dtype == object:
        raise _NotPlain
    return {"variable" if hasattr(value, "assign") else "tensor" if is_tensor else "array": name}


def _decoded(outline: object, arrays: Mapping[str, np.ndarray], current: object) -> object:
    """`current` is the value that is replaced. Its variables and its kinds of container stay."""
    if not isinstance(outline, dict):
        return outline
    ((kind, content),) = outline.items()
    if kind == "dict":
        result = current if isinstance(current, dict) else {}
        pairs = _decoded(content, arrays, list(result.items()))
        assert isinstance(pairs, list)
        result.update(pairs)
        return result
    if kind in _SEQUENCES:
        olds = list(current) if isinstance(current, (list, tuple)) else []
        olds += [None] * len(content)
        members = [_decoded(member, arrays, old) for member, old in zip(content, olds)]
        if isinstance(current, list) and kind == "list":  # The user's script may hold it too.
            current[:] = members
            return current
        return (
            deque(members, getattr(current, "maxlen", None))
            if kind == "deque"
            else _SEQUENCES[kind](members)
        )
    value = arrays[content]
    if kind == "variable":
        if not hasattr(current, "assign"):
            return tf.Variable(value, trainable=False)
        current.assign(value)
        return current
    return tf.constant(value) if kind == "tensor" else value[()]


def _first_outlines(arrays: Mapping[str, np.ndarray]) -> dict[str, object]:
    """For a snapshot that has no outlines, and only arrays for what `_STOCK_MEMORY` names."""
    outlines: dict[str, object] = {}
    weights: dict[str, list[object]] = {}
    for name, array in arrays.items():
        owner, _, rest = name.partition("/")
        if rest in _STOCK_MEMORY:
            outlines[name] = array.item()
        elif rest.startswith("best_weights/"):
            weights.setdefault(f"{owner}/best_weights", []).append({"array": name})
    return {**outlines, **{name: {"list": members} for name, members in weights.items()}}
