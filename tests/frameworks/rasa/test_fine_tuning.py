"""`--finetune`, where stock trains nothing, trains the wrong thing or crashes."""

import json

import numpy as np
import pytest
import yaml
from rasa.core.agent import Agent
from rasa.shared.core.domain import Domain
from rasa.shared.exceptions import InvalidConfigException

from hvd_rasa.errors import HvdRasaError
from hvd_rasa.frameworks.rasa.fit.task import label_data_of
from hvd_rasa.frameworks.rasa.graph.runner import on_this_rank
from tests.frameworks.rasa.in_process import text_in, train_here
from tests.frameworks.rasa.projects import (
    add_examples,
    bare_diet,
    diet,
    make_project,
    selector,
    ted,
    updates_in,
    weights_in,
)

pytestmark = pytest.mark.slow


def actions_in(archive):
    """As the served domain numbers them, and as TED's inputs do."""
    domain = Domain.from_yaml(text_in(archive, "domain_provider/domain.yml"))
    states = json.loads(text_in(archive, "train_TEDPolicy0/featurizer.json"))["state_featurizer"]
    numbers = states["feature_states"]["action_name"]
    return domain.action_names_or_texts, sorted(numbers, key=numbers.get)


def test_a_model_of_stocks_is_fine_tuned_with_its_own_order_of_actions(tmp_path):
    policies = [ted(epochs=1), ted(name="UnexpecTEDIntentPolicy", epochs=1)]
    make_project(tmp_path, policies=policies, extra_data=["unordered.yml"])
    path = tmp_path / "domain.yml"
    path.write_text(path.read_text().replace("deny,", "{deny: {use_entities: []}},"))
    stocks = train_here(tmp_path, "stocks", stock=True)
    tuned = train_here(tmp_path, "tuned", model_to_finetune=stocks)
    order = actions_in(stocks)[0]
    assert actions_in(tuned) == (order, order)
    before, after = updates_in(stocks), updates_in(tuned)
    assert len(before) == 2 and all(after[name] > before[name] for name in before)

    path.write_text(yaml.safe_dump({**yaml.safe_load(path.read_text()), "actions": ["action_new"]}))
    with pytest.raises(InvalidConfigException, match="Cannot finetune"):
        train_here(tmp_path, "refused", model_to_finetune=stocks)


def test_each_fine_tuning_trains_on_and_none_is_taken_for_a_plain_run(tmp_path):
    make_project(tmp_path, [bare_diet(epochs=1, batch_size=64)])
    archives = [train_here(tmp_path, "base")]
    for name in ("once", "twice"):
        archives.append(train_here(tmp_path, name, model_to_finetune=archives[-1]))
    archives.append(train_here(tmp_path, "plain"))
    assert [sum(updates_in(x).values()) for x in archives] == [1, 2, 3, 1]


def test_a_masked_language_model_is_fine_tuned_on_new_words(tmp_path):
    make_project(
        tmp_path, [diet(epochs=1, use_masked_language_model=True, entity_recognition=False)]
    )
    base = train_here(tmp_path, "base")
    add_examples(tmp_path, "more.yml", {"greet": ["howdy partner", "salutations"]})
    tuned = train_here(tmp_path, "tuned", model_to_finetune=base)
    (old,), (new,) = (
        [
            x
            for name, x in weights_in(archive)["train_DIETClassifier4"].items()
            if "token_ids" in name
        ]
        for archive in (base, tuned)
    )
    assert len(new) > len(old) and {*map(tuple, old)} < {*map(tuple, new)}
    nodes = Agent.load(tuned).processor.graph_runner._instantiated_nodes
    served = nodes["run_DIETClassifier4"]._component.model
    (kernel,) = (x for x in served.non_trainable_variables if "token_ids" in x.name)
    np.testing.assert_array_equal(kernel, new)


def test_responses_as_labels_are_the_present_ones_or_refused(tmp_path):
    def labels_when_tuned(before, after):
        def stop(fits):
            raise SystemExit(label_data_of(fits[0].model).get("label", "sequence_lengths")[0])

        (tmp_path / "domain.yml").write_text(domain.replace(before, after))
        with on_this_rank(train=stop), pytest.raises(SystemExit) as stopped:
            train_here(tmp_path, "tuned", model_to_finetune=base)
        return stopped.value.code.tolist()

    layers = {"number_of_transformer_layers": 1, "transformer_size": 16}
    make_project(tmp_path, [selector(epochs=1, use_text_as_label=True, **layers)])
    base, domain = train_here(tmp_path, "base"), (tmp_path / "domain.yml").read_text()
    assert labels_when_tuned("Every train has a cafe", "Every train") == [7, 2, 9]
    with pytest.raises(HvdRasaError, match="^ResponseSelector4 .* labels have new words"):
        labels_when_tuned("a cafe", "a buffet")
