"""Runs a command with a stand-in for CUDA, on which TensorFlow sees a GPU.

    launch/with-env rasa python -m tests.cuda.stand_in COMMAND...

TensorFlow places its operations as on a real card, and XLA compiles them with the real `ptxas`.
But no kernel computes anything. So it shows counts, and never a value or a time.
"""

from __future__ import annotations

import ctypes
import fcntl
import hashlib
import importlib.metadata
import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Callable, NamedTuple

HERE = Path(__file__).parent
_CHECKOUT = HERE.parents[1]
_FUNCTION = r"\b(__cuda|cuda|cu|cublas|cudnn|cufft|curand|cusolver|cusparse)[A-Z]\w+"
# The versions of each library that TensorFlow asks for, with CUDA 11 or 12.
_LIBRARIES = {
    "cudart": ("11.0", 12),
    "cublas": (11, 12),
    "cublasLt": (11, 12),
    "cudnn": (8, 9),
    "cufft": (10, 11),
    "curand": (10,),
    "cusolver": (11,),
    "cusparse": (11, 12),
}


class Counts(NamedTuple):
    launches: float
    fills: float  # Copies within the card's memory, and calls of memset.
    uploads: float
    downloads: float
    waits: float
    uploaded: float  # Bytes.
    downloaded: float


def count(work: Callable[[], object], steps: int = 1) -> Counts:
    """What `work` asks of the card in each of its `steps`. It runs under the stand-in."""
    counters = (ctypes.c_long * len(Counts._fields)).in_dll(
        ctypes.CDLL("libcuda.so.1"), "stand_in_counts"
    )
    before = list(counters)
    work()
    return Counts(*((now - then) / steps for now, then in zip(counters, before)))


def variables(cards: int = 1) -> dict[str, str]:
    """The environment of a command. The first call fetches 40 MB of wheels, and builds."""
    version = importlib.metadata.version("tensorflow")
    cuda = 11 if version.startswith(("2.12.", "2.13.")) else 12
    source = hashlib.sha256((HERE / "driver.c").read_bytes()).hexdigest()[:12]
    folder = Path(tempfile.gettempdir(), f"hvd-rasa-stand-in-{os.getuid()}", version)
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "succeeding.o").exists():
            _fetch(folder, cuda)
        if not (folder / source / "libcuda.so.1").exists():
            _build(folder, folder / source, cuda)
    nvcc = folder / "nvidia/cuda_nvcc"
    # Launches that XLA had recorded in a CUDA graph would not be counted.
    flags = f"--xla_gpu_cuda_data_dir={nvcc}" + " --xla_gpu_enable_command_buffer=" * (cuda > 11)
    paths = [HERE / "start_up", HERE.parent / "nvml", _CHECKOUT]
    return {
        "LD_LIBRARY_PATH": str(folder / source),
        "PATH": f"{nvcc}/bin:{os.environ['PATH']}",
        "PYTHONPATH": ":".join(map(str, paths)),
        "XLA_FLAGS": f"{flags} {os.environ.get('XLA_FLAGS', '')}",
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        "MOCK_CARDS": json.dumps([[24 << 30]] * cards),
    }


def _fetch(folder: Path, cuda: int) -> None:
    """Gets CUDA's headers and ptxas, and makes each function that TensorFlow names succeed."""
    pins = (_CHECKOUT / f"launch/envs/cuda-{cuda}.txt").read_text()
    wheels = re.findall(r"nvidia-cuda-(?:nvcc|runtime)-\S+", pins)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--upgrade"]
    subprocess.check_call([*pip, "--target", folder, *wheels])
    tensorflow = Path(importlib.util.find_spec("tensorflow").origin).parent  # type: ignore
    libraries = [tensorflow / f"libtensorflow_{part}.so.2" for part in ("cc", "framework")]
    grep = ["grep", "-ahoP", _FUNCTION, *libraries]
    names = set(
        subprocess.check_output(list(map(str, grep)), env={"LC_ALL": "C"}, text=True).split()
    )
    lines = (f"__attribute__((weak)) int {name}(void) {{ return 0; }}\n" for name in sorted(names))
    (folder / "succeeding.c").write_text("".join(lines))
    subprocess.check_call(["cc", "-fPIC", "-c", "succeeding.c"], cwd=folder)


def _build(folder: Path, out: Path, cuda: int) -> None:
    out.mkdir(exist_ok=True)
    for name, versions in _LIBRARIES.items():
        for link in (out / f"lib{name}.so.{version}" for version in versions):
            link.unlink(missing_ok=True)
            link.symlink_to("libcuda.so.1")
    headers = [f"-I{folder}/nvidia/cuda_{wheel}/include" for wheel in ("runtime", "nvcc")]
    options = ["-O1", "-shared", "-fPIC", "-Wl,-Bsymbolic", f"-DCUDNN={8 if cuda == 11 else 9}"]
    sources = [HERE / "driver.c", folder / "succeeding.o"]
    subprocess.check_call(["cc", *options, *headers, *sources, "-o", out / "libcuda.so.1"])


if __name__ == "__main__":
    if not sys.argv[1:]:
        sys.exit(__doc__)
    os.execvpe(sys.argv[1], sys.argv[1:], {**os.environ, **variables()})
