"""Follows a model into the user's own code: its functions, their constants and their variables.

Keras knows nothing of a variable in a loss's closure, or of an edit to that loss. Both must be
found: the first so that ranks share it, and the second so that no stale snapshot is resumed.
"""

from __future__ import annotations

import functools
import inspect
import numbers
import sys
import sysconfig
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Iterable, Iterator

import numpy as np
import tensorflow as tf

from hvd_rasa.compat import keras
from hvd_rasa.compat.layers import PRIVATE_SETTINGS, tf_variable
from hvd_rasa.compat.optimizers import OPTIMIZER_TYPES
from hvd_rasa.kernels.arrays import checksum

_FRAMEWORKS = {"hvd_rasa", "horovod", "keras", "numpy", "rasa", "tensorflow", "tensorflow_asr"}
_PACKAGES = tuple(sysconfig.get_paths()[name] for name in ("purelib", "platlib"))
_VARIABLES = (tf.Variable, getattr(keras, "Variable", tf.Variable))
_COMPONENTS = (
    keras.layers.Layer,
    keras.losses.Loss,
    keras.constraints.Constraint,
    keras.regularizers.Regularizer,
    keras.optimizers.schedules.LearningRateSchedule,
    *OPTIMIZER_TYPES,
)
# Keras numbers its layers' names, and makes its functions when they are first used.
_PASSING = ("name", "names", "_function", "built", "stop_training", "_step")
# A distributed optimizer's methods that stored snapshots do not know it by.
_UNDESCRIBED = ("apply_summed", "compute_gradients", "minimize")
# Anything larger is data and no setting.
_MOST_MEMBERS, _MOST_ELEMENTS = 1000, 1_000_000


def describe_code(*roots: object, constants: bool = True) -> list[str]:
    """Lines that change with the code behind `roots`, but not with its comments or its layout."""
    return _Walk(roots, constants).lines


def variables_behind(*roots: object) -> list[tf.Variable]:
    """In an order that is the same for the same code."""
    return _Walk(roots, constants=True).variables


def is_users(thing: object) -> bool:
    """Whether a class, function or module is neither Python's nor a framework's."""
    module = _module_of(thing)
    if module.partition(".")[0] in _FRAMEWORKS:
        return False
    if module == "__main__" or module not in sys.modules:
        return True
    path = getattr(sys.modules[module], "__file__", None) or ""
    is_standard = path.startswith(sysconfig.get_paths()["stdlib"]) and not _is_installed(thing)
    return bool(path) and not is_standard


class _Walk:
    def __init__(self, roots: Iterable[object], constants: bool) -> None:
        self.lines: list[str] = []
        self.variables: list[tf.Variable] = []
        seen: dict[int, object] = {}  # It holds each object, so that no id is used again.
        stack = [(root, constants) for root in reversed(list(roots))]
        while stack:
            thing, constants = stack.pop()
            if thing is None or isinstance(thing, (str, bytes, numbers.Number, np.generic)):
                if constants:
                    self.lines.append(repr(thing))
            elif id(thing) not in seen:
                seen[id(thing)] = thing
                # A callback's constants are mostly paths, clocks and limits, which vary by run.
                constants = constants and not _is_callback_class(thing)
                stack += [(member, constants) for member in self._visit(thing, constants)][::-1]

    def _visit(self, thing: object, constants: bool) -> Iterator[object]:
        if isinstance(thing, _VARIABLES):
            self.variables.append(tf_variable(thing))
        elif isinstance(thing, (np.ndarray, tf.Tensor)):
            if constants:
                self.lines += _describe_array(thing)
        elif isinstance(thing, (list, tuple, dict)):
            if len(thing) <= _MOST_MEMBERS:
                yield from thing.items() if isinstance(thing, dict) else thing
        elif isinstance(thing, functools.partial):
            yield from (thing.func, thing.args, thing.keywords)
        elif isinstance(thing, MethodType):
            yield from (thing.__func__, thing.__self__)
        elif isinstance(thing, (staticmethod, classmethod)):
            yield thing.__func__
        elif isinstance(thing, property):
            yield thing.fget
        elif isinstance(thing, tf.types.experimental.GenericFunction):
            yield thing.python_function
        elif isinstance(thing, (type, FunctionType)):
            self.lines.append(thing.__qualname__)
            if is_users(thing):
                yield from _members(thing) if isinstance(thing, type) else self._function(thing)
        elif _is_followed(thing):
            yield type(thing)
            yield from _attributes(thing)

    def _function(self, function: FunctionType) -> Iterator[object]:
        yield from (
            function.__defaults__,
            function.__kwdefaults__,
            vars(function).get("__wrapped__"),
        )
        for cell in function.__closure__ or ():
            try:
                yield cell.cell_contents
            except ValueError:  # The name is not bound yet.
                continue
        for code in _codes(function.__code__):
            literals = [_literal(value) for value in code.co_consts]
            self.lines.append(repr((code.co_code, code.co_names, literals)))
        names = names_in(function)
        scopes, modules = [function.__globals__], set()
        for scope in scopes:  # It grows, so that `helpers.penalty` is found in `helpers`.
            for value in (scope[name] for name in names if name in scope):
                if _is_installed(value) and _package_of(value) != _package_of(function):
                    self.lines.append(value.__name__)
                elif not isinstance(value, ModuleType):
                    yield value
                elif is_users(value) and value not in modules:
                    modules.add(value)
                    scopes.append(vars(value))


def _is_followed(thing: object) -> bool:
    if isinstance(thing, (keras.metrics.Metric, keras.callbacks.Callback, ModuleType)):
        return False
    if isinstance(thing, _COMPONENTS):
        return True
    return is_users(type(thing)) and (callable(thing) or not _is_installed(type(thing)))


def _is_callback_class(thing: object) -> bool:
    return isinstance(thing, type) and issubclass(thing, keras.callbacks.Callback)


def _members(kind: type) -> Iterator[object]:
    yield from kind.__bases__
    for name, member in vars(kind).items():
        if not name.startswith("_") or callable(member) or hasattr(member, "__get__"):
            yield member


def _attributes(thing: object) -> Iterator[object]:
    """The public ones, and the private ones that the user's own methods name."""
    wanted = set(PRIVATE_SETTINGS)
    for kind in filter(is_users, type(thing).__mro__):
        for _, method in inspect.getmembers(kind, inspect.isfunction):
            if is_users(method):
                wanted.update(names_in(inspect.unwrap(method)))
    for name, value in getattr(thing, "__dict__", {}).items():
        is_public = not (name.startswith("_") or name.endswith(_PASSING))
        if name in _UNDESCRIBED and not is_users(value):
            continue
        if is_public or (name in wanted and name != "name"):
            yield value


def _describe_array(array: np.ndarray | tf.Tensor) -> list[str]:
    if isinstance(array, tf.Tensor) and not hasattr(array, "numpy"):
        return []
    values = np.asarray(array)
    if values.size > _MOST_ELEMENTS or values.dtype == object:
        return []
    return [f"{values.shape} {checksum(values)}"]


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _codes(inner)


def names_in(function: FunctionType) -> list[str]:
    return list(dict.fromkeys(name for code in _codes(function.__code__) for name in code.co_names))


def _literal(value: object) -> object:
    """A set's order depends on the process, and a code object's text on its place in the file."""
    if isinstance(value, frozenset):
        return sorted(map(repr, value))
    return None if isinstance(value, CodeType) else value


def _module_of(thing: object) -> str:
    if isinstance(thing, ModuleType):
        return thing.__name__
    owner = thing if isinstance(thing, (type, FunctionType)) else type(thing)
    return owner.__module__ or ""


def _package_of(thing: object) -> str:
    return _module_of(thing).partition(".")[0]


def _is_installed(thing: object) -> bool:
    """Whether it is a module, class or function from a package that pip installed."""
    if not isinstance(thing, (ModuleType, type, FunctionType)):
        return False
    path = getattr(sys.modules.get(_module_of(thing)), "__file__", None) or ""
    return path.startswith(_PACKAGES)
