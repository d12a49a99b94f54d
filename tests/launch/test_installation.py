"""Installing into an environment that has Rasa, and what happens if Horovod is not right."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from hvd_rasa.cli import build_horovod
from tests.frameworks.rasa.projects import diet, make_project, rasa, train
from tests.ranks import CHECKOUT, mpirun, run

pytestmark = pytest.mark.slow


def test_horovod_for_another_tensorflow_stops_the_job_with_the_remedy(tmp_path):
    stale = tmp_path / "packages/horovod"
    stale.mkdir(parents=True)
    (stale / "__init__.py").touch()
    (stale / "metadata.json").write_text(json.dumps({"tensorflow": "2.9.0"}))
    done = rasa(mpirun(2), make_project(tmp_path, [diet()]), "train", PYTHONPATH=stale.parent)
    doctor = run(["hvd-rasa", "doctor"], PYTHONPATH=stale.parent, HVD_RASA_THREDS=1)
    for each in (done, doctor):
        assert each.status != 0 and each.output.count("built for TensorFlow 2.9.0") == 1
        assert "Run: hvd-rasa build-horovod" in each.output
    assert not (tmp_path / "models").exists()
    assert "Did you mean HVD_RASA_THREADS?" in doctor.output and "2 faults" in doctor.output
    assert "ran a matrix product, a convolution, an XLA compilation\n" in doctor.output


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


@pytest.mark.thorough
def test_wheel_and_git_url_install_beside_rasa_and_uninstall_cleanly(tmp_path):
    env, source = tmp_path / "env", tmp_path / "source"
    outside = {"cwd": tmp_path, "PYTHONPATH": "", "PATH": f"{env}/bin:/usr/bin:/bin"}

    def pip(*arguments):
        return run([env / "bin/python", "-m", "pip", *arguments], **outside).succeeded().output

    lock = (CHECKOUT / "launch/envs/rasa.lock").read_text().splitlines()
    (tmp_path / "rasa.txt").write_text("\n".join(x for x in lock if not x.startswith("mpi4py")))
    uv = max(Path(sys.prefix).parents[1].glob("uv-*/bin/uv"), key=os.path.getmtime)
    run([uv, "venv", "--python", sys._base_executable, env]).succeeded()
    run([uv, "pip", "sync", "--python", env, tmp_path / "rasa.txt"], UV_SYSTEM_CERTS=1).succeeded()
    before = set(pip("freeze").split())

    run(["git", "clone", CHECKOUT, source]).succeeded()
    pip("wheel", "--no-deps", source)
    for name, origin in {
        "wheel": next(tmp_path.glob("*.whl")),
        "git": f"git+file://{source}",
    }.items():
        pip("install", origin)
        project = make_project(tmp_path / name, [diet(entity_recognition=False)])
        options = {key: value for key, value in outside.items() if key != "cwd"}
        if name == "wheel":
            refused = rasa(mpirun(2), project, "train", **options)
            assert refused.status != 0 and refused.output.count("Horovod is not installed") == 1
        run([env / "bin/hvd-rasa", "build-horovod"], **outside).succeeded()
        assert before < set(pip("freeze").split())
        launcher = [env / "bin/horovodrun", "-np", 2]
        assert "2 ranks on 1 node" in train(launcher, project, "model", "nlu", **options).output
        pip("uninstall", "--yes", "hvd-rasa")
        assert not list(env.rglob("*hvd[-_]rasa*"))
    assert rasa(mpirun(2), None, "--version", **options).output.count("Rasa Version") == 2
    shutil.rmtree(env)
