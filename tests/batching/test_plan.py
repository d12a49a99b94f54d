import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from hvd_rasa.batching.plan import Footprint, MicroBatcher, deal, outlier_length, plan_step

PADDED = Footprint(per_example=10, per_padded_token=4, per_padded_pair=1)


@given(
    lengths=arrays(int, st.integers(1, 80), elements=st.integers(1, 40), fill=st.nothing()),
    ranks=st.integers(1, 11),
    budget=st.sampled_from([100, 3000, 10**9]),
    overhead=st.sampled_from([50, np.inf]),
)
def test_shares_are_disjoint_complete_and_within_the_budget(lengths, ranks, budget, overhead):
    batcher = MicroBatcher(PADDED, budget, overhead, alone_above=25)
    batches = [batch for rank in range(ranks) for batch in plan_step(lengths, rank, ranks, batcher)]
    assert sorted(np.concatenate(batches)) == list(range(len(lengths)))
    for batch in batches:
        if len(batch) != 1:
            assert PADDED.of(lengths[batch]) <= budget
            assert lengths[batch].max() <= 25
    tokens = [lengths[deal(lengths, rank, ranks)].sum() for rank in range(ranks)]
    assert max(tokens) - min(tokens) <= lengths.max()


def test_micro_batches_have_similar_lengths_only_where_padding_costs():
    lengths = np.array([3] * 50 + [40] * 5)
    assert MicroBatcher(PADDED, 10**9, 100).split(lengths) == [slice(0, 50), slice(50, 55)]
    assert MicroBatcher(Footprint(per_token=50), 10**9, 100).split(lengths) == [slice(0, 55)]


def test_outliers_are_far_longer_than_the_rest_or_half_the_budget():
    lengths = np.array([8] * 100 + [30, 250])
    assert outlier_length(lengths, Footprint(per_token=1), 10**6) == 30
    assert outlier_length(lengths, Footprint(per_token=1), 50) == 8
