"""A hierarchical reduce-scatter adds every rank's part once, and a node sends each shard once."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from hvd_rasa.cluster.collectives.shards import hops_of


@given(st.lists(st.sampled_from("abc"), min_size=1, max_size=9))
def test_every_part_reaches_its_owner_once(nodes):
    ranks = range(len(nodes))
    by_rank = [hops_of(rank, nodes) for rank in ranks]
    held = {(rank, shard): [rank] for rank in ranks for shard in ranks}
    crossings = Counter()
    for stage in (0, 1):
        for sender, receiver in [(one, other) for one in ranks for other in ranks]:
            sent, awaited = (
                [hop.shard for hop in by_rank[rank][stage] if hop[:2] == (sender, receiver)]
                for rank in (sender, receiver)
            )
            assert sent == awaited
            for shard in sent:
                held[receiver, shard] += held.pop((sender, shard))
                crossings[nodes[sender], shard] += nodes[sender] != nodes[receiver]
    assert all(sorted(held[shard, shard]) == list(ranks) for shard in ranks)
    assert max(crossings.values(), default=0) <= 1
