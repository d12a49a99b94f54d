"""Seeded properties of a pipeline's schedules, stages and micro-batches."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvd_rasa.errors import HvdRasaError
from hvd_rasa.pipeline.balance import Cost, Room, balance
from hvd_rasa.pipeline.engine.schedules import (
    BACKWARD,
    FORWARD,
    SCHEDULES,
    WEIGHTS,
    Pass,
    micro_batches,
    most_held,
)


def simulate(schedule, stages, count):
    """When the last turn ends, if a forward pass and each half of a backward pass take 1."""
    queues = [list(schedule(stage, stages, count)) for stage in range(stages)]
    splits = [Pass(WEIGHTS, 0) in queue for queue in queues]
    clocks, ends = [0] * stages, {}
    while any(queues):
        before = len(ends)
        for stage, queue in enumerate(queues):
            if queue:
                kind = queue[0].kind
                source = {FORWARD: stage - 1, BACKWARD: stage + 1, WEIGHTS: -1}[kind]
                ready = ends.get((source, queue[0])) if 0 <= source < stages else 0
                if ready is not None:
                    takes = 2 if kind == BACKWARD and not splits[stage] else 1
                    clocks[stage] = max(clocks[stage], ready) + takes
                    ends[stage, queue.pop(0)] = clocks[stage]
        assert len(ends) > before, "the stages wait for each other"
    return max(clocks)


@pytest.mark.parametrize("name", SCHEDULES)
@given(stages=st.integers(1, 6), count=st.integers(1, 17))
def test_every_pass_once_with_no_deadlock_and_the_least_idle_time(name, stages, count):
    time, is_split = simulate(SCHEDULES[name], stages, count), name == "zero-bubble"
    if is_split and count >= 2 * stages - 1:  # Only the first forward pass is waited for.
        assert time == 3 * count + stages - 1
    else:
        assert time <= 3 * (count + stages - 1)
    for stage in range(stages):
        turns = SCHEDULES[name](stage, stages, count)
        kinds = [FORWARD, BACKWARD, WEIGHTS] if is_split and stage else [FORWARD, BACKWARD]
        assert len(turns) == len(kinds) * count
        assert all([x.kind for x in turns if x.part == n] == kinds for n in range(count))
        most = {"gpipe": count, "1f1b": stages - stage, "zero-bubble": 2 * stages - 1}[name]
        assert most_held(turns) == min(count, most)


NODES = st.builds(
    Cost,
    seconds=st.integers(1, 100),
    activations=st.integers(0, 20),
    weights=st.dictionaries(st.sampled_from("abcdef"), st.just(30)),
    crossing=st.sampled_from([0, 0, 0, 0, np.inf]),
)
ROOMS = st.builds(Room, st.integers(50, 400), st.integers(1, 4), st.just(1))


@given(costs=st.lists(NODES, min_size=1, max_size=9), data=st.data())
def test_balance_is_the_quickest_of_all_cuts_that_fit_or_else_the_least_full(costs, data):
    rooms = data.draw(st.lists(ROOMS, min_size=1, max_size=len(costs)), label="rooms")

    def figures(cuts):
        stages = [costs[start:stop] for start, stop in zip([0, *cuts], [*cuts, None])]
        needs = [
            30 * len({name for cost in stage for name in cost.weights})
            + room.activations * sum(cost.activations for cost in stage)
            for stage, room in zip(stages, rooms)
        ]
        slowest = max(sum(cost.seconds for cost in stage) for stage in stages)
        return slowest, max(need / room.memory for need, room in zip(needs, rooms)), needs

    places = [place for place in range(1, len(costs)) if costs[place - 1].crossing == 0]
    every = list(map(figures, itertools.combinations(places, len(rooms) - 1)))
    if not every:
        with pytest.raises(HvdRasaError, match="cannot be cut"):
            balance(costs, rooms)
        return
    sizes, needs = balance(costs, rooms)
    assert len(sizes) == len(rooms) and min(sizes) > 0 and sum(sizes) == len(costs)
    slowest, fullest, expected_needs = figures(np.cumsum(sizes)[:-1])
    limit = 1.03 * min((time for time, load, _ in every if load <= 1), default=np.inf)
    assert needs == expected_needs and slowest <= limit
    assert fullest == pytest.approx(min(load for time, load, _ in every if time <= limit))


def test_balance_avoids_a_cut_that_sends_much():
    costs = [Cost(1, 0, {}, crossing) for crossing in (0, 1e9, 1, 1)]
    assert balance(costs, [Room(1e12, 1, 1)] * 2)[0] != [2, 2]


@given(rows=st.integers(1, 40), replicas=st.integers(1, 4), most=st.integers(1, 16))
def test_micro_batches_cover_any_batch(rows, replicas, most):
    shares = [micro_batches(rows, replica, replicas, most) for replica in range(replicas)]
    batches = [range(rows)[span] for share in shares for span in share]
    assert [row for batch in batches for row in batch] == list(range(rows))
    assert all(batches) and max(map(len, shares)) <= most
