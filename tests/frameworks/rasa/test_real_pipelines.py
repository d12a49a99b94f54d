"""Lookup tables, rules and the CRF extractor give stock's results."""

import re
import sre_compile
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rasa.core.policies.rule_policy import InvalidRule, RulePolicy
from rasa.engine.exceptions import GraphComponentException
from rasa.nlu.utils.pattern_utils import _generate_lookup_regex

from hvd_rasa.frameworks.rasa.preparation import features, stories
from tests.frameworks.rasa.in_process import text_in, train_here
from tests.frameworks.rasa.projects import make_project

words = st.text("abAB |\\.(İiıſSσςΣß-", min_size=1, max_size=3)
FILLER = [f"entry {number}" for number in range(100)]


@given(st.lists(words, max_size=30), st.lists(words), st.booleans(), st.booleans())
def test_a_lookup_table_matches_where_its_expression_does(entries, others, whole, ignore_case):
    pattern = _generate_lookup_regex({"elements": [*entries, *FILLER]}, whole)
    text, flags = " ".join([*others, "".join(entries), "Entry 10"]), re.IGNORECASE * ignore_case
    found = features.LookupTable.of(pattern).finditer(text, flags)
    assert [x.span() for x in found] == [x.span() for x in re.finditer(pattern, text, flags)]


def test_letters_that_re_takes_to_be_equal_fold_alike():
    for letters in sre_compile._equivalences:
        assert len({features._folded(chr(letter)) for letter in letters}) == 1


@pytest.mark.parametrize("entry", ["a+", r"\d", "(a|b)", "[ab]", ""])
def test_a_users_own_expression_is_no_table(entry):
    assert features.LookupTable.of(f"({'|'.join([*map(re.escape, FILLER), entry])})") is None


def some_of(**choices):
    return st.fixed_dictionaries({}, optional={k: st.sampled_from(v) for k, v in choices.items()})


NAMES = ["a", "b", "should_not_be_set"]
states = st.fixed_dictionaries(
    {},
    optional={
        "prev_action": some_of(action_name=NAMES, action_text=["text"]),
        "user": some_of(intent=NAMES),
        "active_loop": some_of(name=NAMES),
    },
)
dialogues = st.lists(states, min_size=1, max_size=3)


@given(st.lists(dialogues, max_size=20), st.lists(dialogues, max_size=10))
def test_the_rules_that_apply_are_those_that_stock_finds(known, asked):
    policy = RulePolicy.__new__(RulePolicy)
    lookup = {policy._create_feature_key(rule): "action" for rule in known}

    def search(policy):
        return [policy._get_possible_keys(lookup, dialogue) for dialogue in [*asked, *known]]

    assert stories._analyse_rules(search, policy) == search(policy)


def test_a_contradiction_is_reported_as_in_stock(tmp_path):
    make_project(tmp_path, policies=[{"name": "RulePolicy"}])
    steps = "[{intent: greet}, {action: utter_goodbye}]"
    (tmp_path / "data/odd.yml").write_text(f"rules: [{{rule: odd, steps: {steps}}}]")
    errors = []
    for stock in (False, True):
        with pytest.raises(InvalidRule, match="Contradicting") as caught:
            train_here(tmp_path, stock=stock, force_training=True)
        errors.append(str(caught.value))
    assert errors[0] == errors[1]


def test_the_archive_of_a_crf_beside_a_lookup_table_is_stocks(tmp_path):
    make_project(tmp_path, [{"name": "RegexFeaturizer"}, {"name": "CRFEntityExtractor"}])
    entries = "".join(f"    - {entry}\n" for entry in [*FILLER, "Lyon", "to"])
    (tmp_path / "data/table.yml").write_text(f"nlu:\n- lookup: city\n  examples: |\n{entries}")
    both = [train_here(tmp_path, str(x), stock=x, force_training=True) for x in (False, True)]
    with tarfile.open(both[1]) as tar:
        files = [x.name for x in tar if x.isfile() and re.search("CRF|Regex|Count", x.name)]
    for name in files:
        ours, stocks = (text_in(each, name.partition("/")[2]) for each in both)
        assert ours == stocks
    assert '"city": true' in text_in(both[0], "train_CRFEntityExtractor5/crf_dataset.json")


def test_a_crf_with_a_wrong_setting_still_fails_in_training(tmp_path):
    make_project(tmp_path, [{"name": "CRFEntityExtractor", "features": [["no such feature"]]}])
    with pytest.raises(GraphComponentException, match="CRFEntityExtractor"):
        train_here(tmp_path)
