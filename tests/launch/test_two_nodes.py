"""Jobs between two nodes, whose traffic crosses TCP. Speech's is in `frameworks/asr`."""

import re
import shutil
import sys

import numpy as np
import pytest

from tests.frameworks.rasa.projects import add_examples, diet, make_project, ted, train, weights_in
from tests.nodes import assert_same_h5
from tests.ranks import CHECKOUT, mpirun, run

pytestmark = pytest.mark.slow


def test_doctor_times_the_link_and_names_a_node_with_other_packages(nodes):
    stranger = nodes.folder("beta") / "packages/numpy-0.1.dist-info"
    stranger.mkdir(parents=True)
    (stranger / "METADATA").write_text("Name: numpy\nVersion: 0.1\n")
    done = run([*nodes.launcher("mpirun", 1), "hvd-rasa", "doctor"], PYTHONPATH="packages")
    assert done.status != 0 and "1 fault found" in done.output, done.output
    assert re.search(r"rank 1 on beta: CPU, .* Horovod built with MPI", done.output)
    assert re.search(r"allreduce: latency [\d,]+ us, bandwidth [\d,]+ MB/s", done.output)
    assert f"fault: beta has numpy 0.1, and alpha {np.__version__}" in done.output

    script = [sys.executable, "-c", "import hvd_rasa; hvd_rasa.init(); print('trains')"]
    done = run([*nodes.launcher("horovodrun", 1), *script], PYTHONPATH="packages")
    assert done.status != 0 and done.output.count("beta has numpy 0.1") == 1, done.output
    assert "trains" not in done.output.split()


def test_the_images_client_refuses_a_worker_without_the_jobs_key(nodes, tmp_path):
    login = [*nodes.on_alpha(), "ssh", "beta", "hostname"]
    assert run(login).succeeded().output == "beta\n"
    nodes.key.rename(tmp_path / "key")
    try:  # The worker keeps the key that it started with, which is now another job's.
        run(["ssh-keygen", "-q", "-t", "ecdsa", "-N", "", "-f", tmp_path / "new"]).succeeded()
        shutil.copy(tmp_path / "new", nodes.key)
        assert "Host key verification failed" in run(login).output
    finally:
        (tmp_path / "key").replace(nodes.key)


def test_a_node_with_another_project_is_named_before_training(nodes, tmp_path):
    nodes.copy_to_both(make_project(tmp_path, [diet(name="components.SgdClassifier")]))
    beta = nodes.folder("beta")
    add_examples(beta, "more.yml", {"greet": ["howdy"]})
    for name in ("config.yml", "components.py"):
        (beta / name).write_text((beta / name).read_text().replace("Sgd", "Other"))
    with open(beta / "domain.yml", "r+", newline="\r\n") as domain:
        text = (tmp_path / "domain.yml").read_text()
        domain.write(text)
    done = run([*nodes.launcher("mpirun", 1), "rasa", "train"])
    assert done.status != 0 and "Starting to train" not in done.output
    assert sorted(re.findall(r"  beta (.*)", done.output.partition("same project")[2])) == [
        "has another components.py than alpha",
        "has another config.yml than alpha",
        "has data/more.yml, which alpha lacks",
    ]


@pytest.mark.parametrize("slots", [1, pytest.param(2, marks=pytest.mark.thorough)])
def test_rasa_gives_the_weights_of_one_node(nodes, tmp_path, slots):
    nodes.copy_to_both(make_project(tmp_path, [diet()], [ted()]))
    settings, before = {"HVD_RASA_PLACEMENT": "split"}, nodes.bytes_received("beta")
    done = train(nodes.launcher("horovodrun", slots), nodes.folder("alpha"), "two", **settings)
    assert f"{2 * slots} ranks on 2 nodes" in done.output
    assert nodes.bytes_received("beta") > before + 3e6 * slots
    assert not (nodes.folder("beta") / "models").exists()
    one = weights_in(train(mpirun(2 * slots), tmp_path, "one", **settings).archive)
    for component, tensors in weights_in(done.archive).items():
        for name, tensor in tensors.items():
            np.testing.assert_allclose(tensor, one[component][name], rtol=0, atol=1e-5)


@pytest.mark.thorough
def test_accumulation_in_a_while_loop_gives_the_weights_of_one_node(nodes, tmp_path):
    shutil.copytree(CHECKOUT / "examples/resnet", tmp_path, dirs_exist_ok=True)
    nodes.copy_to_both(tmp_path)
    command = [sys.executable, "train.py", "--epochs", 1, "--save", "resnet.weights.h5"]
    assert "4 ranks on 2 nodes" in run([*nodes.launcher("mpirun", 2), *command]).succeeded().output
    run([*mpirun(4), *command], tmp_path).succeeded()
    assert_same_h5(nodes.folder("alpha") / command[-1], tmp_path / command[-1])
