"""Models get the ranks that end the job soonest, in an order that cannot deadlock."""

from hypothesis import given
from hypothesis import strategies as st

from hvd_rasa.batching.placement import Model, place, seats_of, seconds_of

# The seconds that every rank repeats, that they divide, and that each further rank adds.
LARGE, MEDIUM, SMALL = (2, 600, 0.1), (30, 60, 1), (2, 1, 3)


def model(cost, ranks, owner=0, movable=True, widths=None, seats=None):
    repeated, divided, added = cost
    seconds = {x: repeated + divided / x + added * x for x in widths or range(1, ranks + 1)}
    return Model(seconds, owner, movable, seats or range(ranks))


def teams(*models):
    return [turn.team for turn in sorted(place(models))]


def test_small_models_train_side_by_side_and_a_large_one_is_split():
    assert teams(*(model(x, 2) for x in (MEDIUM, (2, 200, 1), MEDIUM))) == [(0,), (0, 1), (1,)]
    assert teams(model(SMALL, 3, 1, False), model(SMALL, 3), model(SMALL, 3)) == [(1,), (0,), (2,)]


def test_a_model_takes_no_more_ranks_than_make_it_clearly_faster():
    assert [len(teams(model(x, 8))[0]) for x in (SMALL, MEDIUM, LARGE)] == [1, 4, 8]


def test_ranks_that_a_model_cannot_use_go_to_another():
    large, medium, small = teams(*(model(x, 16) for x in (LARGE, MEDIUM, SMALL)))
    assert len(large) >= 12 and len(small) == 1 and not set(large) & set(medium)


def test_only_the_given_widths_and_seats_are_used():
    assert set(map(len, teams(*(model(x, 8, widths=[1, 8]) for x in (LARGE, MEDIUM))))) <= {1, 8}
    assert teams(*[model(SMALL, 2, widths=[2])] * 3) == [(0, 1)] * 3
    assert teams(*[model(MEDIUM, 1, owner=1, seats=[0, 2])] * 3) == [(0,), (2,), (0,)]


def test_each_core_or_card_seats_one_rank():
    assert seats_of("aaabbb", [2, 2, 2, 1, 1, 1]) == [0, 1, 3]


seconds = st.floats(0.01, 100)
offers = st.tuples(st.tuples(seconds, seconds, seconds), st.integers(0, 8), st.booleans())


@given(st.lists(offers, min_size=1, max_size=6), st.integers(1, 9))
def test_each_model_has_one_turn_and_the_job_is_no_longer_than_on_one_rank(offered, ranks):
    models = [model(cost, ranks, x % ranks, movable) for cost, x, movable in offered]
    turns = place(models)
    assert sorted(turn.model for turn in turns) == list(range(len(models)))
    for index, team in turns:
        assert len(set(team)) == len(team) and (
            models[index].movable or models[index].owner in team
        )
    assert seconds_of(models, turns) <= sum(x.seconds[1] for x in models) + 1e-6
