"""Seeded properties of the plan for clips."""

import numpy as np
import pytest

from hvd_rasa.batching.buckets import BucketPlan


def footprint(samples, labels):
    return samples * (10 + labels)


def make_sizes(random, count):
    samples = random.lognormal(10.5, 0.5, count).astype(int)
    return np.stack([samples, 1 + (samples / 2000 * random.uniform(0.7, 1.3, count))], 1).astype(
        int
    )


@pytest.mark.parametrize("seed", range(40))
def test_every_clip_once_in_lockstep_and_within_the_budget(seed):
    random = np.random.default_rng(seed)
    ranks, per_rank, accumulated = map(int, random.integers(1, [9, 9, 4]))
    sizes, static = make_sizes(random, random.integers(1, 300)), bool(seed % 2)
    largest = footprint(*sizes.max(axis=0)) if static else footprint(*sizes.T).max()
    budget = largest * random.uniform(1, 4)
    plan = BucketPlan(sizes, footprint, budget, ranks, per_rank, 6, static)
    epochs = [plan.steps([seed], rank, accumulated) for rank in range(ranks)]
    parts = [part for epoch in epochs for step in epoch for part in step]

    assert sorted(clip for part in parts for clip in part.clips) == list(range(len(sizes)))
    assert len({tuple(map(len, epoch)) for epoch in epochs}) == 1
    counts = [sum(len(x.clips) for step in steps for x in step) for steps in zip(*epochs)]
    assert len(counts) == -(-len(sizes) // (ranks * per_rank * accumulated))
    assert max(counts) <= ranks * per_rank * accumulated
    for clips, (rows, samples, labels), filler, _ in parts:
        assert rows * footprint(samples, labels) <= budget
        assert max(1, len(clips)) <= rows
        assert (sizes[[*clips, *[filler] * (rows - len(clips))]] <= (samples, labels)).all()
    if static:
        assert len({part.shape for part in parts}) <= 6


def test_ranks_draw_from_one_bucket_with_little_padding_in_an_order_that_varies():
    sizes = make_sizes(np.random.default_rng(0), 2000)
    plan = BucketPlan(sizes, footprint, 1e12, 2, 8, 64, static=False)
    bucket_of = {clip: n for n, bucket in enumerate(plan.buckets) for clip in bucket.clips}

    def batches(epoch):
        steps = zip(*(plan.steps([7, epoch], rank) for rank in (0, 1)))
        return [frozenset([*mine.clips, *theirs.clips]) for (mine,), (theirs,) in steps]

    assert all(len({bucket_of[clip] for clip in batch}) == 1 for batch in batches(0))
    assert batches(0) == batches(0)
    assert len(set(batches(0)) & set(batches(1))) < len(batches(0)) / 10
    unbucketed = BucketPlan(sizes, footprint, 1e12, 2, 8, 1, static=False)
    assert plan.padding([0]) < 0.15 < 0.45 < unbucketed.padding([0])


def test_static_widths_are_few_and_leave_stocks_width_known():
    sizes = make_sizes(np.random.default_rng(0), 2000)
    plans = [BucketPlan(sizes, footprint, 1e12, 1, 8, 1, static) for static in (0, 1, 3)]
    loose, _, static = ([part for (part,) in plan.steps([0], 0)] for plan in plans)
    assert [part.width for part in static] == [part.shape.samples for part in loose]
    assert {part.shape for part in static} == set(plans[2].buckets[0].static_shapes)
    assert len(plans[2].buckets[0].static_shapes) == 3
    assert all(part.width <= part.shape.samples for part in static)
    assert plans[0].padding([0]) < plans[2].padding([0]) < plans[1].padding([0]) - 0.1
