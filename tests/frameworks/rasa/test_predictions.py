"""The kernels predict what stock's TensorFlow does, for every option of Rasa's models."""

import pytest
from rasa.core.agent import Agent
from rasa.core.channels import UserMessage
from rasa.shared.core.events import ActionExecuted, UserUttered
from rasa.shared.core.trackers import DialogueStateTracker
from rasa.shared.importers.importer import TrainingDataImporter
from rasa.utils.tensorflow.models import RasaModel

from hvd_rasa.frameworks.rasa.commands import patches
from hvd_rasa.frameworks.rasa.preparation import loading
from hvd_rasa.kernels import compiler
from hvd_rasa.util.patching import Patch, installed
from tests.frameworks.rasa.in_process import train_here
from tests.frameworks.rasa.projects import assert_close, diet, make_project, selector, ted
from tests.frameworks.rasa.test_gradients import DATA, HIDDEN, MODELS, NARROW, TEXTS

pytestmark = pytest.mark.slow

UNLIKE_WIDTHS = {"featurizers": ["lexical", "vectors"]}
VECTORS = {"name": "components.HashedVectors", "alias": "vectors"}
ODD_TEXTS = ["", " ", "?!", "qqq", "/greet", "hello", "to Lyon " * 40]
# Each case is its data and its components. Stock traces each model, so CI runs only a few.
CASES = {
    "nlu": ("nlu", [diet(), selector(**TEXTS)]),
    "policies": ("end_to_end", [ted(**NARROW), ted(name="UnexpecTEDIntentPolicy")]),
    **{f"all of {name}": (name, [x for x, _ in some.values()]) for name, some in MODELS.items()},
    "more options": (
        "nlu",
        [
            diet(**UNLIKE_WIDTHS, ranking_length=3, renormalize_confidences=True),
            diet(split_entities_by_comma=False, ranking_length=0),
            diet(number_of_transformer_layers=0, entity_recognition=False),
            selector(**TEXTS, **HIDDEN),
            selector(retrieval_intent="faq", loss_type="margin"),
            ted(max_history=None, ranking_length=2, renormalize_confidences=True),
        ],
    ),
}


def trackers_in(folder, domain):
    """Each story as far as each of its actions."""
    importer = TrainingDataImporter.load_from_dict(
        domain_path=str(folder / "domain.yml"), training_data_paths=[str(folder / "data")]
    )
    for story in importer.get_stories().story_steps:
        events = [ActionExecuted("action_listen"), *story.explicit_events(domain)[1:]]
        for event in events:
            if isinstance(event, UserUttered):  # As when it is served, it has both.
                event.text = event.text or "a ticket to Lyon"
                event.intent = event.intent if event.intent_name else {"name": "greet"}
        for end in range(1, len(events) + 1):
            yield DialogueStateTracker.from_events("user", events[:end], domain.slots)


def parsed(runner, node, texts):
    inputs = {"__message__": list(map(UserMessage, texts)), "__tracker__": None}
    return [
        message.as_dict(only_output_properties=True) for message in runner.run(inputs, [node])[node]
    ]


def predicted(runner, node, tracker):
    found = runner.run({"__tracker__": tracker.copy()}, [node])[node]
    entities = [event.entities for event in found.optional_events]
    return [found.probabilities, found.is_end_to_end_prediction, found.action_metadata, entities]


def with_last_entities(stock, earlier, outputs):
    """Stock crashes as it joins the entities of a dialogue that has a text to those of none."""
    joined = stock(earlier, {name: outputs[name] for name in outputs if name.startswith("s")})
    return {**outputs, **{name: x for name, x in joined.items() if name.startswith("s")}}


def never(*args, **kwargs):
    raise AssertionError("it has traced a function")


@pytest.mark.parametrize(
    "case",
    [pytest.param(x, marks=[pytest.mark.thorough] * (x not in ("nlu", "policies"))) for x in CASES],
)
def test_predictions_are_stocks_and_nothing_is_traced(tmp_path, monkeypatch, case):
    monkeypatch.syspath_prepend(tmp_path)
    data, configs = CASES[case]
    configs = [{**x, "epochs": 60, "learning_rate": 0.01} for x in configs]
    # On whole dialogues, stock crashes when it predicts entities.
    configs = [{**x, "entity_recognition": False} if "featurizer" in x else x for x in configs]
    policies = [x for x in configs if "Policy" in x["name"]]
    components = [VECTORS] * (data == "nlu") + [x for x in configs if x not in policies]
    make_project(tmp_path, components, [*policies, {"name": "RulePolicy"}], DATA[data])
    compiler.load_all()
    archive = train_here(tmp_path)
    # Stock's own load takes long. `test_other_commands.py` compares with that.
    with installed([*loading.patches(), Patch(compiler, "are_compiled", lambda _: False)]):
        stock = Agent.load(archive).processor
    nlu = TrainingDataImporter.load_from_dict(
        training_data_paths=[str(tmp_path / "data")]
    ).get_nlu_data()
    texts = [*ODD_TEXTS, *(x.get("text") for x in nlu.nlu_examples if x.get("text"))]
    trackers = list(trackers_in(tmp_path, stock.domain))
    nodes = [
        name
        for name in stock.model_metadata.predict_schema.nodes
        if "TED" in name or "DIET" in name or "Selector" in name
    ]
    assert len(nodes) == len(configs)

    def results(runner, together):
        for node in nodes:
            if "TED" in node:
                yield [predicted(runner, node, tracker) for tracker in trackers]
            elif together:
                yield parsed(runner, node, texts)
            else:
                yield [parsed(runner, node, [text])[0] for text in texts]

    with installed([Patch(RasaModel, "_merge_batch_outputs", with_last_entities)]):
        expected = dict(zip(nodes, results(stock.graph_runner, together=False)))
    untraced = [Patch(RasaModel, "_rasa_predict", never), Patch(RasaModel, "train_step", never)]
    with installed([*patches.testing_patches(trains=False), *untraced]):
        ours = Agent.load(archive).processor.graph_runner
        for together in (False, True):
            assert_close(dict(zip(nodes, results(ours, together))), expected)
    # The models have learnt enough for the comparison to mean something.
    assert "'entity': " in repr(expected)
    assert data != "nlu" or "'group': " in repr(expected)
