"""A snapshot's identity follows the data's contents, and nothing that changes by itself."""

import numpy as np
import pytest
import tensorflow as tf

import hvd_rasa
from hvd_rasa.data_parallel.input.contents import describe_contents

Dataset = tf.data.Dataset


class Loader(tf.keras.utils.Sequence):
    def __init__(self, source):
        super().__init__()
        self.source, self.order = source, np.random.permutation(50)

    def __len__(self):
        return 1

    def __getitem__(self, item):
        return np.random.rand(2)


def generated(values):
    return Dataset.from_generator(lambda: iter(values), output_signature=tf.TensorSpec([]))


def generator(values):
    yield from values


# Each gets a file whose only line is the number, and the number.
SOURCES = {
    "files for shard": lambda path, _: hvd_rasa.shard([path], 2, read=tf.data.TextLineDataset),
    "paths for shard": lambda path, _: hvd_rasa.shard(([str(path)], [0]), 1).map(lambda *x: x),
    "lines": lambda path, _: tf.data.TextLineDataset(str(path)).shuffle(9).batch(2),
    "listed files": lambda path, _: Dataset.list_files(str(path.parent / "*")).map(tf.io.read_file),
    "csv": lambda path, _: tf.data.experimental.CsvDataset(str(path), [tf.int32]),
    "slices": lambda _, n: Dataset.from_tensor_slices([[1, n]]).batch(2).prefetch(1),
    "text": lambda _, n: Dataset.from_tensor_slices(["logs", str(n)]),
    "mapped": lambda _, n: Dataset.range(9).map(lambda x: tf.random.normal([]) * float(n)),
    "taken": lambda _, n: Dataset.range(9).take(n),
    "from a generator": lambda _, n: generated(np.full(3, n)),
    "generator": lambda _, n: generator([0.5, n]),
    "sequence of arrays": lambda _, n: Loader(np.full(3, n)),
    "sequence of labels": lambda _, n: Loader([("a.png", n)]),
    "sequence of a folder": lambda path, _: Loader(path.parent),
    "sharded sequence": lambda path, _: hvd_rasa.shard(Loader([path]), 2),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_only_a_change_of_the_contents_shows(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("data", "logs"):
        (tmp_path / name).mkdir()
    found = []
    for run, number in enumerate((2, 2, 3)):
        (tmp_path / "logs" / f"{run}.log").touch()
        (path := tmp_path / "data" / "numbers.txt").write_text(f"{number}\n")
        found.append(describe_contents(SOURCES[kind](path, number), "snapshots"))
    assert found[0] == found[1] != found[2]
