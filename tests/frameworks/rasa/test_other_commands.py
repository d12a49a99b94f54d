import json
import sys
from pathlib import Path

import pytest

from hvd_rasa.kernels import compiler
from tests.frameworks.rasa.projects import (
    assert_close,
    diet,
    make_project,
    rasa,
    selector,
    ted,
    train,
)
from tests.ranks import Started, mpirun, run

pytestmark = pytest.mark.slow


def test_other_commands_run_once():
    done = run([*mpirun(2), sys.executable, "-m", "rasa", "--version"]).succeeded()
    assert done.output.count("Rasa Version") == 1


def test_turned_off_it_leaves_every_rank_to_stock():
    done = rasa(mpirun(2), None, "--version", HVD_RASA=0).succeeded()
    assert done.output.count("Rasa Version") == 2


def test_turned_on_in_one_process_for_core_with_its_flags(tmp_path):
    make_project(tmp_path, policies=[ted(), ted(name="UnexpecTEDIntentPolicy")])
    done = train([], tmp_path, "core", "core", "--augmentation", "0", "--out", "out", HVD_RASA=1)
    assert "1 rank on 1 node" in done.output
    assert "UnexpecTEDIntentPolicy1 [####" in done.output
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["core.tar.gz"]


@pytest.mark.thorough
def test_cross_validation_spreads_its_folds(tmp_path):
    make_project(tmp_path, [diet(entity_recognition=False, epochs=15, learning_rate=0.01)])
    arguments = ["test", "nlu", "--cross-validation", "--folds", "2", "--no-plot"]
    started = Started([*mpirun(2), "rasa", *arguments], cwd=tmp_path)
    started.wait_until("CV evaluation")
    done = started.finish(within=20).succeeded()
    assert "fold 2 of 2 runs on rank 1" in done.output
    assert done.output.count("CV evaluation") == 1
    assert "fold 1 of 2: DIETClassifier4 [####" in done.output and "  testing: " in done.output
    report = json.loads((tmp_path / "results/intent_report.json").read_text())
    assert report["macro avg"]["support"] == 46  # Each example is tested once.
    assert report["accuracy"] > 0.3


# Other ranks are asked to help at once, and rank 0 is slow enough for them to come in time.
EAGER_FOR_HELP = """
import sys, time
from hvd_rasa.frameworks.rasa.commands.command import run_command

def around(main):
    from hvd_rasa.cluster.control import remote_calls
    from hvd_rasa.frameworks.rasa import evaluation
    evaluation._is_worth_help, evaluation._MESSAGES, evaluation._STORIES = lambda *_: True, 9, 1
    stock = remote_calls.map_with_help

    def slowly(function, helper, items):
        def own(item):
            (work,), deadline = remote_calls.rank0_server().maps.values(), time.time() + 30
            while not work.results and time.time() < deadline:
                time.sleep(0.1)
            print("helped" if work.results else "alone")
            return function(item)
        return stock(own, helper, items)

    remote_calls.map_with_help = slowly
    main()

run_command(around)
"""


@pytest.mark.thorough
def test_rasa_test_writes_stocks_reports_with_the_help_of_other_ranks(tmp_path):
    options = {"epochs": 8, "learning_rate": 0.01}
    policies = [ted(**options), ted(name="UnexpecTEDIntentPolicy"), {"name": "RulePolicy"}]
    make_project(tmp_path, [diet(**options), selector(**options)], policies, ["groups.yml"])
    stories = (tmp_path / "data/stories.yml").read_text()
    said = stories.replace("- intent: greet", "- user: hello there\n        intent: greet")
    assert said != stories
    (tmp_path / "test_stories.yml").write_text(said)
    compiler.load_all()
    train([], tmp_path, "model", HVD_RASA=1)
    test = ["test", "-s", "test_stories.yml", "--successes", "--out"]
    stock = [sys.executable, Path(__file__).with_name("stock_only.py")]
    run([*stock, *test, "stock"], cwd=tmp_path).succeeded()
    ours = [*mpirun(2), sys.executable, "-c", EAGER_FOR_HELP]
    output = run([*ours, *test, "ours"], cwd=tmp_path).succeeded().output
    assert output.count("other ranks load the model too") == 2
    assert "helped" in output and "alone" not in output
    expected = sorted((tmp_path / "stock").iterdir())
    assert [x.name for x in expected] == sorted(x.name for x in (tmp_path / "ours").iterdir())
    for path in expected:
        found = tmp_path / "ours" / path.name
        if path.suffix == ".json":
            assert_close(json.loads(found.read_text()), json.loads(path.read_text()), [path.name])
        elif path.suffix == ".png":
            assert found.read_bytes().startswith(b"\x89PNG")
        else:
            assert found.read_text() == path.read_text()
