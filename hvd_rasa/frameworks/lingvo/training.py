"""`hvd-rasa lingvo`, from the registered task to the last checkpoint. Every rank runs this."""

from __future__ import annotations

import contextlib
import math
from typing import Iterator

from lingvo.core.hyperparams import Params

from hvd_rasa.cluster.job import current_job
from hvd_rasa.cluster.ranks import world
from hvd_rasa.data_parallel.update.chain import IfFinite, Reduced
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.frameworks.lingvo.cells import Cells, make_update
from hvd_rasa.frameworks.lingvo.flags import TrainerFlags
from hvd_rasa.frameworks.lingvo.outputs import Checkpoints, Summaries, claim, find_latest
from hvd_rasa.frameworks.lingvo.reader import InputPosition, Reader
from hvd_rasa.frameworks.lingvo.task import (
    cell_count,
    cluster_of,
    load_params,
    make_model,
    micro_batch_count,
)
from hvd_rasa.loop.epochs import EpochLoop, Hooks, Logs
from hvd_rasa.loop.progress import ProgressPrinter, Reading
from hvd_rasa.pipeline.engine.executor import Executor, GlobalBatch, Totals
from hvd_rasa.pipeline.engine.grid import Grid
from hvd_rasa.pipeline.engine.schedules import SCHEDULES
from hvd_rasa.pipeline.engine.stage import Stage
from hvd_rasa.pipeline.engine.variables import SharedVariables
from hvd_rasa.snapshots.checkpointer import Checkpointer
from hvd_rasa.util.console import logger


def train(flags: TrainerFlags) -> None:
    with cluster_of(flags, world().size):
        params = load_params(flags)
        with claim(flags.folder) if world().rank == 0 else contextlib.nullcontext():
            _train(flags, params)
        if world().rank == 0:
            logger.info(f"trained {find_latest(flags.folder)[0]}")


def _train(flags: TrainerFlags, params: Params) -> None:
    ranks, cells = world(), flags.cells_by_stage(cell_count(params))
    grid, last = Grid(len(cells)), flags.steps or params.train.max_steps
    path, reader = None, None
    if ranks.rank == 0:
        path, start = find_latest(flags.folder)
        reader = Reader(params.input, start)
    trainer = _Steps(flags, params, cells[grid.stage], grid, reader, last)
    checkpoints = Checkpoints(trainer.model, flags.folder, grid.everyone, trainer.position)
    if path := ranks.broadcast("finding the last checkpoint", path):
        checkpoints.load(path)
        if ranks.rank == 0:
            logger.info(f"Resuming from step {trainer.step} of {path}")
    if trainer.step >= last:
        if reader and reader.is_other_input:
            raise HvdRasaError(
                f"{path} has all {last} steps, on other input. Raise --steps to go on from it, or "
                "choose another --logdir."
            )
        return
    if reader:
        reader.catch_up()
    every = params.train.save_interval_steps
    checkpointer = Checkpointer(
        ranks,
        checkpoints,
        None,
        every_seconds=params.train.save_interval_seconds,
        also_when=lambda: trainer.step == last or bool(every and trainer.step % every == 0),
    )
    progress = ProgressPrinter(trainer.describe)
    progress.hurry()
    shown = progress if ranks.rank == 0 else None
    with current_job().stopper.catching_signals():
        EpochLoop(ranks, trainer, Hooks(ranks), range(1), shown, checkpointer).run()


class _Steps:
    """The epoch loop's `Trainer` for Lingvo, which counts only steps: they are all one epoch."""

    def __init__(
        self,
        flags: TrainerFlags,
        params: Params,
        cells: range,
        grid: Grid,
        reader: Reader | None,
        last: int,
    ) -> None:
        """Only rank 0 has a `reader`."""
        self._last, self._totals, self._tokens = last, Totals(), 0.0
        self._reader, self._batches = reader, flags.batches(world().size)
        self.model = make_model(params, cells)
        task = self.model.GetTask()
        self._options = SCHEDULES[flags.schedule], flags.recompute
        first = reader.peek() if reader else {}
        mine = list(first), len(first.get("ids", ()))
        keys, rows = world().broadcast("reading the first batch", mine)
        self._cells = Cells(task, cells, grid, keys)
        variables = [variable for variable in task.lm.vars.Flatten() if variable.trainable]
        self._stage = Stage(self._cells, variables, [])
        self._shared = SharedVariables([variable.name for variable in variables])
        self._shared.broadcast(variables)
        count = micro_batch_count(params, -(-rows // self._batches))
        self._engine = Executor(grid, self._stage, count, seed=0)
        self._apply = make_update(task, self._stage, grid)
        self._is_sum, self._keys = task.params.train.sum_loss_across_tokens_in_batch, keys
        self._summaries = Summaries(flags.folder, grid.stages, self._batches, self._is_sum)
        # The task's own learner sees to a gradient that is not finite.
        self._guard = IfFinite(self._learn, lambda: self.step, world().rank == 0, "the loss")

    @property
    def step(self) -> int:
        return int(self.model.global_step)

    def position(self) -> InputPosition:
        return self._reader.position if self._reader else InputPosition()

    def begin_epoch(self, epoch: int) -> None:
        """Returns no length, since a skipped update adds a step."""

    def steps(self, first: int) -> Iterator[None]:
        while self.step < self._last:
            yield

    def batch_logs(self) -> Logs:
        return {}

    def end_epoch(self) -> Logs:
        return {}

    def validates(self, epoch: int) -> bool:
        return False

    def validate(self) -> Logs:
        return {}

    def end_training(self) -> None:
        """Has nothing to check: training cannot end on a skipped update."""

    def describe(self, reading: Reading) -> str:
        speed = reading._replace(examples=int(self._tokens), unit="tokens").speed
        return f"step {self.step}/{self._last}: log perplexity {self._totals.mean:.4f}, {speed}"

    def update(self) -> int:
        arrays = list(self._reader.take().values()) if self._reader else []
        share = self._engine.scatter(GlobalBatch(arrays, arrays))
        assert share  # Rank 0 always has a batch.
        # Lingvo weights the replicas' losses by their tokens, even where each is a sum over them.
        by_tokens, weight = self._is_sum and self._batches > 1, 1.0
        if by_tokens:  # Only the last stage has targets, and only its weight is used.
            targets = [batch.targets for _, batch in share.micro_batches if batch.targets]
            weight = sum(float(x[self._keys.index("weights")].sum()) for x in targets)
        totals = self._engine.train(
            share, self.step, *self._options, loss_weight=weight, observe=self._summaries.observe
        )
        self._shared.allreduce(self._stage.sums, self._stage.used)
        divisor = totals.weight if by_tokens or not self._is_sum else 1.0
        self._guard(Reduced((divisor, share.rows), not math.isfinite(totals.loss)))
        self._summaries.discard()
        self._stage.clear()
        self._totals, self._tokens = totals, self._tokens + totals.weight
        return share.rows

    def _learn(self, sizes: tuple[float, int]) -> None:
        """Takes what the stage's sums are divided by, and the rows of the batch."""
        divisor, rows = sizes
        learned = self._apply(divisor)
        known = {"num_samples_in_batch": rows, "total_samples": self.position().examples}
        self._summaries.write(self.step, self._cells.metrics, learned, known)
