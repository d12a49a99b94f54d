"""What happens if Horovod, MPI or the launcher is not right."""

import json
import os
import sys
from pathlib import Path

import pytest

from hvd_rasa.cli import build_horovod
from tests.frameworks.rasa.projects import diet, make_project, rasa
from tests.ranks import CHECKOUT, mpirun, run

pytestmark = pytest.mark.slow


def test_horovod_for_another_tensorflow_stops_only_a_job_that_would_use_it(tmp_path):
    stale = tmp_path / "packages/horovod"
    stale.mkdir(parents=True)
    (stale / "__init__.py").touch()
    (stale / "metadata.json").write_text(json.dumps({"tensorflow": "2.9.0"}))
    joins = [*mpirun(2), sys.executable, "-c", "import hvd_rasa; hvd_rasa.init()"]
    run(joins, PYTHONPATH=stale.parent).succeeded()
    chosen = {"PYTHONPATH": stale.parent, "HVD_RASA_TRANSPORT": "horovod"}
    done, doctor = run(joins, **chosen), run(["hvd-rasa", "doctor"], HVD_RASA_THREDS=1, **chosen)
    for each in (done, doctor):
        assert each.status != 0 and each.output.count("built for TensorFlow 2.9.0") == 1
        assert "Run: hvd-rasa build-horovod" in each.output
    assert "Did you mean HVD_RASA_THREADS?" in doctor.output and "2 faults" in doctor.output
    assert "ran a matrix product, a convolution, an XLA compilation\n" in doctor.output

    command = [Path(sys.executable).with_name("hvd-rasa"), "doctor"]
    doctor = run(command, PATH=tmp_path, PYTHONPATH=stale.parent).succeeded()
    assert doctor.output.count("warning: ") == 2 and "with no MPI" in doctor.output


def test_ranks_that_mpi_does_not_join_do_not_train_alone(tmp_path):
    """As when another MPI's launcher starts them."""
    done = rasa([], make_project(tmp_path, [diet()]), "train", PMI_SIZE=2)
    assert done.status != 0 and "each would train alone" in done.output


def test_tasks_of_a_plain_srun_do_not_train_alone(tmp_path):
    make_project(tmp_path, [diet()])
    joins = [sys.executable, "-c", "import hvd_rasa.cluster.job as x; x.current_job()"]
    for command in (["rasa", "train"], ["hvd-rasa", "run", "true"], joins):
        done = run(command, tmp_path, SLURM_STEP_NUM_TASKS=8)
        assert done.status == 1 and done.output.count("srun has started 8 tasks") == 1
    for exempt in ({"HVD_RASA": 0}, {"SLURM_PTY_PORT": 40000}):
        run(joins, SLURM_STEP_NUM_TASKS=8, **exempt).succeeded()


def test_build_horovod_names_all_that_is_missing(tmp_path):
    command = [Path(sys.executable).with_name("hvd-rasa"), "build-horovod", "--device", "cuda"]
    done = run(command, PATH=tmp_path, HOROVOD_CUDA_HOME=tmp_path)
    assert done.status == 1 and "Traceback" not in done.output
    assert "apt-get install g++ make openmpi-bin libopenmpi-dev" in done.output
    assert f"There is no nvcc in {tmp_path}/bin" in done.output
    assert "pip install nvidia-nccl-cu12" in done.output
    assert build_horovod.missing_for_cpu() == []


def test_with_env_starts_from_a_python_that_has_no_ensurepip(tmp_path):
    """As on Colab, where `python3-venv` is the package of another Python."""
    python = tmp_path / "python3"
    refusal = 'case "$*" in *ensurepip* | "-m venv"*) exit 1 ;; esac'
    python.write_text(f'#!/bin/sh\n{refusal}\nexec {sys.executable} "$@"\n')
    python.chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "HVD_RASA_CACHE": tmp_path}
    assert not run([CHECKOUT / "launch/envs/system-packages"], **variables).succeeded().output
    # It fetches uv before it looks at the name of the part.
    run([CHECKOUT / "launch/envs/build", "nothing", "rasa", tmp_path / "env"], **variables)
    (uv,) = tmp_path.glob("uv-*/bin/uv")
    run([uv, "--version"]).succeeded()
