"""Configs on which stock Rasa crashes are trained, or refused by name before any training."""

import asyncio
import json

import pytest
import yaml
from rasa.core.agent import Agent
from rasa.engine.exceptions import GraphComponentException

from hvd_rasa.errors import HvdRasaError
from hvd_rasa.frameworks.rasa.commands.training import readable
from hvd_rasa.frameworks.rasa.graph.runner import on_this_rank
from tests.frameworks.rasa.in_process import text_in, train_here
from tests.frameworks.rasa.projects import (
    add_examples,
    diet,
    make_project,
    selector,
    ted,
    updates_in,
)

pytestmark = pytest.mark.slow

TOKENS = {"name": "WhitespaceTokenizer"}
BY_TOKEN = {"name": "LexicalSyntacticFeaturizer"}
COUNTS = {"name": "CountVectorsFeaturizer"}
LISTENS = [{"user": "hi you"}, {"action": "utter_greet"}, {"user": "bye"}, {"bot": "Farewell."}]
SPEAKS = [{"intent": "greet"}, {"bot": "Well?"}, {"intent": "deny"}, {"action": "utter_goodbye"}]
# The pipeline after the tokenizer, the policies, and the component and setting to blame.
REFUSED = [
    ([BY_TOKEN, diet()], [], "DIETClassifier2 .* sentence features.*`pipeline`"),
    ([BY_TOKEN, diet(intent_classification=False)], [], "DIETClassifier2 .* sentence features"),
    ([BY_TOKEN, selector()], [], "ResponseSelector2 .* sentence features"),
    ([BY_TOKEN], [ted()], "TEDPolicy0 .* sentence features"),
    ([COUNTS, selector(use_text_as_label=True)], [], "ResponseSelector2 .*`use_text_as_label"),
    ([COUNTS], [ted(featurizers=["none"])], "TEDPolicy0 .*`featurizers`"),
    ([{**COUNTS, "min_df": 500}], [], "CountVectorsFeaturizer1 .*`min_df`"),
    ([COUNTS, diet(share_hidden_layers=True)], [], "DIETClassifier2 .*`share_hidden_layers`"),
    ([COUNTS, diet(number_of_attention_heads=5)], [], "DIETClassifier2 .*`transformer_size`"),
    (
        [COUNTS, diet(), selector(evaluate_on_number_of_examples=500)],
        [],
        "ResponseSelector3 .*`evaluate_on_number_of_examples`",
    ),
    (
        [COUNTS, diet(intent_classification=False, entity_recognition=False)],
        [],
        "DIETClassifier2 .*`intent_classification`",
    ),
]


def project(folder, pipeline, policies, steps):
    make_project(folder, policies=policies)
    config = json.loads((folder / "config.yml").read_text())
    (folder / "config.yml").write_text(json.dumps({**config, "pipeline": [TOKENS, *pipeline]}))
    stories = {"version": "3.1", "stories": [{"story": "the only one", "steps": steps}]}
    (folder / "data/stories.yml").write_text(yaml.safe_dump(stories))
    return folder


def replies(archive, text):
    return [reply["text"] for reply in asyncio.run(Agent.load(archive).handle_text(text))]


@pytest.mark.parametrize("pipeline, policies, message", REFUSED, ids=[x[2] for x in REFUSED])
def test_refused_before_any_training(tmp_path, pipeline, policies, message):
    project(tmp_path, pipeline, policies, LISTENS)
    untrained = on_this_rank(train=lambda fits: pytest.fail("a model was trained"))
    with untrained, pytest.raises(HvdRasaError, match=f"^{message}"):
        train_here(tmp_path)


def test_a_message_of_60000_words_is_refused_by_file_and_line(tmp_path):
    project(tmp_path, [COUNTS, diet()], [], SPEAKS)
    add_examples(tmp_path, "long.yml", {"greet": ["hello there " * 30_000]})
    untrained = on_this_rank(train=lambda fits: pytest.fail("a model was trained"))
    with untrained, pytest.raises(GraphComponentException) as caught:
        train_here(tmp_path)
    assert "(60,000 tokens, data/long.yml:5) is over the limit of 10,000" in readable(caught.value)


@pytest.fixture(scope="module")
def without_nlu_data(tmp_path_factory):
    """Stock is tried first, and leaves in the cache what it got through."""
    policies = [ted(epochs=30, learning_rate=0.003)]
    folder = project(tmp_path_factory.mktemp("no_nlu"), [COUNTS], policies, LISTENS)
    (folder / "data/nlu.yml").unlink()
    with pytest.raises(GraphComponentException):
        train_here(folder, stock=True)
    return train_here(folder)


@pytest.fixture(scope="module")
def with_a_bots_text(tmp_path_factory):
    """It is trained with `--force`, and its classifier stops before the first validation."""
    never_validated = {"checkpoint_model": True, "evaluate_on_number_of_examples": 8}
    classifier = diet(entity_recognition=False, number_of_transformer_layers=0, **never_validated)
    policies = [ted(name="UnexpecTEDIntentPolicy", tolerance=0), {"name": "MemoizationPolicy"}]
    folder = project(tmp_path_factory.mktemp("bot"), [COUNTS, classifier], policies, SPEAKS)
    return train_here(folder, force_training=True)


def test_end_to_end_stories_need_no_nlu_data(without_nlu_data):
    assert updates_in(without_nlu_data)["train_TEDPolicy0"] > 0
    words = text_in(without_nlu_data, "train_CountVectorsFeaturizer1/vocabularies.json")
    assert json.loads(words)["intent"]


def test_unexpected_intents_are_learnt_beside_a_bots_text(with_a_bots_text):
    trained = {*updates_in(with_a_bots_text)}
    assert trained == {"train_DIETClassifier2", "train_UnexpecTEDIntentPolicy0"}


@pytest.mark.thorough
def test_stock_serves_both(without_nlu_data, with_a_bots_text):
    assert replies(without_nlu_data, "hi you") == ["Hello. Where would you like to go?"]
    assert replies(with_a_bots_text, "/greet") == ["Well?"]


@pytest.mark.thorough
def test_fine_tuning_a_policy_on_new_words_is_refused(without_nlu_data):
    folder = without_nlu_data.parents[1]
    stories = folder / "data/stories.yml"
    stories.write_text(stories.read_text().replace("hi you", "hi you and some new words"))
    with pytest.raises(HvdRasaError, match="^TEDPolicy0 .*`text`.*`--finetune`"):
        train_here(folder, "tuned", model_to_finetune=without_nlu_data)


def test_any_other_crash_is_headed_by_its_component(tmp_path):
    project(tmp_path, [COUNTS, diet(hidden_layers_sizes={"text": 5})], [], SPEAKS)
    with pytest.raises(GraphComponentException) as caught:
        train_here(tmp_path)
    assert readable(caught.value).startswith("DIETClassifier2 failed with TypeError:\nTraceback")
