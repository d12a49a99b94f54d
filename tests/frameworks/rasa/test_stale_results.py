"""After any edit of what training reads, a run with the cache gives what a run without it gives.

In place of its weights, each model here saves a digest of all that it would be trained on.
"""

import hashlib
import importlib
import json
import os
import random
import shutil
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import yaml

from hvd_rasa.cluster.job import current_job
from hvd_rasa.frameworks.rasa.graph.runner import on_this_rank
from hvd_rasa.settings import read_settings
from hvd_rasa.util.patching import attach, replaced
from tests.frameworks.rasa.in_process import train_here
from tests.frameworks.rasa.projects import EXTRAS, bare_diet, make_project, ted

pytestmark = pytest.mark.slow
MODULES = ("readers", "helpers", "imported_late")
FILES = {
    "outside/file": "1",
    "outside/at import": "one",
    "outside/listed/first": "",
    "outside/model/weights": "1",
    "outside/table": "Lyon\n",
    "helpers.py": "def number():\n    return 1\n",
    "imported_late.py": "NUMBER = 1\n",
    "held.yml": "nlu:\n- intent: greet\n  examples:\n  - text: hi ${HELD}\n",
    "data/table.json": '{"rasa_nlu_data": {"lookup_tables": '
    '[{"name": "city", "elements": "outside/table"}]}}',
    "data/brand.yml": "nlu:\n- intent: greet\n  examples:\n  - text: hello ${BRAND}\n",
}


def pretend_to_train(fits):
    for fit in fits:
        digest = hashlib.md5(repr(fit.model.config).encode())
        for data in filter(None, (fit.task.training, fit.task.validation)):
            numbers = np.arange(data.examples.count)
            for array in data.examples.collate(numbers, numbers):
                digest.update(repr(array.shape).encode() + array.tobytes())
        attach(fit.model, "save", lambda path, x=digest: Path(path).write_text(x.hexdigest()))


def trained(folder, **variables):
    """The components' files. The project's modules are imported again, as by a new process."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.syspath_prepend(folder)
        patch.setattr(sys, "dont_write_bytecode", True)
        for name, value in variables.items():
            patch.setenv(name, value)
        for name in MODULES:
            sys.modules.pop(name, None)
        importlib.invalidate_caches()
        settings = replaced(current_job(), "settings", read_settings())
        with settings, on_this_rank(train=pretend_to_train):
            archive = train_here(folder)
    with tarfile.open(archive) as tar:
        members = [x for x in tar if x.isfile() and x.name.startswith("components/")]
        return {x.name: tar.extractfile(x).read() for x in members}


def in_yaml(name):
    def decorate(change):
        def edit(draw):
            content = yaml.safe_load(Path(name).read_text())
            change(content, draw)
            Path(name).write_text(yaml.safe_dump(content))

        edit.__name__ = change.__name__
        return edit

    return decorate


def in_text(name, before, after):
    """Any number takes the place of {} in `after`."""

    def edit(draw):
        text = Path(name).read_text()
        assert before in text
        Path(name).write_text(text.replace(before, after.format(draw.randint(3, 9)), 1))

    edit.__name__ = f"{before!r} in {name}"
    return edit


def variable(name):
    def edit(draw):
        os.environ[name] = str(draw.randint(2, 3))

    edit.__name__ = name
    return edit


@in_yaml("data/nlu.yml")
def order_of_examples(content, draw):
    intent = draw.choice(content["nlu"])
    intent["examples"] = "".join(intent["examples"].splitlines(True)[::-1])


def added_action(name):
    @in_yaml("data/stories.yml")
    def add(content, draw):
        draw.choice(content["stories"])["steps"].insert(2, {"action": name})

    add.__name__ = name
    return add


@in_yaml("data/stories.yml")
def order_of_stories(content, draw):
    content["stories"].reverse()


@in_yaml("data/stories.yml")
def removed_role(content, draw):
    (story,) = (x for x in content["stories"] if x["story"] == "role")
    del story["steps"][0]["entities"][0]["role"]


@in_yaml("domain.yml")
def ignored_entities(content, draw):
    rule = draw.choice([{"use_entities": []}, {"ignore_entities": ["city"]}])
    content["intents"] = [{x: rule} if x == "affirm" else x for x in content["intents"]]


@in_yaml("config.yml")
def option_of_a_model(content, draw):
    draw.choice([content["pipeline"][-1], content["policies"][0]])["drop_rate"] = draw.random()


def file_in_a_folder(draw):
    Path("outside/listed/second").touch()


EDITS = [
    order_of_examples,
    order_of_stories,
    added_action("action_session_start"),
    added_action("action_unlikely_intent"),
    removed_role,
    ignored_entities,
    option_of_a_model,
    file_in_a_folder,
    *map(variable, ["BRAND", "A_NUMBER", "HELD", "HVD_RASA_MAX_TOKENS"]),
    in_text("outside/file", "1", "{}"),
    in_text("outside/at import", "one", "one {}"),
    in_text("outside/model/weights", "1", "1{}"),
    in_text("outside/table", "Lyon", "Milan\n{}"),
    in_text("helpers.py", "1", "{}"),
    in_text("imported_late.py", "1", "{}"),
    in_text("held.yml", "hi", "hello there {}"),
    in_text("readers.py", '"a"', '"a", "{}"'),
    in_text("readers.py", "return 1", "return {}"),
    in_text("readers.py", "[-2:]", "[-{}:]"),
]


@pytest.fixture
def project(tmp_path, monkeypatch):
    reader = {"name": "readers.Reader", "folder": "outside/model"}
    memory = {"name": "MemoizationPolicy", "featurizer": [{"name": "readers.ShortHistory"}]}
    make_project(tmp_path, policies=[ted(), memory])
    config = json.loads((tmp_path / "config.yml").read_text())
    names = ("WhitespaceTokenizer", "RegexFeaturizer", "CountVectorsFeaturizer")
    config["pipeline"] = [*({"name": x} for x in names), reader, bare_diet()]
    (tmp_path / "config.yml").write_text(json.dumps(config))
    shutil.copy(EXTRAS / "readers.py", tmp_path)
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    current_job()  # The process's job must not begin with these settings.
    variables = {"BRAND": "hi", "A_NUMBER": "1", "HELD": "hi", "HVD_RASA_MAX_TOKENS": "50"}
    for name, value in {**variables, "HVD_RASA_VALIDATION_FILE": "held.yml"}.items():
        monkeypatch.setenv(name, value)

    @in_yaml("domain.yml")
    def add_slot(content, draw):
        content["slots"]["wide"] = {"type": "readers.WideSlot", "mappings": [{"type": "custom"}]}

    @in_yaml("data/stories.yml")
    def add_story(content, draw):
        city = [{"city": "Lyon", "role": "origin"}]
        steps = [{"intent": "deny", "entities": city}, {"action": "utter_goodbye"}]
        steps += [{"intent": "affirm", "entities": [{"city": "Graz"}]}, {"action": "utter_greet"}]
        content["stories"].insert(1, {"story": "other", "steps": steps[2:]})
        content["stories"].insert(3, {"story": "role", "steps": steps[:2]})

    add_slot(None), add_story(None)
    return tmp_path


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(x, marks=pytest.mark.thorough) for x in (1, 2))]
)
def test_after_any_edit_a_warm_run_equals_a_cold_one(project, seed):
    draw, before = random.Random(seed), trained(project)
    for edit in draw.sample(EDITS, len(EDITS)):
        edit(draw)
        cold = trained(project, RASA_MAX_CACHE_SIZE="0")
        assert cold != before, f"{edit.__name__} changes nothing, and so tests nothing"
        before = trained(project)
        assert [x for x in {*cold, *before} if cold.get(x) != before.get(x)] == [], edit.__name__


def test_the_log_says_why_each_model_trains_again(project, capfd):
    def reasons():
        trained(project)
        lines = capfd.readouterr().err.splitlines()
        return sorted(x.partition(": ")[2] for x in lines if "trains again" in x)

    draw = random.Random(0)
    assert reasons() == reasons() == []
    ignored_entities(draw), in_text("outside/file", "1", "2")(draw)
    assert reasons() == [
        "DIETClassifier4 trains again, since outside/file changed",
        "TEDPolicy0 trains again, since the domain changed",
    ]
    order_of_examples(draw), in_text("config.yml", '"max_history": 5', '"max_history": 4')(draw)
    assert reasons() == [
        "DIETClassifier4 trains again, since the NLU data changed",
        "TEDPolicy0 trains again, since its config changed",
    ]
