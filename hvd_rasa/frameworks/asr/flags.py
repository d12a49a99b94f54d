"""The flags of `tensorflow_asr train`, `test` and `save`, read before TensorFlow is imported."""

from __future__ import annotations

import contextlib
import io
import os
from dataclasses import dataclass, field, fields
from typing import Any, Sequence

import fire

from hvd_rasa.errors import HvdRasaError, invalid, whole_number

_CHOICES = {
    "dataset_type": ("slice", "generator", "tfrecord"),
    "device_type": (None, "cpu", "gpu", "tpu"),
    "mxp": ("none", "auto", "strict", "strict_auto"),
}
_TEST_FLAGS = (
    *("config_path", "dataset_type", "datadir", "outputdir", "h5", "lm_h5", "internal_lm_h5"),
    *("lm_type", "mxp", "bs", "jit_compile", "device_type", "devices", "tpu_address", "tpu_vm"),
    "repodir",
)


@dataclass(frozen=True)
class Flags:
    """The fields are in TensorFlowASR's order, since flags may be given by position."""

    config_path: str
    modeldir: str
    datadir: str
    dataset_type: str
    dataset_cache: bool = False  # Clips are always cached.
    bs: int | None = None
    spx: int = 1
    devices: list[int] | None = None
    tpu_address: str | None = None
    tpu_vm: bool = False
    device_type: str | None = None
    mxp: str = "none"
    jit_compile: bool = False
    ga_steps: int | None = None
    verbose: int = 1
    repodir: str = field(default_factory=os.getcwd)
    clean: bool = False
    template_values: dict[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class SaveFlags:
    config_path: str
    output: str
    h5: str | None = None
    bs: int = 2
    save_format: str = "h5"  # Keras 3 goes by the file's name.
    repodir: str = field(default_factory=os.getcwd)
    template_values: dict[str, object] = field(default_factory=dict)


def read_flags(arguments: Sequence[str]) -> Flags:
    names = [flag.name for flag in fields(Flags)][:-1]
    known, others = _read("train", arguments, names, required=4)
    return Flags(**known, template_values=others)


def read_save_flags(arguments: Sequence[str]) -> SaveFlags:
    names = [flag.name for flag in fields(SaveFlags)][:-1]
    known, others = _read("save", arguments, names, required=2)
    if not known["output"].endswith(".keras"):
        raise invalid("--output", known["output"], "a name that ends in .keras")
    return SaveFlags(**{**known, "bs": known.get("bs") or 2}, template_values=others)


def read_test_flags(arguments: Sequence[str]) -> dict[str, Any]:
    """Returns the arguments of stock's own function."""
    known, others = _read("test", arguments, _TEST_FLAGS, required=5)
    if others:
        raise HvdRasaError(f"`tensorflow_asr test` has no {', '.join(map(_flag, others))}.")
    return {**known, "bs": known.get("bs") or 1, "device_type": known.get("device_type", "cpu")}


def narrow_devices(device_type: str | None, devices: Sequence[int] | None) -> None:
    """Hides the GPUs that the flags rule out, before each rank takes one."""
    if device_type == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif devices is not None:
        names = [str(index) for index in devices]
        if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
            gpus = [name for name in visible.split(",") if name]
            if max(devices) >= len(gpus):
                raise invalid("--devices", devices, f"some of the {len(gpus)} visible GPUs")
            names = [gpus[index] for index in devices]
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(names)


def _read(
    command: str, arguments: Sequence[str], names: Sequence[str], required: int
) -> tuple[dict[str, Any], dict[str, object]]:
    """Returns the flags that are among `names`, checked, and the others."""
    given: dict[str, object] = {}

    def collect(*in_order: object, **by_name: object) -> None:
        given.update(zip([name for name in names if name not in by_name], in_order), **by_name)

    with contextlib.redirect_stderr(io.StringIO()) as complaint:
        try:
            fire.Fire(collect, command=list(arguments))
        except fire.core.FireExit:
            raise HvdRasaError(complaint.getvalue().partition("\n")[0]) from None
    if missing := [_flag(name) for name in names[:required] if name not in given]:
        raise HvdRasaError(f"`tensorflow_asr {command}` needs {', '.join(missing)}.")
    known = {name: _checked(name, given.pop(name)) for name in names if name in given}
    if known.get("device_type") == "tpu" or known.get("tpu_address") or known.get("tpu_vm"):
        raise HvdRasaError("Horovod does not drive TPUs. Run the command without a launcher.")
    return known, given


def _checked(name: str, value: Any) -> Any:
    if value is None and name in ("bs", "ga_steps", "devices", "tpu_address", "h5"):
        return None
    if name in ("config_path", "modeldir", "datadir", "repodir", "outputdir", "output", "h5"):
        return str(value)
    if name in ("bs", "spx", "ga_steps"):
        return whole_number(_flag(name), value, 1)
    if name == "devices":
        indices = value if isinstance(value, (list, tuple)) and value else [value]
        return [whole_number("--devices", index, 0) for index in indices]
    if name in ("jit_compile", "clean", "tpu_vm"):
        if str(value).lower() not in ("true", "false", "1", "0"):
            raise invalid(_flag(name), value, "True or False")
        return str(value).lower() in ("true", "1")
    if name in _CHOICES:
        if str(value).lower() not in _CHOICES[name]:
            raise invalid(_flag(name), value, f"one of {', '.join(filter(None, _CHOICES[name]))}")
        return str(value).lower()
    return value


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
