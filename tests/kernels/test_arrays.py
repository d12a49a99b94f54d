import zlib

import numpy as np
import pytest

from hvd_rasa.kernels.arrays import checksum

_NUMBERS = np.random.default_rng(0).standard_normal((300, 7))


@pytest.mark.parametrize(
    "array",
    [_NUMBERS, _NUMBERS.T, _NUMBERS[::2, 1], _NUMBERS[:0], np.array(3), np.array(["a", "bc"])],
)
def test_a_checksum_is_the_one_that_snapshots_have_stored(array):
    assert checksum(array) == zlib.crc32(array.tobytes())


def test_objects_count_by_their_values():
    assert checksum(np.array([b"a", None], object)) == zlib.crc32(b"[b'a', None]")
    assert checksum(np.array(b"a", object)) == zlib.crc32(b"b'a'")
