"""`hvd-rasa lingvo`, from the registered task to the last checkpoint. Every rank runs this."""

from __future__ import annotations

import itertools
import math
import time
from typing import Any

import tensorflow as tf

from hvd_rasa.arguments import whole_number
from hvd_rasa.batching.stages import SCHEDULES
from hvd_rasa.cluster.job import current_job
from hvd_rasa.cluster.ranks import world
from hvd_rasa.console import say
from hvd_rasa.hosts.lingvo.cell import Cell
from hvd_rasa.hosts.lingvo.checkpoints import Checkpoints
from hvd_rasa.hosts.lingvo.reader import read_batches
from hvd_rasa.hosts.lingvo.task import count_cells, count_micro_batches, load_params, make_model
from hvd_rasa.hosts.lingvo.update import make_update
from hvd_rasa.pipeline.engine import Batch, Engine, Totals
from hvd_rasa.pipeline.grid import Grid
from hvd_rasa.pipeline.reduction import Holders
from hvd_rasa.pipeline.stage import Stage
from hvd_rasa.skips import Skips
from hvd_rasa.snapshots.pace import Pace

_SECONDS_BETWEEN_LINES = 10


def train(name: str, logdir: str, steps: int | None, schedule: str, recompute: bool) -> None:
    params = load_params(name)
    last = params.train.max_steps if steps is None else whole_number("--steps", steps, 1)
    trainer = _Trainer(params, schedule, recompute)
    checkpoints = Checkpoints(trainer.model, logdir, trainer.grid.everyone)
    if (path := checkpoints.restore()) and world().rank == 0:
        say(f"Resuming from step {trainer.step} of {path}")
    pace, stopper = Pace(params.train.save_interval_seconds), current_job().stopper
    every = params.train.save_interval_steps
    first, shown, tokens = trainer.step, time.perf_counter(), 0.0
    with stopper.catching_signals(), stopper.with_unsaved_work():
        while trainer.step < last:
            totals = trainer.update()
            tokens, seconds = tokens + totals.weight, time.perf_counter() - shown
            if trainer.step in (first + 1, last) or seconds > _SECONDS_BETWEEN_LINES:
                if world().rank == 0:
                    speed = f"{tokens / seconds:,.0f} tokens/s"
                    say(f"step {trainer.step}/{last}: log perplexity {totals.mean:.4f}, {speed}")
                shown, tokens = time.perf_counter(), 0.0
            wish = max(world().allgather("timing checkpoints", pace.wish()))
            if wish or trainer.step == last or (every and trainer.step % every == 0):
                with pace.saving(wish):
                    checkpoints.save(trainer.step)


class _Trainer:
    def __init__(self, params: Any, schedule: str, recompute: bool) -> None:
        self.grid = grid = Grid(count_cells(params))
        self.model = make_model(params, grid.stage)
        self._task = task = self.model.GetTask()
        self._options = SCHEDULES[schedule], recompute
        batches = read_batches(params) if world().rank == 0 else itertools.repeat({})
        first: dict[str, Any] = next(batches)
        self._batches = itertools.chain([first], batches)
        mine = list(first), len(first.get("ids", ()))
        keys, rows = world().broadcast("reading the first batch", mine)
        variables = [variable for variable in task.lm.vars.Flatten() if variable.trainable]
        self._stage = Stage(Cell(task, grid, keys), variables, [])
        self._holders = Holders([variable.name for variable in variables])
        self._holders.align(variables)
        self._engine = Engine(grid, self._stage, count_micro_batches(params, rows), seed=0)
        self._apply = make_update(task, self._stage, grid)
        self._skips = Skips(world().rank == 0)

    @property
    def step(self) -> int:
        return int(self.model.global_step)

    def update(self) -> Totals:
        arrays = list(next(self._batches).values())
        share: Any = self._engine.deal(Batch(arrays, arrays))
        totals = self._engine.train(share, self.step, *self._options)
        self._holders.add_up(self._stage.sums, self._stage.used)
        if math.isfinite(totals.loss):
            is_sum = self._task.params.train.sum_loss_across_tokens_in_batch
            self._apply(tf.constant(1.0 if is_sum else totals.weight))
        else:
            self._skips.note("the loss is not finite", self.step)
        self._stage.clear()
        return totals
