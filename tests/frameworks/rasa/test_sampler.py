import numpy as np
import pytest
from rasa.utils.tensorflow.data_generator import RasaBatchDataGenerator
from rasa.utils.tensorflow.model_data import FeatureArray, RasaModelData

from hvd_rasa.frameworks.rasa.data.dataset import BatchSampler
from hvd_rasa.frameworks.rasa.fit.epochs import rate_scales


def generator(**options):
    labels = np.random.RandomState(0).choice(5, (103, 1), p=[0.6, 0.2, 0.1, 0.07, 0.03]) * 4
    data = {
        "label": {"ids": [FeatureArray(labels, 2)]},
        "n": {"n": [FeatureArray(np.arange(103), 1)]},
    }
    return RasaBatchDataGenerator(RasaModelData("label", "ids", data), [8, 30], 4, **options)


@pytest.mark.parametrize("strategy", ["sequence", "balanced"])
@pytest.mark.parametrize("drop_small_last_batch", [False, True])
@pytest.mark.parametrize("shuffle", [False, True])
def test_batches_are_stocks_as_they_grow(strategy, drop_small_last_batch, shuffle):
    def seed(epoch):
        np.random.seed(np.random.SeedSequence([1, epoch]).generate_state(4))

    options = {"batch_strategy": strategy, "drop_small_last_batch": drop_small_last_batch}
    seed(0)
    stock = generator(shuffle=shuffle, **options)
    sampler = BatchSampler(stock, seed=1, scale=1)
    for epoch in range(4):
        expected = [np.asarray(stock[step][0][1]).tolist() for step in range(len(stock))]
        assert [batch.tolist() for batch in sampler.batches(epoch)] == expected
        seed(epoch + 1)
        stock.on_epoch_end()


def test_order_depends_on_seed_and_epoch_alone():
    def order(seed, epoch):
        return np.concatenate(BatchSampler(generator(), seed, 1).batches(epoch)).tolist()

    assert order(1, 2) == order(1, 2) != order(2, 2) != order(2, 3)
    assert sorted(order(1, 2)) == list(range(103))


def test_rate_warms_up_to_its_scale():
    scales = np.concatenate([rate_scales(3, epoch, 2, warmup_epochs=2) for epoch in range(3)])
    assert scales.tolist() == [1.5, 2, 2.5, 3, 3, 3]
    assert rate_scales(3, 0, 2, warmup_epochs=0).tolist() == [3, 3]
