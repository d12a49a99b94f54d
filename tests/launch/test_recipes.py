"""The commands of docs/install.md, as a user with no root, no compiler, no MPI and no SSH."""

import os
import re
import shutil
import tempfile
from pathlib import Path

import pytest
import yaml

from tests.frameworks.rasa.projects import diet, make_project
from tests.ranks import CHECKOUT, run

pytestmark = [
    pytest.mark.slow,
    pytest.mark.thorough,
    pytest.mark.skipif(not shutil.which("micromamba"), reason="micromamba fetches Python"),
]
USER = 1001  # As in `rasa/rasa`, it has no name.
TOOLS = "cat", "dirname", "env", "git", "sh", "uname"
ON_ALL_CORES = f"on {len(os.sched_getaffinity(0))} rank"


class Machine:
    def __init__(self, top):
        self.top = top
        create = ["micromamba", "create", "-qy", "-p", top / "python", "-c", "conda-forge"]
        run([*create, "python=3.10"]).succeeded()
        run(["git", "clone", CHECKOUT, top / "source"]).succeeded()
        self.python = top / "python/bin/python"
        run([self.python, "-m", "pip", "wheel", "--no-deps", top / "source"], top).succeeded()
        (self.wheel,) = top.glob("*.whl")
        (top / "bin").mkdir()
        for tool in TOOLS:
            (top / "bin" / tool).symlink_to(shutil.which(tool))
        self.give(top / "source")

    def give(self, folder):
        if os.geteuid() == 0:
            run(["chown", "-hR", f"{USER}:{USER}", folder]).succeeded()

    def project(self, name):
        """The project is also the user's home."""
        folder = make_project(self.top / name, [diet(entity_recognition=False)])
        self.give(folder)
        return folder

    def shell(self, script, home, env, as_owner=False):
        user = [shutil.which("setpriv"), f"--reuid={USER}", f"--regid={USER}", "--clear-groups"]
        command = [*(user if os.geteuid() == 0 and not as_owner else []), "/bin/sh", "-ec", script]
        variables = dict.fromkeys(["PYTHONPATH", "VIRTUAL_ENV", "XDG_CACHE_HOME"], "")
        path = f"{env}/bin:{self.top}/bin"
        return run(command, home, HOME=home, PATH=path, **variables).succeeded().output

    def recipe(self, heading):
        page = (CHECKOUT / "docs/install.md").read_text()
        block = re.search(rf"# {heading}\n.*?```\w+\n(.*?)```", page, re.S)[1]
        if self.wheel.name.endswith("none-any.whl"):
            block = block.replace("git+URL", f"git+file://{self.top}/source")
        return re.sub(r"git\+URL|/opt/hvd_rasa.whl", f"file://{self.wheel}", block)


@pytest.fixture(scope="module")
def machine():
    with tempfile.TemporaryDirectory() as top:  # Only its owner can enter a folder of pytest's.
        os.chmod(top, 0o755)
        yield Machine(Path(top))


def test_an_image_whose_packages_the_user_cannot_write(machine):
    env, home = machine.top / "image", machine.project("app")
    lock = (CHECKOUT / "launch/envs/rasa.lock").read_text()
    ours = "isal|llvmlite|mpi4py|numba|nvidia-ml-py|psutil"
    (machine.top / "rasa.txt").write_text(re.sub(rf"(?m)^({ours})==.*", "", lock))

    def build(script):
        return machine.shell(script, machine.top, env, as_owner=True)

    build(f"{machine.python} -m venv {env} && pip install --no-deps -r rasa.txt")
    before = set(build("pip freeze").split())
    build(f"pip install {machine.wheel}")
    output = machine.shell("hvd-rasa doctor && hvd-rasa run rasa train --force", home, env)
    assert "0 faults" in output and "since there is no MPI" in output and "on 1 rank" in output
    call = "import hvd_rasa; hvd_rasa.train('domain.yml', 'config.yml', 'data')"
    assert "since there is no MPI" in machine.shell(f'python -c "{call}"', home, env)

    recipe = dict(line.split(" ", 1) for line in machine.recipe("An image .*?").splitlines())
    build(recipe["RUN"].replace("file://", ""))
    assert before < set(build("pip freeze").split())
    command = " ".join(yaml.safe_load(recipe["ENTRYPOINT"]) + yaml.safe_load(recipe["CMD"]))
    assert ON_ALL_CORES in machine.shell(f"{command} --force", home, env)
    build("pip uninstall --yes hvd-rasa")
    assert not list(env.rglob("*hvd[-_]rasa*"))
    assert machine.shell("mpirun -np 2 rasa --version", home, env).count("Rasa Version") == 2
    shutil.rmtree(env)


def test_a_workflow_whose_second_run_has_only_the_caches(machine):
    steps = yaml.safe_load(machine.recipe("GitHub Actions"))["steps"]
    install, train = (step["run"] for step in steps if "run" in step)
    (kept,) = (step["with"]["path"].split() for step in steps if "path" in step.get("with", ()))
    first, second = machine.project("first"), machine.project("second")
    env = first / "env"
    assert ON_ALL_CORES in machine.shell(
        f"{machine.python} -m venv {env} && {install} && {train}", first, env
    )
    for path in (path.replace("~/", "") for path in kept):
        if (first / path).exists():
            shutil.copytree(first / path, second / path)
    machine.give(second)
    assert re.search("from the cache: .*DIETClassifier", machine.shell(train, second, env))
    shutil.rmtree(first)


def test_poetry(machine):
    home = machine.project("poetry")
    tools = home / "tools"
    start = f"{machine.python} -m venv {tools} && pip install poetry && "
    start += "poetry init -n --python '>=3.10,<3.11' && poetry add rasa==3.6.21\n"
    assert ON_ALL_CORES in machine.shell(start + machine.recipe("Poetry"), home, tools)
