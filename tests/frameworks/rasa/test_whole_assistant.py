"""`horovodrun -np 2 rasa train` on an assistant, and what users then do with the model."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.frameworks.rasa.projects import (
    add_examples,
    diet,
    make_project,
    rasa,
    selector,
    ted,
    train,
    updates_in,
    weights_in,
)
from tests.ranks import Started, horovodrun, mpirun, run

pytestmark = pytest.mark.slow

STOCK = [sys.executable, Path(__file__).with_name("stock_only.py")]
WATCHED = {
    "evaluate_on_number_of_examples": 8,
    "evaluate_every_number_of_epochs": 2,
    "checkpoint_model": True,
    "tensorboard_log_directory": "board",
    "tensorboard_log_level": "batch",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    quick = {"learning_rate": 0.01}
    components = [diet(epochs=25, **quick), selector(epochs=15, **quick)]
    policies = [
        {"name": "RulePolicy", "enable_fallback_prediction": False},
        ted(epochs=20, learning_rate=0.003),
    ]
    return make_project(tmp_path_factory.mktemp("an assistant é"), components, policies)


@pytest.fixture(scope="module")
def first(folder):
    settings = {"HVD_RASA_PLACEMENT": "split", "HVD_RASA_REPORT": "report.json"}
    command = [*horovodrun(2), "rasa", "train", "--fixed-model-name", "first"]
    job = Started(command, folder, **settings)
    job.wait_until("2 ranks on")
    born = job.rank(0).create_time()
    done = job.finish().succeeded()
    done.archive = folder / "models/first.tar.gz"
    # The launcher's own start is left out, since its share of the time varies with the load.
    done.until_report = (folder / "report.json").stat().st_mtime - born
    done.report = json.loads((folder / "report.json").read_text())
    return done


def test_shows_ranks_devices_and_throughput_once(first):
    assert first.output.count("2 ranks on 1 node") == 1
    assert re.search(r"rank 1 \(CPU, \d+ threads?\)", first.output)
    assert (
        len(re.findall(r"DIETClassifier4 .* 25/25, [\d,]+ examples/s.* e_f1=", first.output)) == 1
    )
    assert first.output.count("duplicated intents") == 1
    assert first.output.count("Finished training component 'TEDPolicy'") == 1


def test_every_model_is_split_and_stories_are_prepared_beside_nlu(first):
    assert first.output.count("trains on 2 ranks") == 3
    assert "stories and policies are prepared on rank 1" in first.output


def test_stock_rasa_alone_loads_the_model_and_it_has_learnt(first, folder):
    output = run([*STOCK, "answer", first.archive], cwd=folder).succeeded().output
    answer = json.loads(re.search(r'^\{"intent".*', output, re.MULTILINE)[0])
    assert answer["intent"] == "book_ticket"
    assert "Lyon" in answer["entities"]
    assert answer["replies"] == [
        "Hello. Where would you like to go?",
        "Bikes travel free in the last carriage.",
    ]


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    """The last epoch is not validated, so it cannot be the best."""
    components = [diet(epochs=11, batch_size=8, batch_strategy="sequence", **WATCHED), selector()]
    folder = make_project(tmp_path_factory.mktemp("watched"), components)
    settings = {"HVD_RASA_PLACEMENT": "auto", "HVD_RASA_REPORT": "report.json"}
    done = train(mpirun(2), folder, "watched", "nlu", **settings)
    done.folder, ranks = folder, json.loads((folder / "report.json").read_text())["ranks"]
    done.steps = [
        {name: part["steps"] for name, part in rank["components"].items() if part["steps"]}
        for rank in ranks
    ]
    return done


def test_validation_and_tensorboard(watched):
    from tensorflow.python.summary.summary_iterator import summary_iterator

    assert re.search(r"DIETClassifier4 .* val_i_acc=.* val_e_f1=", watched.output)
    for part, wanted in {
        "train": {"epoch_i_acc", "batch_t_loss"},
        "validation": {"epoch_e_f1"},
    }.items():
        (events,) = (watched.folder / "board" / part).glob("events.*")  # One file, so one writer.
        tags = {
            value.tag for event in summary_iterator(str(events)) for value in event.summary.value
        }
        assert wanted <= tags


def test_checkpoint_model_ships_the_weights_of_a_validated_epoch(watched):
    in_an_epoch = watched.steps[0]["DIETClassifier4"] / 11
    assert updates_in(watched.archive)["train_DIETClassifier4"] / in_an_epoch in (2, 4, 6, 8, 10)


def test_small_models_train_side_by_side(watched):
    assert [list(steps) for steps in watched.steps] == [["DIETClassifier4"], ["ResponseSelector5"]]
    moved = updates_in(watched.archive)["train_ResponseSelector5"]
    assert moved == watched.steps[1]["ResponseSelector5"]


def test_report_accounts_for_each_ranks_time(first):
    assert first.report["version"] == 1
    assert [rank["rank"] for rank in first.report["ranks"]] == [0, 1]
    for rank in first.report["ranks"]:
        ted_part = rank["components"]["TEDPolicy1"]
        # The ranks of one node share their memory, and send nothing.
        assert [x for x, seconds in ted_part["seconds"].items() if not seconds] == ["communication"]
        assert ted_part["examples_per_second"] > 0 and ted_part["bytes_sent"] == 0
        total = sum(sum(each["seconds"].values()) for each in rank["components"].values())
        assert 0.9 * first.until_report < total < first.seconds + 1
        assert 2**27 < rank["peak_memory"] < 2**32


def test_second_run_is_a_cache_hit(first, folder):
    second = train(mpirun(2), folder, "second")
    assert "Starting to train" not in second.output
    np.testing.assert_equal(weights_in(second.archive), weights_in(first.archive))


@pytest.mark.thorough
def test_setting_that_changes_the_model_misses_the_cache(first, folder):
    done = rasa(mpirun(2), folder, "train", "--dry-run", HVD_RASA_MAX_TOKENS=3)
    assert done.status == 1
    assert done.output.count("needs to be retrained") == 1


@pytest.mark.thorough
def test_fine_tunes_on_new_words(first, folder):
    add_examples(folder, "more.yml", {"greet": ["howdy partner", "salutations"]})
    try:
        arguments = ["--finetune", first.archive, "--epoch-fraction", "0.2"]
        tuned = train(mpirun(2), folder, "tuned", *arguments, HVD_RASA_PLACEMENT="split")
    finally:
        (folder / "data/more.yml").unlink()
    assert tuned.output.count("trains on 2 ranks") == 3
    assert "stories and policies are prepared on rank 1" in tuned.output
    # TED's layers keep their size, so it continues with Adam's state.
    before, after = (weights_in(done.archive)["train_TEDPolicy1"] for done in (first, tuned))
    assert (
        updates_in(tuned.archive)["train_TEDPolicy1"]
        > updates_in(first.archive)["train_TEDPolicy1"]
    )
    name = next(
        name
        for name in before
        if name.endswith("dialogue/_dense/kernel/.ATTRIBUTES/VARIABLE_VALUE")
    )
    assert 0.5 < np.corrcoef(before[name].ravel(), after[name].ravel())[0, 1] < 1
