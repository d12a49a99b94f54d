"""The input: Lingvo's own batches, in an order that can be found again."""

import numpy as np
import pytest
from lingvo import compat as tf
from lingvo.core import base_input_generator, cluster_factory, generic_input, py_utils
from lingvo.tasks.lm.input_generator import LmInput

from hvd_rasa.errors import HvdRasaError
from hvd_rasa.frameworks.lingvo.outputs import claim, find_latest
from hvd_rasa.frameworks.lingvo.reader import InputPosition, Reader

# All differ. The last of each nine has more words than any bucket.
LINES = [f"{number:03}" + " ab" * (number % 9) for number in range(180)]


@pytest.fixture(autouse=True)
def parsed_flags():
    tf.flags.FLAGS(["test"])


@pytest.fixture
def params(tmp_path):
    for part in range(3):
        (tmp_path / f"lines-0000{part}-of-00003").write_text("\n".join(LINES[part::3]))
    return LmInput.Params().Set(
        file_pattern=f"text:{tmp_path}/lines@3",
        file_buffer_size=50,
        file_parallelism=2,
        num_batcher_threads=16,
        bucket_upper_bound=[4, 8],
        bucket_batch_limit=[8, 5],
        target_max_length=30,
    )


def read(reader, batches):
    return [list(map(bytes, reader.take()["ids"])) for _ in range(batches)]


def test_without_shuffling_the_batches_are_stocks(params, tmp_path):
    (tmp_path / "all").write_bytes("\r\n".join([*LINES, "", "é"]).encode())
    params.Set(file_pattern=f"text:{tmp_path}/all", file_buffer_size=1)
    reader = Reader(params, InputPosition())
    with tf.Graph().as_default(), cluster_factory.SetRequireSequentialInputOrder(True):
        fetches = dict(params.Instantiate().GetPreprocessedInputBatch().FlattenItems())
        with tf.Session() as session:
            for _ in range(60):
                np.testing.assert_equal(reader.take(), session.run(fetches))


def test_each_epoch_has_every_example_once_in_a_new_order(params):
    params.Set(bucket_upper_bound=[8], bucket_batch_limit=[160])
    first, second = read(Reader(params, InputPosition()), 2)
    assert len(set(first)) == 160 and set(first) == set(second) and first != second
    assert read(Reader(params.Set(file_random_seed=2), InputPosition()), 1) != [first]


@pytest.mark.parametrize("mixed", [False, True], ids=["one pattern", "weighted patterns"])
def test_it_goes_on_from_a_position(params, tmp_path, mixed):
    params.file_random_seed = 0
    if mixed:
        params.file_pattern = [(f"text:{tmp_path}/lines-0000{x}*", 1.0 + x) for x in range(2)]
    unbroken = Reader(params, InputPosition())
    read(unbroken, 40)
    later = resumed(params, unbroken.position)
    assert read(later, 40) == read(unbroken, 40) and later.position == unbroken.position


class Numbers(base_input_generator.BaseSequenceInputGenerator):
    def _DataSourceFromFilePattern(self, file_pattern):
        def parse(record):
            return py_utils.NestedMap(weights=tf.strings.to_number([record])), 1

        options = self.CommonInputOpArgs()
        return generic_input.GenericInput(parse, file_pattern=file_pattern, **options)[0]


@pytest.mark.parametrize(("kind", "compression"), [("tfrecord", ""), ("tfrecord_gzip", "GZIP")])
def test_a_record_that_cannot_be_parsed_is_skipped(tmp_path, kind, compression):
    with tf.io.TFRecordWriter(str(tmp_path / "records"), compression) as file:
        for record in (b"1", b"two", b"3"):
            file.write(record)
    params = Numbers.Params().Set(file_pattern=f"{kind}:{tmp_path}/records")
    assert sorted(Reader(params, InputPosition()).take()["weights"].flat) == [1] * 4 + [3] * 4


def resumed(params, position):
    reader = Reader(params, position)
    reader.catch_up()
    return reader


def test_with_another_batch_size_it_goes_on_from_the_next_example(params):
    unbroken = Reader(params.Set(bucket_upper_bound=[8], bucket_batch_limit=[7]), InputPosition())
    read(unbroken, 3)
    later = resumed(params.Set(bucket_batch_limit=[4]), unbroken.position)
    assert sum(read(later, 9), []) == sum(read(unbroken, 5), [])


@pytest.mark.parametrize(
    ("first", "then", "cause"),
    [({"flush_every_n": 3}, {}, "flush_every_n"), ({}, {"bucket_batch_limit": [9, 4]}, "buckets")],
)
def test_an_order_that_cannot_be_found_again_is_refused(params, first, then, cause):
    reader = Reader(params.Set(**first), InputPosition())
    assert (max(map(len, read(reader, 5))) < 5) == bool(first)
    with pytest.raises(HvdRasaError, match=f"cannot go on .*{cause}.*file_random_seed"):
        resumed(params.Set(**then), reader.position)
    assert resumed(params.Set(file_random_seed=5), reader.position).position.examples == 0


def test_other_files_are_read_from_their_start(params, tmp_path):
    reader = Reader(params, InputPosition())
    read(reader, 5)
    (tmp_path / "lines-00001-of-00003").write_text("\n".join(LINES[:9]))
    assert read(resumed(params, reader.position), 5) == read(Reader(params, InputPosition()), 5)


def test_a_second_job_on_a_logdir_is_refused(tmp_path):
    with claim(tmp_path), pytest.raises(HvdRasaError, match="Another job"), claim(tmp_path):
        pass


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"file_pattern": "text:no/such*"}, "no file matches no/such"),
        ({"file_pattern": "text:."}, "cannot be read"),
        ({"bucket_upper_bound": [0], "bucket_batch_limit": [8]}, "no example that fits"),
    ],
)
def test_input_without_examples_is_an_error(params, changes, message):
    with pytest.raises(HvdRasaError, match=message):
        Reader(params.Set(**changes), InputPosition())


def test_a_checkpoint_without_a_position_starts_the_input_again(tmp_path):
    path = tf.train.CheckpointManager(tf.train.Checkpoint(), str(tmp_path), 1).save()
    assert find_latest(tmp_path) == (path, InputPosition())
