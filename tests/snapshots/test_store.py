import contextlib
import io
import pickle
import sys
import time
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvd_rasa import HvdRasaError
from hvd_rasa.snapshots.store import Archive, Identity, Snapshot, Store, report_leftovers
from tests.ranks import CHECKOUT, run

IDENTITY = {"data": "a", "config": "b"}


def saved(folder, steps=(1, 2, 3), identity=IDENTITY, details=None):
    store = Store(folder, "a/model é", Identity(identity, details or {}))
    for step in steps:
        store.save(Snapshot(0, step, {"seed": 7}, {"x": np.full(300, step)}))
    return store


def test_the_last_two_are_kept_until_success(tmp_path):
    folder = tmp_path / "a [folder]"
    saved(folder, range(12)).close(succeeded=False)
    assert len(list(folder.glob("*.snapshot"))) == 2
    store = saved(folder, ())
    np.testing.assert_equal(store.latest(), (0, 11, {"seed": 7}, {"x": np.full(300, 11)}))
    store.close(succeeded=True)
    assert not list(folder.iterdir())


def test_only_a_folder_that_the_job_made_is_removed(tmp_path):
    for folder in (tmp_path / "new", tmp_path):
        saved(folder).close(succeeded=True)
    assert not list(tmp_path.iterdir())


def test_a_detail_that_a_snapshot_lacks_has_changed_if_its_file_is_later(tmp_path, capsys):
    def latest(folder):
        identity = Identity(IDENTITY, {"rate": "a"})
        store = Store(tmp_path / folder, "a/model é", identity, sources={"rate": config.stat()})
        found = store.latest()
        store.close(succeeded=False)
        return found

    config = tmp_path / "config.yml"
    config.write_text("before")
    saved(tmp_path / "old").close(succeeded=False)
    saved(tmp_path / "new", details={"rate": "a"}).close(succeeded=False)
    assert latest("old").step == 3
    time.sleep(0.02)  # A tick of the file system's clock.
    config.write_text("after")
    assert latest("old") is None and "its rate changed" in capsys.readouterr().err
    assert latest("new").step == 3


@pytest.mark.parametrize("torn", [False, True])
def test_a_torn_or_corrupt_one_falls_back_to_the_one_before(tmp_path, torn):
    store = saved(tmp_path)
    (path,) = tmp_path.glob("*-3.snapshot")
    whole = path.read_bytes()

    @given(place=st.integers(0, len(whole) - 1), bit=st.integers(0, 7))
    def check(place, bit):
        content = bytearray(whole)
        content[place] ^= 1 << bit
        path.write_bytes(content[:place] if torn else content)
        with contextlib.redirect_stderr(io.StringIO()) as log:
            found = store.latest()
        assert found.step == 2 or not torn  # A flipped bit may be in a date.
        np.testing.assert_equal(found.arrays, {"x": np.full(300, found.step)})
        assert ("is damaged" in log.getvalue()) == (found.step == 2)

    check()


def test_one_of_another_job_is_explained_and_left_alone(tmp_path, capsys):
    first = saved(tmp_path)
    other = saved(tmp_path, (), {**IDENTITY, "config": "c"})
    assert other.latest() is None and "its config changed" in capsys.readouterr().err
    twin = saved(tmp_path, (8, 9))
    assert twin.latest() is None and "another job is training" in capsys.readouterr().err
    for store in (other, twin):
        store.close(succeeded=True)
    assert first.latest().step == 3


def test_details_must_agree_only_where_both_have_them(tmp_path, capsys):
    saved(tmp_path, details={"code": "a", "callback": "b"}).close(succeeded=False)
    other = saved(tmp_path, (), details={"code": "edited"})
    assert other.latest() is None and "its code changed" in capsys.readouterr().err
    for step in (7, 8, 9):
        other.save(Snapshot(0, step, {}, {}))
    other.close(succeeded=True)
    report_leftovers(tmp_path)
    assert f"{tmp_path} still holds 2 snapshots of other runs (0.0 MiB)" in capsys.readouterr().err
    assert saved(tmp_path, (), details={"code": "a", "weights": "c"}).latest().step == 3


def test_one_of_a_later_format_is_left_alone(tmp_path, capsys):
    saved(tmp_path, [1]).close(succeeded=False)
    (path,) = tmp_path.glob("*.snapshot")
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("facts.json", '{"version": 2}')
    store = saved(tmp_path)
    assert store.latest().step == 3 and "left alone" in capsys.readouterr().err
    store.close(succeeded=True)
    assert list(tmp_path.iterdir()) == [path]


class Harm:
    def __reduce__(self):
        return pytest.fail, ("loading ran code",)


def test_loading_runs_no_code_and_refuses_a_later_format(tmp_path):
    with zipfile.ZipFile(tmp_path / "one", "w") as file:
        file.writestr("facts.json", '{"version": 1}')
        file.writestr("x.npy", pickle.dumps(Harm()))
        with file.open("y.npy", "w") as member:
            np.save(member, np.array([Harm()]))
    for name in "xy":
        with pytest.raises(HvdRasaError, match="damaged"):
            Archive(tmp_path / "one")[name]
    with zipfile.ZipFile(tmp_path / "two", "w") as file:
        file.writestr("facts.json", '{"version": 2}')
    with pytest.raises(HvdRasaError, match="has format 2"):
        Archive(tmp_path / "two")


def test_a_process_killed_while_writing_leaves_the_earlier_file_and_no_other(tmp_path):
    (tmp_path / "model").write_text("earlier")
    script = """
import os
from hvd_rasa.util.files import whole_file
with whole_file("model") as file:
    file.write(bytes(1 << 20))
    os.kill(os.getpid(), 9)
"""
    assert run([sys.executable, "-c", script], tmp_path, PYTHONPATH=CHECKOUT).status == -9
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]
