"""The archive is an ordinary `.tar.gz`."""

import gzip
import io
import json
import os
import tarfile

import pytest
from rasa.engine.graph import GraphModelConfiguration, GraphSchema
from rasa.engine.storage.local_model_storage import LocalModelStorage
from rasa.shared.core.domain import Domain
from rasa.shared.data import TrainingType
from tarsafe import TarSafeException

from hvd_rasa.cluster.installation import version_of
from hvd_rasa.frameworks.rasa.graph.archive import patches, write_archive
from hvd_rasa.util.patching import installed

FILES = {"weights": os.urandom(3_500_000), "words": b"a word, " * 500_000, "empty": b""}


@pytest.fixture
def archive(tmp_path):
    storage, path = tmp_path / "storage", tmp_path / "model.tar.gz"
    storage.mkdir()
    for name, content in FILES.items():
        (storage / name).write_bytes(content)
    empty = GraphSchema({})
    model = GraphModelConfiguration(empty, empty, TrainingType.BOTH, "test", "en", None, "nlu")
    write_archive(LocalModelStorage(storage), path, model, Domain.empty())
    (tmp_path / "out").mkdir()
    return path


def test_it_reads_as_a_stream_and_is_compressed(archive):
    with tarfile.open(archive, "r|gz") as tar:
        read = {member.name: tar.extractfile(member).read() for member in tar if member.isfile()}
    assert all(read[f"components/{name}"] == content for name, content in FILES.items())
    gzip.decompress(archive.read_bytes())  # Unlike the stream, this checks the sum and the size.
    assert archive.stat().st_size < 5_000_000


def test_it_says_who_trained_it_and_is_read_as_stock_reads_it(archive):
    with tarfile.open(archive, "r|gz") as tar:
        assert json.load(tar.extractfile(tar.next()))["hvd_rasa_version"] == version_of("hvd-rasa")
    stocks = LocalModelStorage.metadata_from_archive(archive).as_dict()
    with installed(patches()):
        assert LocalModelStorage.metadata_from_archive(archive).as_dict() == stocks
        _, metadata = LocalModelStorage.from_model_archive(archive.with_name("out"), archive)
    assert metadata.as_dict() == stocks
    assert {path.name: path.read_bytes() for path in archive.with_name("out").iterdir()} == FILES


@pytest.mark.parametrize("fault", ["cut short", "no archive", "a path that leads out"])
def test_a_bad_archive_gets_stocks_error(archive, fault):
    error = tarfile.ReadError if fault == "no archive" else EOFError
    archive.write_bytes(b"text" if fault == "no archive" else archive.read_bytes()[:2_000_000])
    if fault == "a path that leads out":
        error = TarSafeException
        with tarfile.open(archive, "w:gz") as tar:
            tar.addfile(tarfile.TarInfo("../outside"), io.BytesIO())
    with installed(patches()), pytest.raises(error):
        LocalModelStorage._extract_archive_to_directory(archive, archive.with_name("out"))
    assert not archive.with_name("outside").exists()
