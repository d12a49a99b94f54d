"""The error that users are meant to read, and the checks of their arguments that raise it."""

from __future__ import annotations

import math
import numbers


class HvdRasaError(Exception):
    """A fault that the user can mend. It is shown as its message, with no traceback."""

    # AutoGraph would otherwise put a traceback into the message.
    ag_pass_through = True


def whole_number(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise invalid(name, value, f"a whole number, {least} or more")
    return int(value)


def non_negative(name: str, value: object) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise invalid(name, value, "a finite number, 0 or more")
    return float(value)


def invalid(name: str, value: object, expected: str) -> HvdRasaError:
    return HvdRasaError(f"{name}={value!r} is not valid: expected {expected}.")
