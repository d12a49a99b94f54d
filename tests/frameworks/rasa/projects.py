"""Makes Rasa projects from the bundled assistant, and reads their models."""

import json
import shutil
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import yaml

from tests.ranks import CHECKOUT, run

EXTRAS = Path(__file__).parent / "project"
FEATURISERS = [
    {"name": "WhitespaceTokenizer"},
    {"name": "LexicalSyntacticFeaturizer", "alias": "lexical"},
    {"name": "CountVectorsFeaturizer"},
    {"name": "CountVectorsFeaturizer", "analyzer": "char_wb", "min_ngram": 1, "max_ngram": 4},
]
SMALL = {"epochs": 2, "batch_size": [8, 16], "random_seed": 7, "constrain_similarities": True}


def diet(**options):
    sizes = {"transformer_size": 32, "number_of_transformer_layers": 1}
    return {"name": "DIETClassifier", **SMALL, **sizes, **options}


def bare_diet(**options):
    """For tests in which the layers do not matter. A subclass's are traced thrice, by AutoGraph."""
    return diet(**{"number_of_transformer_layers": 0, "entity_recognition": False, **options})


def selector(**options):
    return {
        "name": "ResponseSelector",
        **SMALL,
        "dense_dimension": {"text": 96, "label": 96},
        **options,
    }


def ted(**options):
    return {"name": "TEDPolicy", **SMALL, "max_history": 5, **options}


def make_project(folder, components=(), policies=(), extra_data=()):
    junk = shutil.ignore_patterns("models", ".rasa")
    shutil.copytree(CHECKOUT / "examples/assistant", folder, dirs_exist_ok=True, ignore=junk)
    shutil.copy(EXTRAS / "components.py", folder)
    for name in extra_data:
        shutil.copy(EXTRAS / name, folder / "data")
    config = {"recipe": "default.v1", "assistant_id": "test", "language": "en"}
    config.update(pipeline=[*FEATURISERS, *components], policies=list(policies))
    (folder / "config.yml").write_text(json.dumps(config))
    if "forms.yml" in extra_data:
        domain = yaml.safe_load((folder / "domain.yml").read_text())
        choice = {"type": "categorical", "values": ["first", "second"]}
        domain["slots"]["class"] = {**choice, "mappings": [{"type": "custom"}]}
        domain["forms"] = {"trip_form": {"required_slots": ["class"]}}
        (folder / "domain.yml").write_text(yaml.safe_dump(domain))
    return folder


def add_examples(folder, name, by_intent):
    lines = ['version: "3.1"', "nlu:"]
    for intent, texts in by_intent.items():
        lines += [f"- intent: {intent}", "  examples: |", *(f"    - {text}" for text in texts)]
    (folder / "data" / name).write_text("\n".join(lines) + "\n")


def weights_in(archive):
    """Every saved tensor, by component and name."""
    import tensorflow as tf

    found = {}
    with tempfile.TemporaryDirectory() as folder:
        with tarfile.open(archive) as tar:
            tar.extractall(folder)
        for index in Path(folder).glob("components/*/*.tf_model.index"):
            reader = tf.train.load_checkpoint(str(index)[: -len(".index")])
            names = [
                name for name in reader.get_variable_to_shape_map() if "VARIABLE_VALUE" in name
            ]
            found[index.parent.name] = {name: reader.get_tensor(name) for name in names}
    return found


def assert_same_up_to_rounding(archive, other):
    """Adam moves a weight by a whole step even if its gradient is only a rounding error."""
    expected, found = weights_in(archive), weights_in(other)
    assert found.keys() == expected.keys() and expected
    for component, tensors in expected.items():
        assert found[component].keys() == tensors.keys()
        for name in (name for name in tensors if "_tf_layers" in name or "optimizer" in name):
            assert np.quantile(np.abs(found[component][name] - tensors[name]), 0.9) < 1e-5, name


def updates_in(archive):
    key = "model/optimizer/_iterations/.ATTRIBUTES/VARIABLE_VALUE"
    return {name: int(tensors[key]) for name, tensors in weights_in(archive).items()}


def assert_close(found, expected, path=()):
    """Of nested lists and dictionaries, in which numbers may differ by 1e-4."""
    if isinstance(expected, (list, tuple)):
        found, expected = dict(enumerate(found)), dict(enumerate(expected))
    if isinstance(expected, dict):
        assert found.keys() == expected.keys(), (path, found, expected)
        for key in expected:
            assert_close(found[key], expected[key], (*path, key))
    elif isinstance(expected, float):
        assert abs(found - expected) < 1e-4, (path, found, expected)
    else:
        assert found == expected, (path, found, expected)


def rasa(launcher, folder, *arguments, **settings):
    return run([*launcher, "rasa", *arguments], cwd=folder, **settings)


def train(launcher, folder, name, *arguments, **settings):
    """Returns the run, whose model is `folder/models/name.tar.gz`."""
    arguments = ("train", *arguments, "--fixed-model-name", name)
    done = rasa(launcher, folder, *arguments, **settings).succeeded()
    done.archive = folder / "models" / f"{name}.tar.gz"
    return done
