"""The archive is an ordinary `.tar.gz`."""

import gzip
import os
import tarfile

from rasa.engine.graph import GraphModelConfiguration, GraphSchema
from rasa.engine.storage.local_model_storage import LocalModelStorage
from rasa.shared.core.domain import Domain
from rasa.shared.data import TrainingType

from hvd_rasa.frameworks.rasa.graph.runner import write_archive


def test_it_reads_as_a_stream_and_is_compressed(tmp_path):
    files = {"weights": os.urandom(3_500_000), "words": b"a word, " * 500_000, "empty": b""}
    storage, archive = tmp_path / "storage", tmp_path / "model.tar.gz"
    storage.mkdir()
    for name, content in files.items():
        (storage / name).write_bytes(content)
    empty = GraphSchema({})
    model = GraphModelConfiguration(empty, empty, TrainingType.BOTH, "test", "en", None, "nlu")
    write_archive(LocalModelStorage(storage), archive, model, Domain.empty())

    with tarfile.open(archive, "r|gz") as tar:
        read = {member.name: tar.extractfile(member).read() for member in tar if member.isfile()}
    assert all(read[f"components/{name}"] == content for name, content in files.items())
    gzip.decompress(archive.read_bytes())  # Unlike the stream, this checks the sum and the size.
    assert archive.stat().st_size < 5_000_000
