"""An update on 1, 2 and 3 ranks equals stock's `train_step` on the whole batch, for every option.

With dropout on, the number of ranks, the memory budget and the engine do not change it either.
"""

import json
from pathlib import Path

import pytest

from tests.frameworks.rasa.projects import FEATURISERS, diet, make_project, selector, ted
from tests.ranks import run_script

pytestmark = pytest.mark.slow

WHOLE_DIALOGUES = [
    {
        "name": "FullDialogueTrackerFeaturizer",
        "state_featurizer": [{"name": "SingleStateFeaturizer"}],
    }
]
RELATIVE = {"use_key_relative_attention": True, "use_value_relative_attention": True}
TEXTS = {"use_text_as_label": True, "number_of_transformer_layers": 1, "transformer_size": 16}
HIDDEN = {"hidden_layers_sizes": {"text": [24, 18], "label": [24, 18]}}
NARROW = {
    "transformer_size": {"text": 24, "action_text": 16, "label_action_text": 16, "dialogue": 20}
}
# By project: each model's description, its config, and the engines beside `native` that CI runs.
MODELS = {
    "nlu": {
        "DIET with roles, groups, dense features and the masked language model": (
            diet(use_masked_language_model=True, scale_loss=True, transformer_size=40),
            ["graph", "own"],
        ),
        "DIET": (diet(constrain_similarities=False), ["xla"]),
        "DIET with relative attention, its dropout and the margin loss": (
            diet(
                **RELATIVE,
                max_relative_position=2,
                drop_rate_attention=0.2,
                loss_type="margin",
                BILOU_flag=False,
            ),
            ["own"],  # It has some of its weights before it is built.
        ),
        "DIET with two dense unidirectional layers and no entities": (
            diet(
                **RELATIVE,
                unidirectional_encoder=True,
                number_of_transformer_layers=2,
                connection_density=1.0,
                entity_recognition=False,
                loss_type="margin",
                use_maximum_negative_similarity=False,
            ),
            [],
        ),
        "DIET on tokens and sentences of unlike widths, with hidden layers": (
            diet(**HIDDEN, featurizers=["lexical", "vectors"], number_of_transformer_layers=0),
            [],
        ),
        "DIET for entities alone": (
            diet(intent_classification=False, use_sparse_input_dropout=False),
            [],
        ),
        "ResponseSelector": (selector(), []),
        "ResponseSelector with texts as labels": (
            selector(**TEXTS, unidirectional_encoder=True),
            [],
        ),
        "UnexpecTEDIntentPolicy": (ted(name="UnexpecTEDIntentPolicy"), []),
        "TED": (ted(constrain_similarities=False), ["xla"]),
        "TED on whole dialogues of unequal length": (
            ted(featurizer=WHOLE_DIALOGUES, **RELATIVE),
            [],
        ),
    },
    "end_to_end": {
        "DIET with the masked language model on sparse features": (
            diet(use_masked_language_model=True, transformer_size=20),
            [],
        ),
        "TED with end-to-end text and entities": (ted(**NARROW), ["graph"]),
        "TED with end-to-end text on whole dialogues, with dropout": (
            ted(
                **NARROW, featurizer=WHOLE_DIALOGUES, drop_rate=0.1, use_masked_language_model=True
            ),
            [],
        ),
        "TED with no Transformer and the margin loss": (
            ted(
                number_of_transformer_layers=dict.fromkeys(NARROW["transformer_size"], 0),
                loss_type="margin",
            ),
            [],
        ),
    },
}
DATA = {"nlu": ["groups.yml", "forms.yml"], "end_to_end": ["end_to_end.yml"]}
# That project also checks the kernels' bounds, and their code for processors without AVX-512.
NUMBA = {
    "end_to_end": {"NUMBA_BOUNDSCHECK": 1, "NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
}
CASES = [
    pytest.param(
        project,
        model,
        engine,
        id=f"{engine}: {model}",
        marks=[pytest.mark.thorough] * (engine not in ["native", *in_ci]),
    )
    for project, models in MODELS.items()
    for model, (config, in_ci) in models.items()
    for engine in ("native", "graph", "xla", "own")
    # Stock's result for these depends on the padding, so a subclass would be left to stock.
    if engine != "own" or not ("featurizer" in config or "featurizers" in config)
]


def with_all_models(folder, project):
    """Makes the project, and returns each model's name in Rasa's graph."""
    configs = {model: config for model, (config, _) in MODELS[project].items()}
    policies = {model: x for model, x in configs.items() if "Policy" in x["name"]}
    components = {model: x for model, x in configs.items() if model not in policies}
    vectors = [{"name": "components.HashedVectors", "alias": "vectors"}] * (project == "nlu")
    make_project(
        folder,
        [*vectors, *components.values()],
        [*policies.values(), {"name": "RulePolicy"}],
        DATA[project],
    )
    numbered = [*enumerate(components, len(FEATURISERS) + len(vectors)), *enumerate(policies)]
    return {model: f"{configs[model]['name']}{number}" for number, model in numbered}


def run_project(folder, project, cases):
    names, engines = with_all_models(folder, project), {}
    for _, model, engine in (x for x in cases if x[0] == project and x[2] != "native"):
        engines.setdefault(names[model], []).append(engine)
    is_thorough = any(engine not in MODELS[x][model][1] + ["native"] for x, model, engine in cases)
    settings = {**NUMBA.get(project, {}), **({"ALONE_TOO": 1} if is_thorough else {})}
    script = Path(__file__).with_name("one_update.py")
    run_script(
        3, script, "rows.json", cwd=folder, timeout=7200, ENGINES=json.dumps(engines), **settings
    ).succeeded()
    rows = json.loads((folder / "rows.json").read_text())
    return {model: rows[name] for model, name in names.items()}


@pytest.fixture(scope="module")
def updates(tmp_path_factory, request):
    """Gives the rows with dropout off, and those with it on."""
    chosen = [
        x.callspec.params
        for x in request.session.items
        if x.module is request.module and hasattr(x, "callspec")
    ]
    cases, found = sorted({(x["project"], x["model"], x["engine"]) for x in chosen}), {}

    def rows(project, model, engine):
        if project not in found:
            found[project] = None
            found[project] = run_project(tmp_path_factory.mktemp(project), project, cases)
        return [[row for row in rows if row["engine"] == engine] for rows in found[project][model]]

    return rows


@pytest.mark.parametrize(("project", "model", "engine"), CASES)
def test_gradient_and_logs_are_stocks_on_any_ranks_and_micro_batches(
    updates, project, model, engine
):
    rows, _ = updates(project, model, engine)
    assert len({(row["state"], row["ranks"], row["budget"]) for row in rows}) >= (
        12 if engine == "native" else 4
    )
    assert [row for row in rows if not row["error"] < 1e-4] == []
    for row in rows:
        assert row["logs"] == pytest.approx(row["stock_logs"], rel=1e-4, abs=1e-5), row


@pytest.mark.parametrize(("project", "model", "engine"), CASES)
def test_with_dropout_the_updates_are_those_of_one_rank(updates, project, model, engine):
    _, rows = updates(project, model, engine)
    if engine == "own" and "TED" in model:
        pytest.skip(
            "Stock lays the turns of all dialogues end to end, so a turn has no known place."
        )
    assert len(rows) >= (6 if engine == "native" else 2)
    assert [row for row in rows if not row["error"] < 1e-3] == []
    for row in rows:
        assert row["logs"] == pytest.approx(row["first_logs"], rel=1e-3, abs=1e-4), row


def test_scale_loss_was_at_work_in_the_trained_states(updates):
    """For some model of each kind. Which one depends on the processor's rounding."""
    for kind in ("DIET", "ResponseSelector", "TED", "UnexpecTED"):
        models = [model for model in MODELS["nlu"] if model.startswith(kind)]
        rows = [row for model in models for row in updates("nlu", model, "native")[0]]
        assert any(row["scaled"] for row in rows if row["state"] == "trained"), kind
