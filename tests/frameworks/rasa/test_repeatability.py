"""What must not depend on the run, the transport or the plugin."""

import os

import numpy as np
import pytest

from tests.frameworks.rasa.projects import (
    assert_same_up_to_rounding,
    bare_diet,
    diet,
    make_project,
    ted,
    train,
    updates_in,
    weights_in,
)
from tests.ranks import horovodrun, mpirun

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    components = [diet(epochs=3, use_masked_language_model=True, drop_rate_attention=0.1)]
    policies = [ted(), {"name": "RulePolicy", "check_for_contradictions": False}]
    return make_project(tmp_path_factory.mktemp("project"), components, policies, ["forms.yml"])


def on_three_ranks(folder, name, **settings):
    # The budget cuts shares into micro-batches.
    settings.update(HVD_RASA_PLACEMENT="split", HVD_RASA_MEMORY_BUDGET="500K")
    return train(mpirun(3), folder, name, "--force", "--augmentation", "2", **settings)


@pytest.fixture(scope="module")
def first(folder):
    return on_three_ranks(folder, "first")


@pytest.mark.thorough
def test_same_seed_and_ranks_give_the_very_same_weights(first, folder):
    again = on_three_ranks(folder, "again")
    np.testing.assert_equal(weights_in(again.archive), weights_in(first.archive))


def test_ranks_that_share_no_memory_make_the_same_model(first, folder):
    timeline = folder / "timeline.json"
    apart = on_three_ranks(folder, "apart", HVD_RASA_TRANSPORT="horovod", HOROVOD_TIMELINE=timeline)
    assert "ALLREDUCE" in timeline.read_text()  # Horovod's own record of what it carried.
    assert_same_up_to_rounding(first.archive, apart.archive)


@pytest.mark.thorough
def test_plain_rasa_is_stock_and_makes_as_many_updates_of_the_same_tensors(first, folder):
    stock = train([], folder, "stock", "--force", "--augmentation", "2")
    assert "hvd-rasa: " not in stock.output
    # Balanced batching repeats a few examples at random.
    assert updates_in(first.archive) == pytest.approx(updates_in(stock.archive), abs=1)
    for component, tensors in weights_in(stock.archive).items():
        ours = weights_in(first.archive)[component]
        assert {n: np.shape(x) for n, x in ours.items()} == {
            n: np.shape(x) for n, x in tensors.items()
        }


def test_eight_ranks_on_batches_of_five_make_the_model_of_one(tmp_path):
    folder = make_project(tmp_path, [diet(epochs=1, batch_size=5, batch_strategy="sequence")])
    eight, one = (train(horovodrun(n), folder, f"on-{n}", "--force") for n in (8, 1))
    assert "trains on 8 ranks" in eight.output
    assert updates_in(eight.archive) == {"train_DIETClassifier4": 10}  # For 46 examples.
    assert_same_up_to_rounding(one.archive, eight.archive)


@pytest.mark.thorough
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can mount a small disk")
def test_weights_need_not_fit_in_dockers_shared_memory(tmp_path):
    make_project(tmp_path, [bare_diet(epochs=1, dense_dimension={"text": 4096, "label": 20})])
    script = 'mount -t tmpfs -o size=64m none /dev/shm && exec "$@"'
    done = train(["unshare", "--mount", "sh", "-c", script, "sh", *mpirun(2)], tmp_path, "m", "nlu")
    (tensors,) = weights_in(done.archive).values()
    assert "trains on 2 ranks" in done.output
    assert sum(np.size(x) for x in tensors.values()) * 4 > 64 << 20


@pytest.mark.thorough
def test_per_rank_batches_with_the_lossy_settings(tmp_path):
    classifier = diet(epochs=20, batch_size=6, batch_strategy="sequence", learning_rate=0.005)
    settings = {"HVD_RASA_COMPRESSION": "bfloat16", "HVD_RASA_PRECISION": "bfloat16"}
    folder = make_project(tmp_path, [classifier])
    done = train(mpirun(2), folder, "lossy", "nlu", HVD_RASA_BATCH_SIZE="per-rank", **settings)
    assert updates_in(done.archive) == {"train_DIETClassifier4": 20 * 4}
    assert float(done.output.rpartition("i_acc=")[2].split(",")[0]) > 0.9
