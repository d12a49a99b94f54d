"""`hvd-rasa build-horovod`: compiles Horovod for this environment's TensorFlow and MPI.

Horovod's last release predates today's compilers, TensorFlow, CUDA wheels and MPI. So this checks
the tools that the build needs, mends the source, and keeps the wheel for the next environment.
"""

from __future__ import annotations

import argparse
import hashlib
import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from pathlib import Path
from typing import Mapping

from hvd_rasa.cluster import installation
from hvd_rasa.cluster.devices.gpus import driver_cuda, visible_gpus
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.util.console import logger
from hvd_rasa.util.files import cache_folder, whole_file

HOROVOD = "horovod-0.28.1"
SOURCE_SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"
# These go into a temporary folder. Horovod needs pkg_resources, and predates CMake 4.
BUILD_TOOLS = ["setuptools==70.3.0", "wheel==0.45.1", "cmake==3.31.6"]
_DEBIAN_PACKAGES = {"g++": "g++", "make": "make", "mpirun": "openmpi-bin"}
_NCCL_LIBRARIES = ("libnccl.so.2", "libnccl.so", "libnccl_static.a")
# Horovod links its own copy of CUDA's runtime, so that need not be TensorFlow's version.
_LATEST_CUDA = 12
# The wheels of CUDA 12 have no nvcc. It comes from conda-forge, whose client is on PyPI.
_CONDA_CLIENT = "py-rattler>=0.9,<0.31"
_FETCH_NVCC = """
import asyncio, pathlib, sys, rattler
system = rattler.VirtualPackage.detect()
solving = rattler.solve(["conda-forge"], ["cuda-nvcc-impl=12.9.86"], virtual_packages=system)
home = pathlib.Path(sys.argv[1])
asyncio.run(rattler.install(asyncio.run(solving), home, home / "pkgs", show_progress=False))
"""
_ERROR = re.compile(r"^.*(?:\berror\b ?[:#]|CMake Error|undefined reference|cannot find -l)", re.M)

_LAUNCH, _MPI_RUN = "horovod/runner/launch.py", "horovod/runner/mpi_run.py"
_OPS, _OPS_LIST = "horovod/tensorflow/mpi_ops.cc", "horovod/tensorflow/CMakeLists.txt"
# Each edit is a file, some of its text, and what replaces that.
_EDITS = [
    # From g++ 13 on, the standard headers include fewer of each other.
    ("horovod/common/common.h", "#include <memory>", "#include <memory>\n#include <stdexcept>"),
    ("horovod/common/group_table.h", "#include <queue>", "#include <queue>\n#include <string>"),
    # An unused template assigns to this, which g++ 15 refuses.
    (
        "third_party/flatbuffers/include/flatbuffers/stl_emulation.h",
        "const size_type count_;",
        "size_type count_;",
    ),
    # Its XLA ops do not compile against newer TensorFlow, and our collectives stay outside XLA.
    (_OPS_LIST, ' "${PROJECT_SOURCE_DIR}/horovod/tensorflow/xla_mpi_ops.cc"', ""),
    # Debugging symbols slow the build, and make the library many times larger.
    ("setup.py", "'RelWithDebInfo'", "'Release'"),
    # Open MPI 5 refuses these options of horovodrun's with one dash.
    (_MPI_RUN, "'-bind-to none', '-map-by slot'", "'--bind-to none', '--map-by slot'"),
    # This keeps Open MPI from choosing UCX, and so from using InfiniBand.
    (_MPI_RUN, "'-mca pml ob1', ", ""),
    # horovodrun imports TensorFlow to learn whether Horovod has MPI, which ours always does. That
    # takes seconds, and prints TensorFlow's notices.
    (_LAUNCH, "if mpi_built(verbose=verbose):", "if True:"),
    (_LAUNCH, "if not mpi_built(verbose=verbose):", "if False:"),
    # A container's user may have no home that can be written to.
    (
        _LAUNCH,
        "if not args.disable_cache:",
        "if not args.disable_cache and os.access(os.path.dirname(CACHE_FOLDER), os.W_OK):",
    ),
]
# It tries any nvcc that it finds, so a broken one would stop a build that needs none.
_EDITS_FOR_CPUS = [*_EDITS, ("CMakeLists.txt", "enable_language(CUDA)", "")]
_EDITS_FOR_GPUS = [
    *_EDITS,
    # It would take the architectures from the first nvcc on PATH, and compile with another.
    ("cmake/build_utils.py", "['nvcc', cuda_nvcc]", "[cuda_nvcc]"),
    # Its old copy of CMake's FindCUDAToolkit cannot read the layout of conda's toolkit.
    ("CMakeLists.txt", '"${PROJECT_SOURCE_DIR}/cmake/upstream/"', ""),
    # As C++11, nvcc cannot read the headers of g++ 14.
    ("horovod/common/ops/cuda/CMakeLists.txt", "CUDA_STANDARD 11", "CUDA_STANDARD 17"),
    # NCCL's wheel has no libnccl.so.
    ("cmake/Modules/FindNCCL.cmake", 'NCCL_LIBNAME "nccl"', 'NCCL_LIBNAME "libnccl.so.2" "nccl"'),
    ("cmake/Modules/FindNCCL.cmake", 'NAMES "nccl"', 'NAMES "libnccl.so.2" "nccl"'),
    # TensorFlow 2.21 has dropped this function, and has had its replacement since before 2.19.
    (
        _OPS,
        "#endif // TENSORFLOW_VERSION >= 2011000000\n#endif // HAVE_GPU",
        """#endif
#if TENSORFLOW_VERSION >= 2019000000
GpuStreamHandle stream_executor::gpu::AsGpuStreamValue(Stream* stream) {
  return static_cast<GpuStreamHandle>(stream->platform_specific_handle().stream);
}
#endif
#endif""",
    ),
]


def add_to(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "build-horovod", help="compile and install Horovod for the installed TensorFlow"
    )
    parser.add_argument(
        "--device",
        choices=["cpu", "cuda"],
        help="cuda adds NCCL (default: cuda if this node has a GPU and all that the build needs)",
    )
    parser.set_defaults(run=lambda arguments: install_horovod(arguments.device))


def install_horovod(device: str | None) -> None:
    if device is None and os.environ.get("HOROVOD_GPU_OPERATIONS"):
        device = "cuda"
    if faults := missing_for_cpu() + (missing_for_cuda() if device == "cuda" else []):
        raise HvdRasaError("\n  ".join(["Horovod cannot be built:", *faults]))
    # A login node has no GPU, and must not take NCCL away from the nodes that share its files.
    if device is None and (visible_gpus() or installation.horovod_has_nccl()):
        try:
            if lacking := missing_for_cuda():
                raise HvdRasaError(" ".join(lacking))
            _install(cuda=True)
            return
        except HvdRasaError as error:
            logger.warning(f"building without NCCL, so gradients will go through the CPU. {error}")
    _install(device == "cuda")


def missing_for_cpu() -> list[str]:
    """Returns a sentence for each fault, with its remedy."""
    faults = []
    if not installation.tensorflow_version():
        faults.append("TensorFlow is not installed. Horovod is compiled against it: install it.")
    if not importlib.util.find_spec("pip"):
        faults.append("This environment has no pip. Run: python -m ensurepip")
    if others := sorted({"pytorch", "mxnet"} & set(installation.horovod_frameworks())):
        faults.append(
            f"The installed Horovod serves {' and '.join(others)}, and this one would not. To "
            "replace it all the same, first run: pip uninstall horovod"
        )
    packages = [package for tool, package in _DEBIAN_PACKAGES.items() if not shutil.which(tool)]
    if not _finds_header("mpicxx", "mpi.h"):
        packages.append("libopenmpi-dev")
    if not Path(sysconfig.get_paths()["include"], "Python.h").exists():
        packages.append("python{}.{}-dev".format(*sys.version_info))
    if packages:
        faults.append(
            "Horovod needs a C++ compiler and MPI. On Debian or Ubuntu, run: "
            f"sudo apt-get install {' '.join(packages)}"
        )
    return faults


def missing_for_cuda() -> list[str]:
    if not tensorflow_cuda():
        return ["This TensorFlow was built without CUDA. Install the `tensorflow` package."]
    home = os.environ.get("HOROVOD_CUDA_HOME")
    return [fault for fault in (home and nvcc_fault(Path(home)), nccl_fault()) if fault]


def tensorflow_cuda() -> int | None:
    """Returns the major version of CUDA that TensorFlow was built for, without importing it."""
    folder = installation.package_folder("tensorflow")
    facts = (folder / "python/platform/build_info.py").read_text() if folder else ""
    if "'is_cuda_build', True" not in facts:
        return None
    return 11 if "'cuda_version', '11." in facts else 12  # From 2.22 on, it gives no version.


def nvcc_fault(home: Path) -> str | None:
    nvcc, compiler = shutil.which("nvcc", path=str(home / "bin")), os.environ.get("CXX") or "c++"
    remedy = "Set HOROVOD_CUDA_HOME to a toolkit that suits."
    found = nvcc and re.search(r"release (\d+)\.\d+", _run([nvcc, "--version"]).stdout)
    if not (nvcc and found):
        return f"There is no nvcc in {home}/bin. {remedy}"
    if not (least := tensorflow_cuda() or 0) <= int(found[1]) <= _LATEST_CUDA:
        return f"nvcc is {found[0]}, and Horovod needs {least} to {_LATEST_CUDA}. {remedy}"
    if (driver := driver_cuda()) and driver < int(found[1]):
        return f"nvcc is {found[0]}, but the driver runs only CUDA {driver}. {remedy}"
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "empty.cu").touch()
        done = _run([nvcc, "-ccbin", compiler, "-c", f"{scratch}/empty.cu", "-odir", scratch])
    if done.returncode:
        return (
            f"nvcc {found[0]} does not accept {compiler} ({first_error(done.stderr, 1)}). Install "
            "a g++ that it supports, and name that in CXX."
        )
    return None


def nccl_fault() -> str | None:
    variables = _nccl_variables()
    remedy = "Run `pip install nvidia-nccl-cu12`, or set HOROVOD_NCCL_HOME."
    homes = [variables.get("HOROVOD_NCCL_HOME", "/usr"), _local_toolkit()]
    headers = [variables.get("HOROVOD_NCCL_INCLUDE", ""), *(f"{home}/include" for home in homes)]
    if not _finds_header("g++", "nccl.h", *filter(None, headers)):
        return f"NCCL's headers are missing. {remedy}"
    folders = [f"{home}/{name}" for home in homes for name in ("lib", "lib64")]
    folders.append(variables.get("HOROVOD_NCCL_LIB", ""))
    if not any(_finds_library(name, *filter(None, folders)) for name in _NCCL_LIBRARIES):
        return f"NCCL's library is missing. {remedy}"
    return None


def _local_toolkit() -> Path:
    on_path = Path(shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc").parents[1]
    return Path(os.environ.get("HOROVOD_CUDA_HOME") or on_path)


def _nccl_variables() -> dict[str, str]:
    users = {name: value for name, value in os.environ.items() if name.startswith("HOROVOD_NCCL")}
    wheel = Path(sysconfig.get_path("purelib"), "nvidia/nccl")
    if users or not wheel.exists():
        return users
    # Horovod would prefer a static library elsewhere, which may be of another version.
    return {"HOROVOD_NCCL_HOME": str(wheel), "HOROVOD_NCCL_LINK": "SHARED"}


def _finds_header(compiler: str, header: str, *folders: str) -> bool:
    command = [compiler, *(f"-I{folder}" for folder in folders), "-E", "-x", "c++", "-"]
    source = f"#if !__has_include(<{header}>)\n#error\n#endif\n"
    return bool(shutil.which(compiler)) and not _run(command, source).returncode


def _finds_library(name: str, *folders: str) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        search = [f"-L{folder}" for folder in folders]
        return not _run(["g++", "-shared", *search, f"-l:{name}", "-o", f"{scratch}/so"]).returncode


def _install(cuda: bool) -> None:
    flags = _build_flags(cuda)
    edits = _EDITS_FOR_GPUS if any(x.startswith("HOROVOD_GPU") for x in flags) else _EDITS_FOR_CPUS
    system = _run(["mpirun", "--version"]).stdout, platform.machine(), platform.libc_ver()
    build = repr((*system, os.environ.get("CXX"), sorted(flags.items()), edits))
    versions = "py{}.{}-tf".format(*sys.version_info) + str(installation.tensorflow_version())
    if re.search(r"tf2\.[2-9]\d", versions):  # From 2.20 on, it may name TensorFlow by its path.
        build += sys.prefix
    digest = hashlib.sha256(build.encode()).hexdigest()[:8]
    folder = cache_folder() / "wheels" / f"{HOROVOD}-{versions}-{digest}"
    if not any(folder.glob("*.whl")):
        _build_wheel(folder, flags, edits)
    wheel = str(next(folder.glob("*.whl")))
    _pip(["install", "--quiet", "--force-reinstall", "--no-deps", wheel])
    _pip(["install", "--quiet", wheel])  # Adds what Horovod needs, and upgrades nothing.
    # The linker leaves symbols open, so only an import shows that CUDA's and NCCL's resolve.
    if cuda and (done := _run([sys.executable, "-c", "import horovod.tensorflow"])).returncode:
        reason = done.stderr.strip().rpartition("\n")[2]
        raise HvdRasaError(f"Horovod was built with NCCL, but does not load: {reason}")
    logger.info(f"installed {wheel}")


def _build_flags(cuda: bool) -> dict[str, str]:
    """Returns Horovod's build variables. Those that the user has set take precedence."""
    parts = "WITH_TENSORFLOW", "WITH_MPI", "WITHOUT_PYTORCH", "WITHOUT_MXNET", "WITHOUT_GLOO"
    flags = {f"HOROVOD_{part}": "1" for part in parts}
    if cuda:
        flags.update(_nccl_variables(), HOROVOD_GPU_OPERATIONS="NCCL")
    users = [name for name in os.environ if re.match("HOROVOD_(GPU|NCCL|CUDA|BUILD)", name)]
    return {**flags, **{name: os.environ[name] for name in users if os.environ[name]}}


def _build_wheel(folder: Path, flags: dict[str, str], edits: list[tuple[str, str, str]]) -> None:
    logger.info(f"compiling {HOROVOD}, which takes a few minutes")
    with tempfile.TemporaryDirectory(prefix="horovod-") as scratch:
        tools = Path(scratch, "tools")
        _pip(["install", "--quiet", "--no-deps", "--target", str(tools), *BUILD_TOOLS])
        environment = {
            "MAKEFLAGS": f"-j{os.cpu_count()}",
            **os.environ,
            **flags,
            "PYTHONPATH": str(tools),
            "HOROVOD_CMAKE": str(tools / "cmake/data/bin/cmake"),
        }
        if edits is _EDITS_FOR_GPUS:
            environment["HOROVOD_CUDA_HOME"] = str(_toolkit(Path(scratch)))
        source = mended_source(Path(scratch), environment, edits)
        command = ["wheel", "--verbose", "--no-deps", "--no-build-isolation", "-w", scratch]
        _pip([*command, str(source)], environment)
        wheel = next(Path(scratch).glob("*.whl"))
        folder.mkdir(parents=True, exist_ok=True)
        with whole_file(folder / wheel.name) as file:
            file.write(wheel.read_bytes())


def _toolkit(scratch: Path) -> Path:
    """Returns this node's CUDA toolkit if it suits, and else fetches one for this build."""
    if not nvcc_fault(_local_toolkit()):
        return _local_toolkit()
    logger.info("fetching nvcc from conda-forge")
    client, home = str(scratch / "conda"), scratch / "cuda"
    _pip(["install", "--quiet", "--target", client, _CONDA_CLIENT])
    done = _run([sys.executable, "-c", _FETCH_NVCC, str(home)], PYTHONPATH=client)
    if fault := nvcc_fault(home):
        raise HvdRasaError("\n".join([fault, *done.stderr.splitlines()[-1:]]))
    return home


def mended_source(
    scratch: Path,
    environment: Mapping[str, str],
    edits: list[tuple[str, str, str]] = _EDITS_FOR_CPUS,
) -> Path:
    download = ["download", "--quiet", "--no-deps", "--no-build-isolation", "-d", str(scratch)]
    _pip([*download, "--no-binary", "horovod", HOROVOD.replace("-", "==")], environment)
    archive, source = scratch / f"{HOROVOD}.tar.gz", scratch / HOROVOD
    if hashlib.sha256(archive.read_bytes()).hexdigest() != SOURCE_SHA256:
        raise HvdRasaError(f"{archive.name} from the package index has the wrong checksum.")
    with tarfile.open(archive) as tar:
        tar.extractall(scratch)
    for name, old, new in edits:
        text = (source / name).read_text(encoding="utf-8")
        assert old in text, (name, old)
        (source / name).write_text(text.replace(old, new), encoding="utf-8")
    return source


def _pip(arguments: list[str], environment: Mapping[str, str] | None = None) -> None:
    """Runs pip, showing only the compiler's progress unless it fails."""
    with subprocess.Popen(
        [sys.executable, "-m", "pip", *arguments],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as pip:
        output = []
        for line in pip.stdout or ():
            output.append(line)
            if progress := re.match(r"\s*(\[ *\d+%\]) Building .*/(\S+)\.o$", line):
                print(*progress.groups(), file=sys.stderr, flush=True)
    if pip.returncode:
        raise HvdRasaError(f"`pip {arguments[0]}` failed:\n{first_error(''.join(output), 12)}")


def first_error(log: str, lines: int) -> str:
    """After the first error come others that it causes, other files' warnings and a traceback."""
    if found := _ERROR.search(log):
        return "\n".join(log[found.start() :].splitlines()[:lines])
    return "\n".join(log.splitlines()[-lines:])


def _run(command: list[str], stdin: str = "", **variables: str) -> subprocess.CompletedProcess[str]:
    environment = {**os.environ, **variables}
    return subprocess.run(
        command, input=stdin, env=environment, capture_output=True, text=True, errors="replace"
    )
