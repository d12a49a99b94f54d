"""What is built for GPUs. nvcc compiles without one, so none of this needs a card."""

import os
import shutil
from pathlib import Path

import pytest

from hvd_rasa.cli import build_horovod
from hvd_rasa.errors import HvdRasaError
from tests.ranks import CHECKOUT, mpirun, run


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


@pytest.mark.parametrize(
    ("release", "driver", "compiles", "fault"),
    [
        ("11.8", 11, True, None),
        ("12.9", None, True, None),
        ("10.2", 12, True, "nvcc is release 10.2, and Horovod needs 11 to 12"),
        ("13.0", 13, True, "nvcc is release 13.0"),
        ("12.9", 11, True, "the driver runs only CUDA 11"),
        ("11.8", 12, False, "does not accept c++ (error: unsupported GNU version)"),
    ],
)
def test_nvcc_must_suit_tensorflow_the_driver_and_the_compiler(
    release, driver, compiles, fault, tmp_path, monkeypatch
):
    outcome = "true" if compiles else "echo 'In a file\nerror: unsupported GNU version' >&2; exit 1"
    script(
        tmp_path / "bin/nvcc", f'[ $1 = --version ] && exec echo "release {release},"\n{outcome}'
    )
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setattr(build_horovod, "tensorflow_cuda", lambda: 11)
    monkeypatch.setattr(build_horovod, "driver_cuda", lambda: driver)
    found = build_horovod.nvcc_fault(tmp_path)
    assert fault in found if fault else found is None


def test_nccls_headers_are_not_enough(tmp_path, monkeypatch):
    monkeypatch.setenv("HOROVOD_NCCL_HOME", str(tmp_path))
    # Another name, in case this machine has NCCL.
    monkeypatch.setattr(build_horovod, "_NCCL_LIBRARIES", ["libnccl-mock.so.2"])
    script(tmp_path / "include/nccl.h", "")
    assert "library is missing" in build_horovod.nccl_fault()
    (tmp_path / "lib").mkdir()
    run(["g++", "-shared", "-xc++", "/dev/null", "-o", tmp_path / "lib/libnccl-mock.so.2"])
    assert build_horovod.nccl_fault() is None


@pytest.mark.parametrize(
    ("gpus", "had_nccl", "expected"),
    [([], False, [False]), (["0"], False, [True, False]), ([], True, [True, False])],
    ids=["no GPU", "GPU", "login node"],
)
def test_only_an_automatic_build_falls_back_to_the_cpu(gpus, had_nccl, expected, monkeypatch):
    builds = []

    def install(cuda):
        builds.append(cuda)
        if cuda:
            raise HvdRasaError("nvcc crashed")

    monkeypatch.delenv("HOROVOD_GPU_OPERATIONS", raising=False)
    monkeypatch.setattr(build_horovod, "_install", install)
    monkeypatch.setattr(build_horovod, "visible_gpus", lambda: gpus)
    monkeypatch.setattr(build_horovod.installation, "horovod_has_nccl", lambda: had_nccl)
    for check in ("missing_for_cpu", "missing_for_cuda"):
        monkeypatch.setattr(build_horovod, check, list)
    build_horovod.install_horovod(None)
    assert builds == expected
    with pytest.raises(HvdRasaError, match="nvcc crashed"):
        build_horovod.install_horovod("cuda")


# Stands in for launch/envs/build.
BUILD = """
echo "built $1"
case $1 in
  packages) mkdir -p $3/bin && cp /bin/true $3/bin/python ;;
  cuda) [ -z "$OFFLINE" ] && rm -f $3/.package ;;
esac
"""


def test_with_env_adds_cuda_when_it_first_meets_a_gpu(tmp_path):
    shutil.copytree(CHECKOUT / "launch", tmp_path / "launch")
    for name in ("setup.py", "hvd_rasa.pth", "hvd_rasa"):
        (tmp_path / name).symlink_to(CHECKOUT / name)
    script(tmp_path / "launch/envs/build", BUILD)
    script(tmp_path / "launch/envs/system-packages", "")
    script(tmp_path / "bin/nvidia-smi", 'echo "$CARDS"')
    options = {
        "HVD_RASA_CACHE": tmp_path,
        "PATH": f"{tmp_path}/bin:{os.environ['PATH']}",
        "CUDA_VISIBLE_DEVICES": 0,
        **dict.fromkeys(["XLA_FLAGS", "LD_LIBRARY_PATH", "HOROVOD_GPU_OPERATIONS"], ""),
    }

    def start(**variables):
        command = [tmp_path / "launch/with-env", "rasa", "printenv", "XLA_FLAGS", "LD_LIBRARY_PATH"]
        output = run(command, **{**options, **variables}).succeeded().output
        built = [line.split()[1] for line in output.splitlines() if line.startswith("built ")]
        return built, output.count("/cuda") == 2

    card = "GPU 0: NVIDIA L4 (UUID: GPU-aa)"
    assert start(CARDS="No devices found.") == (["packages", "package"], False)
    assert start(CARDS=card, CUDA_VISIBLE_DEVICES="") == ([], False)
    assert start(CARDS=card, OFFLINE=1) == (["cuda"], False)
    assert start(CARDS=card) == (["cuda", "package"], True)
    assert start() == ([], True)


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("stack", ["rasa", "asr"])
def test_environment_for_gpus_has_horovod_with_nccl_and_libraries_that_load(stack, tmp_path):
    source = tmp_path / "source"
    shutil.copytree(CHECKOUT, source, ignore=shutil.ignore_patterns(".*", "*.so", "__pycache__"))
    with_env = [source / "launch/with-env", stack]
    options = {"cwd": tmp_path, "HVD_RASA_CACHE": tmp_path / "cache", "PYTHONPATH": ""}
    on_login_node = {"HOROVOD_GPU_OPERATIONS": "NCCL", "HOROVOD_BUILD_CUDA_CC_LIST": 80}
    run([*with_env, "true"], timeout=3600, **options, **on_login_node).succeeded()

    checks = Path(__file__).with_name("cuda_environment.py")
    run([*with_env, "python", checks], **options).succeeded()
    doctor = run([*with_env, *mpirun(2), "hvd-rasa", "doctor"], **options).succeeded()
    assert doctor.output.count("Horovod built with MPI, NCCL") == 2
    assert doctor.output.count("an XLA compilation, a Horovod allreduce") == 2
    shutil.rmtree(tmp_path / "cache")
