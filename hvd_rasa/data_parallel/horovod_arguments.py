"""The constants and keywords that a script written for Horovod passes."""

from __future__ import annotations

from typing import Mapping

from hvd_rasa.errors import HvdRasaError
from hvd_rasa.util.arguments import invalid

Average, Sum, Min, Max, Product = "Average", "Sum", "Min", "Max", "Product"
# These say how Horovod carries a tensor, and leave the result as it is.
_WITHOUT_EFFECT = {
    *("name", "ignore_name_scope", "device_dense", "device_sparse", "sparse_as_dense"),
    *("gradient_predivide_factor", "groups", "num_groups", "scale_local_gradients"),
    *("inplace", "session"),
}


class Compression:
    """Values for `compression=`."""

    none = "none"
    fp16 = "float16"


def checked_op(op: object, *others: str) -> str:
    allowed = (Average, Sum, *others)
    if not isinstance(op, str) or op not in allowed:
        raise invalid("op", op, " or ".join(f"hvd_rasa.{name}" for name in allowed))
    return op


def ignore_tuning(function: str, keywords: Mapping[str, object]) -> None:
    """Refuses any keyword that is not one of Horovod's for tuning the transport."""
    if unknown := sorted(keywords.keys() - _WITHOUT_EFFECT):
        raise HvdRasaError(f"{function} has no argument `{unknown[0]}`. See docs/horovod.md.")
