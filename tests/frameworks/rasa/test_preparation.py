"""The faster preparation gives what stock Rasa gives."""

import copy
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rasa.core.featurizers.single_state_featurizer import SingleStateFeaturizer
from rasa.core.featurizers.tracker_featurizers import MaxHistoryTrackerFeaturizer
from rasa.engine.storage.local_model_storage import LocalModelStorage
from rasa.engine.storage.resource import Resource
from rasa.nlu.featurizers.sparse_featurizer.count_vectors_featurizer import CountVectorsFeaturizer
from rasa.nlu.featurizers.sparse_featurizer.lexical_syntactic_featurizer import (
    LexicalSyntacticFeaturizer,
)
from rasa.nlu.tokenizers.whitespace_tokenizer import WhitespaceTokenizer
from rasa.shared.core.domain import Domain
from rasa.shared.core.generator import TrainingDataGenerator
from rasa.shared.core.training_data import structures
from rasa.shared.core.training_data.story_reader.yaml_story_reader import YAMLStoryReader
from rasa.shared.importers.importer import TrainingDataImporter
from rasa.shared.nlu.training_data.message import Message
from rasa.shared.nlu.training_data.training_data import TrainingData
from rasa.shared.utils import io
from rasa.shared.utils.validation import YamlValidationException

from hvd_rasa.frameworks.rasa.commands.patches import training_patches
from hvd_rasa.frameworks.rasa.preparation import ordering, stories
from hvd_rasa.util.patching import installed
from tests.frameworks.rasa.projects import add_examples, make_project


@pytest.fixture(scope="module")
def importer(tmp_path_factory):
    folder = make_project(tmp_path_factory.mktemp("project"), extra_data=["forms.yml"])
    add_examples(folder, "odd.yml", {"greet": ["ΟΔΟΣ 12 Straße oov", "hi hi hi", "é 😀 x"]})
    paths = [str(folder / name) for name in ("config.yml", "domain.yml", "data")]
    return lambda: TrainingDataImporter.load_from_config(*paths[:2], paths[2:])


def both_ways(function):
    with installed(training_patches()):
        ours = function()
    return ours, function()


def described(features):
    return [
        (each.type, each.attribute, each.features.dtype, each.features.toarray().tolist())
        for each in features
    ]


def featurised(importer, folder):
    data = importer().get_nlu_data()
    WhitespaceTokenizer(WhitespaceTokenizer.get_default_config()).process_training_data(data)
    context = type("Context", (), {"node_name": "features", "is_finetuning": False})
    for message in data.training_examples[::3]:
        for token in message.get("text_tokens", []):
            token.set("pos", "NOUN")
    for windows in ([["low", "BOS"], ["suffix2", "pos", "EOS", "pos"]], [["upper"], [], ["EOS"]]):
        config = {"alias": str(windows), "features": windows}
        lexical = LexicalSyntacticFeaturizer(
            config, LocalModelStorage(folder), Resource("words"), context
        )
        lexical.train(TrainingData(data.training_examples[:30]))
        lexical.process_training_data(data)
    for number, options in enumerate(
        [
            {"OOV_token": "oov", "max_features": 60, "max_ngram": 2},
            {"analyzer": "char_wb", "max_ngram": 3},
            {"analyzer": "char_wb", "max_ngram": 2, "min_df": 4},
            {"analyzer": "char", "max_ngram": 2, "use_shared_vocab": True},
        ]
    ):
        config = {**CountVectorsFeaturizer.get_default_config(), **options, "alias": str(number)}
        counts = CountVectorsFeaturizer(
            config, LocalModelStorage(folder), Resource("counts"), context
        )
        counts.train(data)
        counts.process_training_data(data)
    return data


def test_features_are_stocks(importer, tmp_path):
    def features():
        return [
            described(message.get_all_features(attribute))
            for message in featurised(importer, tmp_path).training_examples
            for attribute in ("text", "intent", "response")
        ]

    ours, stocks = both_ways(features)
    assert ours == stocks and any(stocks)


def test_trackers_and_their_states_are_stocks(importer, monkeypatch):
    def trackers():
        # Rasa sorts story steps by this counter as text, so their order changes at 100 and 1,000.
        monkeypatch.setattr(structures, "STEP_COUNT", 1)
        domain, graph = importer().get_domain(), importer().get_stories()
        found = TrainingDataGenerator(graph, domain, augmentation_factor=5).generate()
        featuriser = MaxHistoryTrackerFeaturizer(SingleStateFeaturizer(), max_history=4)
        plain = [tracker for tracker in found if not tracker.is_rule_tracker]
        states, labels, _ = featuriser.featurize_trackers(plain, domain, None)
        return (
            [
                (t.sender_id, t.past_states(domain), t.current_slot_values(), t.active_loop_name)
                for t in found
            ],
            io.deep_container_fingerprint(found),
            [
                [{name: described(x) for name, x in turn.items()} for turn in each]
                for each in states
            ],
            np.asarray(labels).tolist(),
        )

    ours, stocks = both_ways(trackers)
    assert ours == stocks and len(stocks[0]) > 40


DOMAIN = """
intents: [a, b]
entities: [city]
responses: {utter_x: [{text: x}], utter_y: [{text: y}]}
forms: {form: {required_slots: []}}
slots:
  city: {type: text, mappings: [{type: from_entity, entity: city}]}
  kind: {type: categorical, values: [p, q], initial_value: p, mappings: [{type: custom}]}
  quiet: {type: text, influence_conversation: false, mappings: [{type: custom}]}
"""
STEPS = [
    *({"intent": x} for x in "ab"),
    *({"action": x} for x in ("utter_x", "utter_y", "form", "restart", "reset_slots", "rewind")),
    *({"slot_was_set": [{name: x}]} for name in ("city", "kind", "quiet") for x in ("q", None)),
    *({"active_loop": x} for x in ("form", None)),
    {"intent": "a", "entities": [{"city": "Lyon"}]},
    {"user": "to [Graz](city)"},
    {"or": [{"intent": "a"}, {"intent": "b"}]},
    {"checkpoint": "here"},
]
BEGINNINGS = [
    [],
    [],
    [{"checkpoint": "here"}],
    [{"checkpoint": "here", "slot_was_set": [{"kind": "q"}]}],
]
STORY = st.tuples(
    st.sampled_from(BEGINNINGS), st.lists(st.sampled_from(STEPS), min_size=1, max_size=6)
)


@settings(max_examples=40)
@given(
    st.lists(STORY, min_size=2, max_size=4),
    st.lists(st.sampled_from(STEPS[:5] + STEPS[8:16]), max_size=4),
)
def test_any_stories_give_stocks_trackers(written, rule):
    def trackers():
        structures.STEP_COUNT = 1
        content = {
            "stories": [{"story": f"s{n}", "steps": a + b} for n, (a, b) in enumerate(written)],
            "rules": [{"rule": "r", "steps": [*rule, {"action": "utter_x"}]}],
        }
        steps = YAMLStoryReader(domain).read_from_parsed_yaml(copy.deepcopy(content))
        generator = TrainingDataGenerator(
            structures.StoryGraph(steps), domain, augmentation_factor=3
        )
        return [
            {
                **vars(x),
                "events": x.fingerprint(),
                "slots": x.current_slot_values(),
                "latest_message": x.latest_message.fingerprint(),
            }
            for x in generator.generate()
        ]

    domain = Domain.from_yaml(DOMAIN)
    with installed(ordering.patches()):
        stocks = trackers()
        with installed(stories.patches()):
            assert trackers() == stocks


@pytest.mark.parametrize("step", [{"action": ["a"]}, {"intent": "a", "entities": 3}])
def test_a_wrong_step_after_repeated_ones_is_still_refused(step):
    right = [{"intent": "a"}, {"action": "utter_x"}]
    content = {"rules": [{"rule": "r", "steps": x} for x in (right, right, [*right, step])]}
    with installed(training_patches()), pytest.raises(YamlValidationException):
        YAMLStoryReader().read_from_string(json.dumps(content), skip_validation=False)


def test_equal_states_share_their_features_whatever_their_order():
    featurizer = MaxHistoryTrackerFeaturizer(SingleStateFeaturizer())
    featurizer.prepare_for_featurization(Domain.from_yaml(DOMAIN))
    slots = [("city", (1.0,)), ("kind", (0.0, 1.0, 0.0))]
    with installed(stories.patches()):
        states = [{"slots": dict(slots)}, {"slots": dict(slots[::-1])}]
        ((first, second),) = featurizer._featurize_states([states], None)
    assert first["slots"][0] is second["slots"][0]


def test_only_messages_that_are_wholly_equal_are_dropped(importer):
    def texts():
        data = importer().get_nlu_data()
        plain = [
            Message({"text": x.get("text"), "intent": x.get("intent")}) for x in data.nlu_examples
        ]
        return [x.data for x in data.merge(data, TrainingData(plain)).nlu_examples]

    ours, stocks = both_ways(texts)
    assert ours == stocks and len(stocks) > len(importer().get_nlu_data().nlu_examples)


def test_a_parsed_file_can_be_changed_by_its_reader():
    with installed(training_patches()):
        io.read_yaml("a: [1]")["a"].append(2)
        assert io.read_yaml("a: [1]") == {"a": [1]}
