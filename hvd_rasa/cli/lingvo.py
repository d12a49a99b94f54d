"""`hvd-rasa lingvo`: trains a Lingvo GPipe model, with one pipeline stage on each rank."""

from __future__ import annotations

import argparse
import logging
import os

from hvd_rasa.cluster.control.failure import ending_job_on_failure
from hvd_rasa.cluster.installation import framework_fault
from hvd_rasa.cluster.job import current_job
from hvd_rasa.cluster.ranks import rank, size
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.frameworks.lingvo.flags import TrainerFlags
from hvd_rasa.pipeline.engine.schedules import SCHEDULES
from hvd_rasa.util.console import logger


def add_to(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "lingvo", help="train a Lingvo task's GPipeTransformerLm, with one stage on each rank"
    )
    add = parser.add_argument_group("flags of Lingvo's trainer").add_argument
    add("--model", required=True, help="the registered name, such as lm.one_billion_wds.CLASS")
    add("--logdir", required=True, help="checkpoints and summaries go to its folder `train`")
    add("--run_locally", choices=["cpu", "gpu"], help="default: GPUs if there are any")
    add("--mode", default="sync", help="only sync is supported")
    add("--worker_gpus", type=int, help="the devices of the job, which must equal its ranks")
    add("--worker_split_size", type=int, help="the ranks that share one copy of the model")
    add("--model_params_override", default="", help="changes to params, as 'KEY:VALUE;KEY:VALUE'")
    add("--logtostderr", action="store_true", help="show rank 0's log of Lingvo")
    add = parser.add_argument
    add("--checkout", help="a clone of Lingvo's repository, for the params that its wheel lacks")
    add("--steps", type=int, help="the last step (default: the task's max_steps)")
    add("--schedule", choices=SCHEDULES, default="1f1b")
    add("--recompute", action="store_true", help="hold fewer activations")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    flags = TrainerFlags(*(getattr(options, name) for name in TrainerFlags._fields))
    if flags.run_locally == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if rank():
        logging.disable(logging.WARNING)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    with ending_job_on_failure(current_job().failures):
        flags.check(size())
        if fault := framework_fault("lingvo"):
            raise HvdRasaError(f"{fault} Use: launch/with-env lingvo")
        if rank() == 0 and (warning := flags.missing_gpus(current_job().devices)):
            logger.warning(warning)
        from hvd_rasa.frameworks.lingvo.task import start_lingvo
        from hvd_rasa.frameworks.lingvo.training import train

        start_lingvo(options.logtostderr)
        train(flags)
