"""The error that users are meant to read."""


class HvdRasaError(Exception):
    """A fault that the user can mend. It is shown as its message, with no traceback."""

    # AutoGraph would otherwise put a traceback into the message.
    ag_pass_through = True
