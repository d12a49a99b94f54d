"""Training that does not start from `rasa train`."""

import json
import os
import socket
import sys
import urllib.error
import urllib.request

import pytest
import yaml

from tests.frameworks.rasa.projects import bare_diet, make_project, rasa, ted, weights_in
from tests.ranks import CHECKOUT, Started, mpirun, run, supervised

pytestmark = pytest.mark.slow
ARGUMENTS = '"domain.yml", "config.yml", ["data"]'


def test_a_script_gets_rasas_result_and_then_rasas_error(tmp_path):
    make_project(tmp_path, [bare_diet()])
    (tmp_path / "bad.yml").write_text("intents: 3")
    script = f"""
import sys, threading, hvd_rasa
results = []
train = lambda: results.append(hvd_rasa.train({ARGUMENTS}, "out", fixed_model_name="m", ranks=2))
thread = threading.Thread(target=train)
thread.start(), thread.join()
print("got", results, "mpi4py" in sys.modules)
try:
    hvd_rasa.train("bad.yml", "config.yml", "data", ranks=1)
except Exception as error:
    print("raised", type(error).__name__, "bad.yml" in str(error))
"""
    output = run([sys.executable, "-c", script], tmp_path, HVD_RASA_THREADS=1).succeeded().output
    assert (
        "got [TrainingResult(model='out/m.tar.gz', code=0, dry_run_results=None)] False" in output
    )
    assert "2 ranks on 1 node" in output and len(weights_in(tmp_path / "out/m.tar.gz")) == 1
    assert "raised YamlValidationException True" in output, output


def test_a_launched_script_trains_once_for_each_call(tmp_path):
    make_project(tmp_path, [bare_diet()])
    script = f"""
import rasa, hvd_rasa
for name in ("first", "second"):
    print("got " + rasa.train({ARGUMENTS}, fixed_model_name=name).model + "\\n", end="")
if hvd_rasa.rank() == 0:
    print("alone", rasa.train({ARGUMENTS}, dry_run=True).code)
"""
    output = run([*mpirun(2), sys.executable, "-c", script], tmp_path).succeeded().output
    assert output.count("DIETClassifier4 trains on 2 ranks") == 1, output
    assert output.count("got models/first.tar.gz") == output.count("got models/second.tar.gz") == 2
    assert "only some ranks have called train" in output and "alone 0" in output
    assert "from the cache: " in output.partition("trained models/second.tar.gz")[2]


@pytest.mark.thorough
def test_the_server_trains_on_all_ranks_and_outlives_a_bad_request(tmp_path):
    make_project(tmp_path, [bare_diet()])
    parts = ("config.yml", "domain.yml", "data/nlu.yml")
    project = {k: v for x in parts for k, v in yaml.safe_load((tmp_path / x).read_text()).items()}
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["rasa", "run", "--enable-api", "-i", "127.0.0.1", "-p", port]
    server = Started(command, tmp_path, HVD_RASA=1, HVD_RASA_RANKS=2)
    server.wait_until("server is up")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(payload):
        address, body = f"http://127.0.0.1:{port}/model/train", yaml.safe_dump(payload).encode()
        return opener.open(urllib.request.Request(address, body), timeout=600).read()

    try:
        with pytest.raises(urllib.error.HTTPError) as refusal:
            post({**project, "pipeline": [{"name": "NoSuchTokenizer"}]})
        assert "NoSuchTokenizer" in json.load(refusal.value)["message"]
        (tmp_path / "answer.tar.gz").write_bytes(post(project))
    finally:
        server.launcher.terminate()
    assert "DIETClassifier4 trains on 2 ranks" in server.finish().output
    assert len(weights_in(tmp_path / "answer.tar.gz")) == 1


@pytest.mark.thorough
def test_init_and_interactive_take_the_fast_path(tmp_path):
    settings = {"HVD_RASA": 1, "HVD_RASA_RANKS": 2}
    output = rasa([], tmp_path, "init", "--no-prompt", "--init-dir", ".", **settings).output
    assert "hvd-rasa: trained models/" in output and "on 2 ranks" in output, output
    job = Started(["rasa", "interactive", "--skip-visualization"], tmp_path, **settings)
    job.wait_until("from the cache: ")
    job.launcher.terminate()
    job.finish()


def write_configs(folder, key, **by_name):
    config = json.loads((folder / "config.yml").read_text())
    for name, last in by_name.items():
        (folder / f"{name}.yml").write_text(json.dumps({**config, key: [*config[key], last]}))


def test_a_comparison_of_policies_spreads_its_runs(tmp_path):
    make_project(tmp_path)
    write_configs(tmp_path, "policies", ted=ted(epochs=1), memory={"name": "MemoizationPolicy"})
    arguments = [
        "--config",
        "ted.yml",
        "memory.yml",
        "--runs",
        1,
        "--percentages",
        0,
        "--out",
        "out",
    ]
    output = rasa(supervised("-np", 2), tmp_path, "train", "core", *arguments).succeeded().output
    assert "(out/run_1/memory__percentage__0) runs on rank 1" in output, output
    assert len(weights_in(tmp_path / "out/run_1/ted__percentage__0.tar.gz")) == 1
    assert not weights_in(tmp_path / "out/run_1/memory__percentage__0.tar.gz")
    assert json.loads((tmp_path / "out/num_stories.json").read_text()) == [4]


@pytest.mark.thorough
def test_a_comparison_of_pipelines_gives_each_config_its_own_scores(tmp_path):
    make_project(tmp_path)
    good, refused = bare_diet(epochs=20, learning_rate=0.01), bare_diet(intent_classification=False)
    write_configs(tmp_path, "pipeline", good=good, refused=refused)
    arguments = ["--config", "refused.yml", "good.yml", "--runs", 1, "--percentages", 0, 25]
    output = rasa(mpirun(2), tmp_path, "test", "nlu", *arguments).succeeded().output
    assert "runs on rank 0" in output and "runs on rank 1" in output
    reports = [
        json.loads(
            (tmp_path / f"results/run_1/{x}%_exclusion/good_report/intent_report.json").read_text()
        )
        for x in (0, 25)
    ]
    expected = [pytest.approx(report["weighted avg"]["f1-score"]) for report in reports]
    scores = json.loads((tmp_path / "results/results.json").read_text())
    assert scores == {"refused": [[0, 0]], "good": [expected]} and min(scores["good"][0]) > 0


@pytest.mark.thorough
def test_the_optuna_example(tmp_path):
    folder, packages = make_project(tmp_path / "project", [bare_diet()]), tmp_path / "packages"
    wanted = ["optuna==4.0.0", "alembic==1.13.3", "colorlog", "mako"]
    run([sys.executable, "-m", "pip", "install", "--no-deps", "-t", packages, *wanted]).succeeded()
    command = [sys.executable, CHECKOUT / "examples/tune_pipeline.py", "--trials", 2]
    done = run(command, folder, PYTHONPATH=os.pathsep.join(map(str, (CHECKOUT, packages))))
    assert done.succeeded().output.count("hvd-rasa: trained ") == 2
    tuned = yaml.safe_load((folder / "config.tuned.yml").read_text())["pipeline"][-1]
    assert f"'learning_rate': {tuned['learning_rate']}" in done.output.rpartition("accuracy")[2]
