"""`rasa train` in the test's own process, which saves the time that a launch takes to import."""

import contextlib
import os
import tarfile
from pathlib import Path

import rasa.model_training

from hvd_rasa.frameworks.rasa.commands.patches import training_patches
from hvd_rasa.util.patching import installed


def train_here(folder, name="model", stock=False, **options):
    """Returns the archive."""
    before = os.getcwd()
    os.chdir(folder)
    try:
        with contextlib.nullcontext() if stock else installed(training_patches()):
            options.update(
                fixed_model_name=name, core_additional_arguments={"augmentation_factor": 0}
            )
            rasa.model_training.train("domain.yml", "config.yml", ["data"], **options)
    finally:
        os.chdir(before)
    return Path(folder, "models", f"{name}.tar.gz")


def text_in(archive, path):
    with tarfile.open(archive) as tar:
        return tar.extractfile(f"components/{path}").read().decode()
