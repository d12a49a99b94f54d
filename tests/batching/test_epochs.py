import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from hvd_rasa.batching.columns import Column
from hvd_rasa.batching.plan import EpochPlan, shuffled


@pytest.mark.parametrize("even", [False, True])
@given(
    lengths=arrays(int, st.integers(1, 200), elements=st.integers(1, 50)),
    ranks=st.integers(1, 8),
    micro_batches=st.integers(1, 3),
    spare=st.integers(0, 20),
    seed=st.integers(0, 9),
)
def test_shares_are_disjoint_complete_and_counted(even, lengths, ranks, micro_batches, spare, seed):
    examples, size = len(lengths), ranks * micro_batches + spare
    plans = [EpochPlan(rank, ranks, size, micro_batches, even) for rank in range(ranks)]
    order = shuffled(examples, seed, 0)
    shares = [[batch for _, batch in plan.epoch(order, lengths)] for plan in plans]
    assert sorted(np.concatenate(sum(shares, []))) == list(range(examples))
    assert [len(share) for share in shares] == [plan.count(examples) for plan in plans]
    if even:
        assert len({len(share) for share in shares}) == 1
        assert all(any(map(len, across_ranks)) for across_ranks in zip(*shares))
    else:
        assert all(len(batch) for share in shares for batch in share)


def test_a_batch_is_padded_to_its_own_longest_example():
    column = Column([[1], [2, 3, 4], [], [5, 6]])
    batch = column.collate(np.array([0, 2, 3]))
    assert batch.tolist() == [[1, 0], [0, 0], [5, 6]] and batch.dtype.kind == "i"
