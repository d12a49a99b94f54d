"""The ranks allgather the models that they have ready, agree who trains which, and train them."""

from __future__ import annotations

import gc
import uuid
from dataclasses import dataclass, replace
from typing import Iterator, Sequence

import numpy as np

from hvd_rasa.batching.placement import Model, Turn, free_at, place, seats_of, seconds_of
from hvd_rasa.cluster.collectives.group import Group
from hvd_rasa.cluster.collectives.shared_memory import share
from hvd_rasa.cluster.control.remote_calls import claims, help_until_all_wait
from hvd_rasa.cluster.devices.allotment import Device, have_own_cards
from hvd_rasa.cluster.job import current_job
from hvd_rasa.cluster.report import stopwatch
from hvd_rasa.frameworks.rasa.fit.epochs import device_of, train
from hvd_rasa.frameworks.rasa.fit.resume import make_variables, state_of, with_snapshots
from hvd_rasa.frameworks.rasa.fit.task import Chore, Fit, Task, Work
from hvd_rasa.loop.progress import JobPart
from hvd_rasa.util.console import counted, duration, logger

_BESIDE_OTHERS = "beside others"


@dataclass(frozen=True)
class _Offer:
    name: str
    model: Model
    index: int  # Among its owner's work.
    limit: str  # Why it would not take more ranks, even if they were idle.


def place_and_train(group: Group, work: Sequence[Work]) -> bool:
    """A collective. Does every rank's `work`, and returns whether there was any."""
    work = [with_snapshots(each) if isinstance(each, Fit) else each for each in work]
    mine = [_offer(each, index, group) for index, each in enumerate(work)]
    with stopwatch.phase("waiting"):
        if group.size > 1:
            help_until_all_wait()
        offers = [offer for some in group.allgather(mine) for offer in some]
    if offers:
        own = {
            place: work[x.index] for place, x in enumerate(offers) if x.model.owner == group.rank
        }
        _Round(group, offers, own).run()
    return bool(offers)


def _offer(work: Work, index: int, group: Group) -> _Offer:
    job = current_job()
    devices = job.devices if group.size > 1 else [job.device]
    model = to_place(work, group.rank, devices)
    if isinstance(work, Chore):
        return _Offer(work.name, model, index, _BESIDE_OTHERS)
    return _Offer(work.task.name, model, index, limit_of(work, model, devices))


def to_place(work: Work, owner: int, devices: Sequence[Device]) -> Model:
    """A model may take one rank for each core or card. The others only prepare data."""
    if isinstance(work, Chore):
        return Model({1: work.seconds}, owner, False, [owner])
    settings, task, everyone = current_job().settings, work.task, range(len(devices))
    seats, widths = seats_of([x.node for x in devices], [x.node_cores for x in devices]), None
    if settings.placement == "split" or settings.batch_size == "per-rank":
        seats, widths = list(everyone), [len(devices)]
    elif task.options.on_gpu:  # Horovod, and so NCCL, spans the whole job.
        seats = seats_of([(x.node, x.card, x.gpu) for x in devices], [1] * len(devices))
        widths = sorted({1, len(devices) if have_own_cards(devices) else 1})
    threads, seconds = min(x.threads for x in devices), {}
    for width in widths or range(1, len(seats) + 1):
        nodes = len({devices[rank].node for rank in seats[:width]})
        seconds[width] = task.estimates.seconds(*task.options[:2], width, nodes, threads)
    return Model(seconds, owner, work.movable, seats)


def limit_of(fit: Fit, model: Model, devices: Sequence[Device]) -> str:
    """Why the model is not worth more ranks, and on GPUs what would use them."""
    widest, most, seats = model.widths[-1], max(model.seconds), len(model.seats)
    if widest == len(devices):
        return ""
    if not fit.task.options.on_gpu:
        if widest == most:
            return f"since the job has only {counted(seats, 'core')}"
        return "since more ranks would gain too little"
    if seats == 1:
        return "since the job has only one GPU"
    if most == 1:
        return f"since NCCL needs a whole card for each rank, and {len(devices)} ranks share them"
    comparison = (
        f"since {most} GPUs would take an estimated {duration(model.seconds[most])}, against "
        f"{duration(model.seconds[1])} on one. The other GPUs take other models, folds and configs"
    )
    task, times = fit.task, 2
    while times <= task.estimates.steps / task.epochs:
        larger = replace(fit, task=replace(task, estimates=task.estimates.with_batches(times)))
        if to_place(larger, model.owner, devices).widths[-1] > 1:
            return f"{comparison}. It would use all with a batch_size {times} times as large"
        times *= 2
    return f"{comparison}. At no batch_size would it use them"


def reason_for(width: int, model: Model, limit: str) -> str:
    """What follows the statement that a model trains on so many ranks."""
    reason = _BESIDE_OTHERS if width < model.widths[-1] else limit
    return reason and f", {reason}"


def _shares(models: Sequence[Model], turns: Sequence[Turn]) -> dict[int, JobPart]:
    shares, whole = {}, seconds_of(models, turns)
    for count, (model, team) in enumerate(turns, 1):
        own, end = models[model].seconds[len(team)], free_at(models, turns[:count])[team[0]]
        shares[model] = JobPart(end - own, own, whole - end)
    return shares


class _Round:
    """Tasks are sent first and weights last, so that no rank waits for a busy one in between."""

    def __init__(self, group: Group, offers: Sequence[_Offer], own: dict[int, Work]) -> None:
        self._group, self._offers, self._own = group, offers, own
        self._turns = place([offer.model for offer in offers])
        self._shares = _shares([offer.model for offer in offers], self._turns)
        self._teams = {x: group.subgroup(x) for x in dict.fromkeys(x.team for x in self._turns)}
        self._queue: str = group.broadcast(uuid.uuid4().hex)
        self._tasks: dict[int, Task] = {}
        self._for_others: dict[int, list[np.ndarray]] = {}  # Trained weights and moments.
        self._led: set[int] = set()

    def run(self) -> None:
        for model, team in self._turns:
            offer, fit = self._offers[model], self._own.get(model)
            if len(team) > 1 or offer.model.movable:
                task = fit.task if isinstance(fit, Fit) else None
                with stopwatch.phase("preparation", offer.name):
                    shared = share(task, offer.model.owner, self._group, current_job().node)
                self._tasks[model] = shared
        for turn in self._own_turns():
            with stopwatch.phase("preparation", self._offers[turn.model].name):
                self._take(turn)
                gc.collect()  # A reference cycle would keep the engine's memory.
        self._return_weights()

    def _own_turns(self) -> Iterator[Turn]:
        """A rank that has done its own turns takes those of single ranks that are still busy."""
        rank, loose = self._group.rank, []
        for turn in self._turns:
            if self._group.size > len(turn.team) == 1 and self._offers[turn.model].model.movable:
                loose.append(turn)
            elif rank in turn.team:
                yield turn
        if loose := [turn for turn in loose if rank in self._offers[turn.model].model.seats]:
            loose.sort(key=lambda turn: rank not in turn.team)
            for model in claims(self._queue, [turn.model for turn in loose]):
                yield Turn(model, (rank,))

    def _take(self, turn: Turn) -> None:
        offer, fit = self._offers[turn.model], self._own.get(turn.model)
        team = self._teams.get(turn.team, Group())
        root = turn.team.index(offer.model.owner) if offer.model.owner in turn.team else 0
        if team.rank == root:
            self._led.add(turn.model)
            if self._group.size > 1:
                reason = reason_for(team.size, offer.model, offer.limit)
                logger.info(f"{offer.name} trains on {self._describe(turn.team)}{reason}")
        part = self._shares[turn.model]
        if isinstance(fit, Chore):
            fit.run()
        elif fit:
            train(replace(fit.task, share=part), fit.model, fit.callbacks, team, root)
            fit.proceed()
        else:
            task = replace(self._tasks.pop(turn.model), share=part)
            with device_of(task):
                replica = task.recipe.make() if team.rank == root else None
            train(task, replica, [], team, root)
            if replica:
                self._for_others[turn.model] = [np.asarray(x) for x in state_of(replica)]

    def _describe(self, team: Sequence[int]) -> str:
        if len(team) == self._group.size:
            return counted(len(team), "rank")
        return f"rank{'s' * (len(team) > 1)} {', '.join(map(str, team))}"

    def _return_weights(self) -> None:
        fits = {place: fit for place, fit in self._own.items() if isinstance(fit, Fit)}
        away = {place: fit for place, fit in fits.items() if place not in self._led}
        for fit in away.values():
            with stopwatch.phase("preparation", fit.task.name), device_of(fit.task):
                make_variables(fit.task, fit.model)
        with stopwatch.phase("waiting"):
            held = self._group.allgather(list(self._for_others))
        for rank, models in enumerate(held):
            for model in models:
                if rank == self._group.rank:
                    for array in self._for_others.pop(model):
                        self._group.send(array, self._offers[model].model.owner)
                elif model in away:
                    for variable in state_of(away[model].model):
                        variable.assign(self._group.receive(rank))
