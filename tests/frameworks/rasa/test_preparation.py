"""The faster preparation gives what stock Rasa gives."""

import numpy as np
import pytest
from rasa.core.featurizers.single_state_featurizer import SingleStateFeaturizer
from rasa.core.featurizers.tracker_featurizers import MaxHistoryTrackerFeaturizer
from rasa.engine.storage.local_model_storage import LocalModelStorage
from rasa.engine.storage.resource import Resource
from rasa.nlu.featurizers.sparse_featurizer.count_vectors_featurizer import CountVectorsFeaturizer
from rasa.nlu.featurizers.sparse_featurizer.lexical_syntactic_featurizer import (
    LexicalSyntacticFeaturizer,
)
from rasa.nlu.tokenizers.whitespace_tokenizer import WhitespaceTokenizer
from rasa.shared.core.generator import TrainingDataGenerator
from rasa.shared.core.training_data import structures
from rasa.shared.importers.importer import TrainingDataImporter
from rasa.shared.nlu.training_data.message import Message
from rasa.shared.nlu.training_data.training_data import TrainingData
from rasa.shared.utils import io

from hvd_rasa.frameworks.rasa.patches import training_patches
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
        domain, stories = importer().get_domain(), importer().get_stories()
        found = TrainingDataGenerator(stories, domain, augmentation_factor=5).generate()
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
