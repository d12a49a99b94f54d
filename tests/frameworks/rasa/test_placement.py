"""Which ranks Rasa's models get on GPUs and CPUs, by the estimates, and what the log says of it."""

from dataclasses import fields
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvd_rasa.batching.placement import place, seconds_of
from hvd_rasa.batching.plan import Footprint
from hvd_rasa.cluster.devices.allotment import Device
from hvd_rasa.frameworks.rasa.fit.estimates import Estimates
from hvd_rasa.frameworks.rasa.fit.task import EngineOptions, Fit, Task
from hvd_rasa.frameworks.rasa.graph import placement
from hvd_rasa.settings import Settings
from hvd_rasa.util.patching import replaced

# DIET on hwu64, for 100 epochs.
HWU64 = Estimates(Footprint(), 5_107_404, 6300, 1384, 5.2e8, 0.2, 314_573, 1_000_245)
# Six layers of 1,024 units, on a corpus that is thirty times as large.
LARGE = Estimates(Footprint(), 25_000_000, 189_000, 1384, 2.1e10, 0.2, 15_000_000, 1_000_245)


@pytest.fixture(autouse=True, scope="module")
def default_settings():
    with replaced(placement, "current_job", lambda: SimpleNamespace(settings=Settings())):
        yield


def fit_of(estimates, on_gpu=True, is_movable=True):
    options = EngineOptions("xla" if on_gpu else "native", on_gpu, False, False)
    given = {"options": options, "estimates": estimates, "epochs": 100, "adam": is_movable or None}
    task = Task(**{x.name: given.get(x.name) for x in fields(Task)})
    return Fit(task, object, SimpleNamespace(trainable_variables=[]), [], [])


def gpus(ranks, cards, nodes=1):
    return [
        Device(f"node {node}", 4, 1 << 33, str(rank % cards), f"{node} {rank % cards}")
        for node in range(nodes)
        for rank in range(ranks)
    ]


def chosen(fit, devices):
    model = placement.to_place(fit, 0, devices)
    ((_, team),) = place([model])
    return len(team), placement.reason_for(
        len(team), model, placement.limit_of(fit, model, devices)
    )


def scale(least, most):
    return st.floats(least, most).map(lambda power: 10**power)


@st.composite
def fits(draw):
    dense, tables, tokens = draw(scale(3, 8)), draw(scale(3, 8)), draw(scale(1, 6))
    density = draw(st.floats(0.01, 1))
    sizes = (tokens, tokens * dense, density, dense, tables * draw(st.floats(0.01, 1)))
    estimates = Estimates(Footprint(), int(dense + tables), draw(scale(2, 6)), *sizes)
    return fit_of(estimates, is_movable=draw(st.booleans()))


@given(st.lists(fits(), min_size=1, max_size=5), *[st.integers(1, x) for x in (16, 8, 3)])
def test_more_gpus_or_ranks_are_never_estimated_to_be_slower_than_one(work, ranks, cards, nodes):
    devices = gpus(ranks, cards, nodes)
    models = [placement.to_place(fit, at % min(ranks, 2), devices) for at, fit in enumerate(work)]
    turns = place(models)
    on_one = sum(placement.to_place(fit, 0, devices[:1]).seconds[1] for fit in work)
    assert seconds_of(models, turns) <= on_one * (1 + 1e-9)
    # The estimate holds only if no team shares a card, and only owners join those that have one.
    for index, team in turns:
        assert len({devices[rank].card for rank in team}) == len(team)
        assert not models[index].movable or all(rank % ranks < cards for rank in team)


def test_a_usual_model_takes_one_gpu_and_a_large_batch_takes_all():
    width, reason = chosen(fit_of(HWU64), gpus(8, 8))
    assert width == 1 and "since 8 GPUs would take an estimated" in reason

    width, reason = chosen(fit_of(LARGE), gpus(8, 8))
    times = int(reason.partition("with a batch_size ")[2].split()[0])
    assert width == 1 == chosen(fit_of(LARGE.with_batches(times / 2)), gpus(8, 8))[0]
    assert chosen(fit_of(LARGE.with_batches(times)), gpus(8, 8)) == (8, "")


def test_other_models_take_other_cards():
    models = [placement.to_place(fit_of(HWU64), 0, gpus(8, 3)) for _ in range(3)]
    assert sorted(turn.team for turn in place(models)) == [(0,), (1,), (2,)]


def test_the_reason_names_what_the_job_lacks():
    large = fit_of(LARGE.with_batches(64))
    assert chosen(large, gpus(8, 1)) == (1, ", since the job has only one GPU")
    assert "NCCL needs a whole card for each rank" in chosen(large, gpus(8, 4))[1]
    two_cores, many_cores = ([Device("node", 1, 1 << 33, node_cores=x)] * 64 for x in (2, 64))
    assert chosen(fit_of(HWU64, False), two_cores) == (2, ", since the job has only 2 cores")
    assert chosen(fit_of(HWU64, False), many_cores)[1] == ", since more ranks would gain too little"
