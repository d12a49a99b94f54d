"""Prepares the project in this folder, and writes a hash of all that its nodes and models get."""

import hashlib
import json
import sys

import numpy as np
import rasa
from rasa.engine.storage.resource import Resource
from rasa.shared.utils.io import deep_container_fingerprint

from hvd_rasa.frameworks.rasa.cache.keys import Keys
from hvd_rasa.frameworks.rasa.commands.patches import training_patches
from hvd_rasa.frameworks.rasa.graph.runner import on_this_rank
from hvd_rasa.util.patching import Patch, install

found = {}


def note_output(stock, keys, name, output, reads):
    if not isinstance(output, Resource):  # Its fingerprint is random by design.
        found[name] = deep_container_fingerprint(output)
    found.update({x: keys.fingerprints[x] for x in {*keys.fingerprints} - {*keys.needs}})
    found["parts"] = keys.parts
    return stock(keys, name, output, reads)


def note_examples(fits):
    for fit in fits:
        digest = hashlib.md5()
        for examples in (fit.task.training.examples, fit.task.labels):
            numbers = np.arange(examples.count)
            for array in examples.collate(numbers, numbers):
                digest.update(array.tobytes())
        found[fit.task.name] = digest.hexdigest()
    with open(sys.argv[1], "w") as file:
        json.dump(found, file)
    sys.exit()


install([*training_patches(), Patch(Keys, "conclude", note_output)])
with on_this_rank(train=note_examples):
    options = {"core_additional_arguments": {"augmentation_factor": 2}}
    rasa.train("domain.yml", "config.yml", "data", **options)
