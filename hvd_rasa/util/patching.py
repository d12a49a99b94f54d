"""Monkey-patches a framework's functions, permanently or for the length of a block."""

from __future__ import annotations

import contextlib
import functools
import inspect
from dataclasses import dataclass
from types import FunctionType
from typing import Any, Callable, Iterable, Iterator


@dataclass(frozen=True)
class Patch:
    """`wrapper` is called in place of `owner.name`, with the stock function as first argument."""

    owner: object
    name: str
    wrapper: Callable[..., Any]

    def replacement(self) -> object:
        declared = inspect.getattr_static(self.owner, self.name, None)
        is_special = isinstance(self.owner, type) and isinstance(
            declared, (staticmethod, classmethod)
        )
        kind = type(declared) if is_special else None
        stock = declared.__func__ if declared and kind else getattr(self.owner, self.name)

        @functools.wraps(stock)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return self.wrapper(stock, *args, **kwargs)

        return kind(wrapped) if kind else wrapped


def install(patches: Iterable[Patch]) -> None:
    for patch in patches:
        attach(patch.owner, patch.name, patch.replacement())


def install_in_place(patches: Iterable[Patch]) -> None:
    """Changes the functions themselves, and so reaches a caller that has already looked one up."""
    for patch in patches:
        function = getattr(patch.owner, patch.name)
        closure = function.__closure__ or ()
        stock = FunctionType(function.__code__, function.__globals__, None, None, closure)
        for name in (*functools.WRAPPER_ASSIGNMENTS, "__defaults__", "__kwdefaults__"):
            setattr(stock, name, getattr(function, name))
        vars(stock).update(vars(function))
        # A function takes only code with as many free variables as its own has.
        free = ", ".join(f"_{number}" for number in range(len(closure)))
        make = eval(f"lambda {free}: lambda *a, _to, **k: _to(*a, **k) if _to else [{free}]")
        function.__code__, function.__defaults__ = make(*closure).__code__, None
        function.__kwdefaults__ = {"_to": functools.partial(patch.wrapper, stock)}
        function.__wrapped__ = stock


@contextlib.contextmanager
def installed(patches: Iterable[Patch]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for patch in patches:
            undo.enter_context(replaced(patch.owner, patch.name, patch.replacement()))
        yield


def attach(owner: object, name: str, value: object) -> None:
    """Sets an attribute, bypassing `__setattr__` so that Keras neither tracks nor saves it."""
    if isinstance(owner, type):
        setattr(owner, name, value)
    else:
        vars(owner)[name] = value


def detach(owner: object, name: str) -> None:
    if isinstance(owner, type):
        delattr(owner, name)
    else:
        del vars(owner)[name]


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Sets an attribute as `attach` does, and restores it at the end of the block."""
    inherited = object()
    before = vars(owner).get(name, inherited)
    attach(owner, name, value)
    try:
        yield
    finally:
        if before is inherited:
            detach(owner, name)
        else:
            attach(owner, name, before)
