"""What the cache spares, and how jobs share it. `test_stale_results.py` has what it must not."""

import fcntl
import json
import os
import sys
import threading
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from rasa.core.agent import Agent
from rasa.shared.utils import io
from rasa.utils.tensorflow.models import RasaModel

from hvd_rasa.frameworks.rasa.cache.entries import SharedCache
from hvd_rasa.frameworks.rasa.fit.resume import identity_of
from hvd_rasa.frameworks.rasa.graph import placement
from hvd_rasa.frameworks.rasa.graph.runner import on_this_rank
from hvd_rasa.frameworks.rasa.preparation import loading, reading
from hvd_rasa.snapshots.store import Snapshot, Store
from hvd_rasa.util.patching import Patch, installed
from tests.frameworks.rasa.in_process import text_in, train_here
from tests.frameworks.rasa.projects import (
    add_examples,
    diet,
    make_project,
    selector,
    ted,
    weights_in,
)
from tests.ranks import run

pytestmark = pytest.mark.slow
BOTH = ["DIETClassifier4", "ResponseSelector5"]
REPLIES = "responses:\n  utter_small/a: [{text: First reply}]\n  utter_small/b: [{text: Second}]\n"


def trained_in(folder, name, **options):
    names = []

    def note(stock, task, *arguments):
        names.append(task.name)
        stock(task, *arguments)

    with installed([Patch(placement, "train", note)]):
        return train_here(folder, name, **options), sorted(names)


def edit(path, before, after):
    assert before in path.read_text()
    path.write_text(path.read_text().replace(before, after))


def assert_same(ours, theirs):
    assert ours.keys() == theirs.keys() and ours
    for name, tensors in ours.items():
        assert tensors.keys() == theirs[name].keys()
        assert all(np.array_equal(tensors[key], theirs[name][key]) for key in tensors)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    # With no seed, equal weights can only have come from the cache.
    components = [
        diet(epochs=1, random_seed=None),
        selector(epochs=1, random_seed=None, retrieval_intent="small"),
    ]
    folder = make_project(
        tmp_path_factory.mktemp("project"), components, [{"name": "MemoizationPolicy"}]
    )
    add_examples(folder, "small.yml", {"small/a": ["one a", "two a"], "small/b": ["b", "b too"]})
    (folder / "data/replies.yml").write_text(REPLIES)
    return folder, train_here(folder, "first")


def test_only_an_edit_to_what_a_model_learns_trains_it_again(project):
    folder, first = project
    edit(folder / "data/replies.yml", "First reply", "A wholly new answer")
    steps = "[{intent: goodbye}, {intent: greet}, {action: action_restart}]"
    (folder / "data/more.yml").write_text(f"stories: [{{story: more, steps: {steps}}}]")
    second, trained = trained_in(folder, "second")
    assert trained == []
    assert_same(weights_in(second), weights_in(first))
    assert "wholly new" in text_in(
        second, "train_ResponseSelector5/ResponseSelector.responses.json"
    )

    edit(folder / "config.yml", '"transformer_size": 32', '"transformer_size": 16')
    assert trained_in(folder, "narrower")[1] == BOTH[:1]
    edit(folder / "data/small.yml", "- two a", "- a two")
    assert trained_in(folder, "reworded")[1] == BOTH
    assert trained_in(folder, "forced", force_training=True)[1] == BOTH


def test_nothing_depends_on_the_hash_seed(tmp_path):
    rules = {"name": "RulePolicy", "check_for_contradictions": False}
    policies = [ted(), ted(name="UnexpecTEDIntentPolicy"), rules]
    extra = ["unordered.yml", "forms.yml", "groups.yml", "end_to_end.yml"]
    make_project(tmp_path, [diet(), selector()], policies, extra)
    found = []
    for seed in (1, 2):
        command = [sys.executable, Path(__file__).with_name("fingerprints.py"), "found.json"]
        run(command, cwd=tmp_path, PYTHONHASHSEED=seed, RASA_MAX_CACHE_SIZE=0).succeeded()
        found.append(json.loads((tmp_path / "found.json").read_text()))
    assert {"story_graph_provider", "end_to_end_features_provider", "TEDPolicy0"} < {*found[0]}
    assert found[0] == found[1]


def test_a_stopped_run_with_force_is_not_undone_by_the_cache(project, capfd):
    def stop(fits):
        raise SystemExit

    folder = project[0]
    train_here(folder)
    with on_this_rank(train=stop), pytest.raises(SystemExit):
        train_here(folder, force_training=True)
    assert trained_in(folder, "resumed")[1] == BOTH
    assert capfd.readouterr().err.count("since the last run with --force did not finish it") == 2
    assert trained_in(folder, "again")[1] == []


def test_no_entry_of_stocks_is_used(tmp_path):
    """Stock's key for these stories is the same with and without the role."""
    make_project(tmp_path, policies=[{"name": "MemoizationPolicy"}])
    steps = "[{intent: deny, entities: [{city: Lyon, role: origin}]}, {action: utter_greet}]"
    (tmp_path / "data/more.yml").write_text(f"stories: [{{story: more, steps: {steps}}}]")
    path = "train_MemoizationPolicy0/memorized_turns.json"
    with_role = text_in(train_here(tmp_path, stock=True), path)
    edit(tmp_path / "data/more.yml", ", role: origin", "")
    assert text_in(train_here(tmp_path), path) != with_role


def test_a_full_cache_leaves_other_files_alone(tmp_path, monkeypatch, capfd):
    (tmp_path / "cache/results").mkdir(parents=True)
    (tmp_path / "cache/results/march.csv").write_bytes(bytes(2 << 20))
    monkeypatch.setenv("RASA_CACHE_DIRECTORY", str(tmp_path / "cache"))
    monkeypatch.setenv("RASA_MAX_CACHE_SIZE", "1")
    assert train_here(make_project(tmp_path / "project")).exists()
    assert (tmp_path / "cache/results/march.csv").stat().st_size == 2 << 20
    assert capfd.readouterr().err.count("nothing more is cached") == 1


def test_jobs_that_start_together_share_a_fresh_cache(tmp_path, monkeypatch):
    def use_cache(number):
        together.wait()
        SharedCache().cache_output(str(number), None, "made", None)

    together = threading.Barrier(6)
    with ThreadPoolExecutor(together.parties) as pool:
        for trial in range(3):
            (tmp_path / str(trial)).mkdir()
            monkeypatch.chdir(tmp_path / str(trial))
            list(pool.map(use_cache, range(6)))
            assert all(SharedCache().get_cached_output_fingerprint(x) for x in "012345")


def test_the_config_is_not_read_while_another_job_rewrites_it(tmp_path, monkeypatch):
    monkeypatch.chdir(make_project(tmp_path))
    whole, other_job = Path("config.yml").read_text(), os.open(".", os.O_RDONLY)
    fcntl.flock(other_job, fcntl.LOCK_EX)
    Path("config.yml").write_text("")
    with installed(reading.patches()), ThreadPoolExecutor(1) as pool:
        read = pool.submit(io.read_config_file, "config.yml")
        futures.wait([read], timeout=0.2)
        Path("config.yml").write_text(whole)
        os.close(other_job)
        assert read.result() == json.loads(whole)


def test_a_snapshot_is_not_resumed_after_a_change_to_the_config(tmp_path):
    def finds_a_snapshot(**settings):
        def stop(fits):
            store = Store(tmp_path / "snapshots", "model", identity_of(fits[0]))
            found = store.latest()
            store.save(Snapshot(0, 1, {}, {}))
            store.close(succeeded=False)
            raise SystemExit(found is not None)

        make_project(tmp_path, [diet(**settings)])
        with on_this_rank(train=stop), pytest.raises(SystemExit) as stopped:
            train_here(tmp_path)
        return stopped.value.code

    assert [finds_a_snapshot(), finds_a_snapshot()] == [False, True]
    assert not finds_a_snapshot(drop_rate=0.4)
    assert not finds_a_snapshot(dense_dimension={"text": 24})


@pytest.mark.thorough
def test_a_model_loads_with_stocks_weights(project):
    """Adam's moments are read only for fine-tuning."""

    def loaded(patches):
        found = {}

        def note(stock, kind, *arguments, **options):
            model = stock(kind, *arguments, **options)
            found[kind] = {place: x.numpy() for place, x in enumerate(model.variables)}
            return model

        with installed([*patches, Patch(RasaModel, "load", note)]):
            Agent.load(project[1])
        return found

    assert_same(loaded(loading.patches()), loaded([]))
