"""What `hvd-rasa run` and its ranks tell each other.

The ranks learn of it from one variable. They answer in marked lines on standard error, which is the
only channel that every MPI carries back from every node.
"""

from __future__ import annotations

import json
import os
import sys
from typing import NamedTuple

VARIABLE = "HVD_RASA_RUN"
MARK = "\x1ehvd-rasa:"
# A failure is an error in the user's data or code, a rank that is lost, or a stop on a signal.
ERROR, LOST, STOPPED, PROGRESS = "error", "lost", "stopped", "progress"


class Supervisor(NamedTuple):
    job: str  # The same in all attempts at one job, and in no other.
    pid: int
    restarts: int  # So far.
    may_restart: bool
    has_terminal: bool
    folder: str  # On the supervisor's node. It is private, and goes when the supervisor ends.


class Notice(NamedTuple):
    kind: str
    text: str
    name: str = ""  # Of the model that a progress notice is about.
    done: float = 0  # This and the time are of the whole job, as far as that model can tell.
    seconds_left: float | None = None


def supervisor() -> Supervisor | None:
    text = os.environ.get(VARIABLE)
    return Supervisor(*json.loads(text)) if text else None


def is_restart() -> bool:
    return bool((found := supervisor()) and found.restarts)


def has_terminal() -> bool:
    return bool((found := supervisor()) and found.has_terminal)


def send(notice: Notice) -> bool:
    """Returns whether there is a supervisor to hear it."""
    if not supervisor():
        return False
    sys.stderr.write(f"{MARK}{json.dumps(notice)}\n")
    sys.stderr.flush()
    return True
