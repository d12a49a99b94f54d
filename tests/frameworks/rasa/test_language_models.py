"""A small BERT on three ranks gives stock's features, and an SVM trains beside DIET."""

import itertools
import json
import re
import sys

import numpy as np
import pytest

from tests.frameworks.rasa.projects import add_examples, bare_diet, make_project, train
from tests.ranks import CHECKOUT, mpirun, run

pytestmark = pytest.mark.slow
# Rasa's extra, without what the environment has already.
PACKAGES = ["transformers==4.36.2", "tokenizers==0.15.2", "huggingface_hub==0.36.2"]
MAKE_BERT = """
import string, transformers
letters = list(string.ascii_lowercase)
words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *letters, *("##" + x for x in letters)]
open("vocab.txt", "w").write("\\n".join(words))
transformers.BertTokenizer("vocab.txt").save_pretrained("bert")
sizes = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8)
for folder in ("bert", "another"):
    model = transformers.TFBertModel(transformers.BertConfig(200, **sizes))
    model(model.dummy_inputs)
    model.save_pretrained(folder)
"""
# Rank 0 ends no batch until another rank has delivered one, as with a model that is slow.
SPY = """
import os, time
import numpy as np
from hvd_rasa.cluster.control.remote_calls import rank0_server
from rasa.engine.storage.resource import Resource
from rasa.shared.nlu.training_data.training_data import TrainingData
from rasa.engine.recipes.default_recipe import DefaultV1Recipe as Recipe
from rasa.nlu.featurizers.dense_featurizer.lm_featurizer import LanguageModelFeaturizer as Model
from rasa.nlu.extractors.entity_synonyms import EntitySynonymMapper

@Recipe.register(Recipe.ComponentType.ENTITY_EXTRACTOR, is_trainable=True)
class Spy(EntitySynonymMapper):
    def train(self, training_data: TrainingData) -> Resource:
        rows = [x.features for each in training_data.training_examples for x in each.features]
        np.save(os.environ["FEATURES"], np.concatenate([x for x in rows if type(x) is np.ndarray]))
        return self._resource

def slowly(model, *batch, compute=Model._compute_batch_sequence_features):
    maps = rank0_server().maps
    while os.environ.get("WAIT_FOR_HELP") and not any(x.results for x in maps.values()):
        time.sleep(0.1)
    return compute(model, *batch)
Model._compute_batch_sequence_features = slowly
"""


def test_features_are_stocks_and_encoded_again_only_for_new_texts_or_another_model(tmp_path):
    packages, folder = tmp_path / "packages", make_project(tmp_path / "project")
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-compile",
        "--target",
        packages,
    ]
    run([*pip, *PACKAGES]).succeeded()
    settings = {"PYTHONPATH": f"{CHECKOUT}:{CHECKOUT}/tests/start_up:{packages}"}
    run([sys.executable, "-c", MAKE_BERT], folder, **settings).succeeded()
    (folder / "spy.py").write_text(SPY)
    bert = {"name": "LanguageModelFeaturizer", "model_name": "bert", "model_weights": "bert"}
    pipeline = [{"name": "WhitespaceTokenizer"}, bert, {"name": "spy.Spy"}]
    svm = {"name": "SklearnIntentClassifier", "C": [1], "max_cross_validation_folds": 2}
    config = {"recipe": "default.v1", "assistant_id": "test", "language": "en"}
    words = itertools.product(["alpha", "be", "gammadeltaepsilon" * 2], repeat=5)
    add_examples(folder, "many.yml", {"greet": list(map(" ".join, words))})

    def features(launcher, name, more=(), **variables):
        (folder / "config.yml").write_text(json.dumps({**config, "pipeline": [*pipeline, *more]}))
        done = train(launcher, folder, name, "nlu", FEATURES=name, **settings, **variables)
        return done.output, np.load(folder / f"{name}.npy")

    output, _ = features(
        mpirun(3), "first", [svm, bare_diet()], WAIT_FOR_HELP=1, HVD_RASA_PLACEMENT="auto"
    )
    (count,) = re.findall(r"encodes (\d+) texts of \1", output)
    assert "SklearnIntentClassifier3 trains on rank 0, beside others" in output
    assert re.search("DIETClassifier4 trains on ranks? [12]", output)

    add_examples(folder, "new.yml", {"goodbye": ["a new text"]})
    output, before = features(["env", "HVD_RASA=1"], "second")
    assert f"encodes 1 text of {int(count) + 1}" in output

    (folder / "another/tf_model.h5").replace(folder / "bert/tf_model.h5")
    _, ours = features(["env", "HVD_RASA=1"], "second")
    assert not np.allclose(ours, before)
    _, stocks = features([], "stock", RASA_MAX_CACHE_SIZE=0)
    np.testing.assert_allclose(ours, stocks, rtol=0, atol=1e-5)
