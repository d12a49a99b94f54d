import pytest

from hvd_rasa import HvdRasaError
from hvd_rasa.cluster.devices.gpus import Gpu
from hvd_rasa.run import mpirun
from hvd_rasa.run.mpirun import fill, parse_hosts, read_hostfile


def test_both_mpis_hostfiles_are_read_as_people_save_them(tmp_path):
    text = "\ufeff#\r\na slots=4 max_slots=8\r\n\r\n  b:2  # old\r\nc\r\nd\r\nd\r\ne\tslots = 3"
    (tmp_path / "hosts").write_bytes(text.encode())
    assert read_hostfile(tmp_path / "hosts") == {"a": 4, "b": 2, "c": None, "d": 2, "e": 3}
    assert parse_hosts("a:4, 10.0.0.2") == {"a": 4, "10.0.0.2": None}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"a\nb slots=two", "hosts, line 2: 'b slots=two' is not valid"),
        (b"a:0", "line 1"),
        (b"# none", "names no node"),
        ("a".encode("utf-16"), "cannot be read as UTF-8"),
    ],
)
def test_a_bad_hostfile_is_named(tmp_path, content, cause):
    (tmp_path / "hosts").write_bytes(content)
    with pytest.raises(HvdRasaError, match=cause):
        read_hostfile(tmp_path / "hosts")


def test_nodes_are_filled_in_order():
    assert fill({"a": 4, "b": 4, "c": 4}, 6) == {"a": 4, "b": 2}
    with pytest.raises(HvdRasaError, match="-np 9 is too many, since the nodes have 8 slots"):
        fill({"a": 4, "b": 4}, 9)


@pytest.mark.parametrize(
    ("gpus", "quota", "gibibytes", "ranks", "reason"),
    [(3, 64, 64, 3, "GPU"), (0, 64, 64, 16, "core"), (0, 4.5, 64, 4, "core"), (0, 64, 8, 5, "fit")],
)
def test_the_default_number_of_ranks(monkeypatch, gpus, quota, gibibytes, ranks, reason):
    monkeypatch.setattr(mpirun, "visible_gpus", lambda: [Gpu("0", "a", "a")] * gpus)
    monkeypatch.setattr(mpirun, "allowed_cores", lambda: set(range(16)))
    monkeypatch.setattr(mpirun, "container_cores", lambda: quota)
    monkeypatch.setattr(mpirun, "available_memory", lambda: gibibytes << 30)
    found = mpirun.capacity()
    assert found[0] == ranks and reason in found[1]
