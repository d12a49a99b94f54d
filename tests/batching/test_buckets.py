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
    plan = BucketPlan(sizes, footprint, budget, ranks, per_rank, accumulated, 1 + seed % 5, static)
    epochs = [plan.steps(plan.updates([seed]), rank) for rank in range(ranks)]
    parts = [part for epoch in epochs for step in epoch for part in step]

    assert sorted(clip for part in parts for clip in part.clips) == list(range(len(sizes)))
    assert len({tuple(map(len, epoch)) for epoch in epochs}) == 1
    assert max(map(len, epochs[0])) <= plan.micro_batches
    counts = [sum(len(x.clips) for step in steps for x in step) for steps in zip(*epochs)]
    assert len(counts) == -(-len(sizes) // (ranks * per_rank * accumulated))
    assert max(counts) <= ranks * per_rank * accumulated
    for clips, (rows, samples, labels), filler, _ in parts:
        assert rows * footprint(samples, labels) <= budget
        assert max(1, len(clips)) <= rows
        assert (sizes[[*clips, *[filler] * (rows - len(clips))]] <= (samples, labels)).all()
    if static:
        assert len({part.shape for part in parts}) <= 3


@pytest.mark.parametrize(("per_rank", "accumulated"), [(8, 1), (2, 4)])
def test_buckets_leave_each_update_its_clips_and_some_their_padding(per_rank, accumulated):
    sizes = make_sizes(np.random.default_rng(0), 2000)
    plans = [BucketPlan(sizes, footprint, 1e12, 2, per_rank, accumulated, x) for x in (1, 64)]
    plain, bucketed = (
        [[*a, *b] for a, b in zip(*(plan.steps(plan.updates([7]), rank) for rank in (0, 1)))]
        for plan in plans
    )
    for steps in zip(plain, bucketed):
        assert len({frozenset(n for part in step for n in part.clips) for step in steps}) == 1
    assert plans[1].padding([0]) < plans[0].padding([0]) - 0.1
    widths = [[part.width for part in step[: len(step) // 2]] for step in bucketed]
    assert 0.7 < np.mean([each == sorted(each) for each in widths]) < 0.9


def test_static_widths_are_few_and_leave_stocks_width_known():
    sizes = make_sizes(np.random.default_rng(0), 2000)
    plans = [BucketPlan(sizes, footprint, 1e12, 1, 8, static=static) for static in (0, 1, 3)]
    loose, _, static = ([part for (part,) in plan.steps(plan.updates([0]), 0)] for plan in plans)
    assert [part.width for part in static] == [part.shape.samples for part in loose]
    assert {part.shape for part in static} == set(plans[2].static_shapes)
    assert len(plans[2].static_shapes) == 3
    assert all(part.width <= part.shape.samples for part in static)
    assert plans[0].padding([0]) < plans[2].padding([0]) < plans[1].padding([0]) - 0.1
