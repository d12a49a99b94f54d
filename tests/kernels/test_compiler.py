"""The cache of compiled kernels. Each test works on a copy of the package."""

import shutil
import sys

import pytest

from tests.ranks import CHECKOUT, Started, run

pytestmark = [pytest.mark.slow, pytest.mark.one_stack]
# Prints whether the smallest module of kernels came from the cache.
LOAD = "from hvd_rasa.kernels.adam import reorder; print('hits', len(reorder.stats.cache_hits))"


@pytest.fixture
def folder(tmp_path):
    junk = shutil.ignore_patterns("__pycache__")
    shutil.copytree(CHECKOUT / "hvd_rasa", tmp_path / "hvd_rasa", ignore=junk)
    return tmp_path


def start(folder, script=LOAD, cache="cache", **variables):
    return Started(
        [sys.executable, "-c", script], folder, HVD_RASA_CACHE=folder / cache, **variables
    )


def test_ranks_compile_once_outside_the_package_and_again_after_any_edit(folder):
    ranks = [start(folder) for _ in range(2)]
    assert sorted(x.finish().succeeded().output.strip() for x in ranks) == ["hits 0", "hits 1"]
    assert not list((folder / "hvd_rasa").rglob("*.nb[ci]"))
    with open(folder / "hvd_rasa/kernels/vectors.py", "a") as file:
        file.write("# Numba itself would not notice this.\n")
    assert "hits 0" in start(folder).finish().output


def test_kernels_work_where_no_cache_can_be_written(folder):
    (folder / "file").touch()
    assert "hits 0" in start(folder, cache="file/cache").finish().succeeded().output
    assert not list(folder.rglob("*.nb[ci]"))


def test_the_check_of_bounds_sees_a_vector():
    script = (
        "import numpy as np; from hvd_rasa.kernels.adam import reorder;"
        "reorder(np.zeros(4, 'f4'), np.int32([4]), np.zeros(1, 'f4'))"
    )
    done = run([sys.executable, "-c", script], NUMBA_BOUNDSCHECK=1, HVD_RASA_CACHE="/dev/null")
    assert done.status != 0 and "IndexError" in done.output
