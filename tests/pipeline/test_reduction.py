from types import SimpleNamespace

import tensorflow as tf

from hvd_rasa.pipeline.engine import variables


def test_the_gradients_that_the_same_ranks_hold_travel_in_one_vector(monkeypatch):
    """Plays rank 0. Rank 1 is its replica, and rank 2 has a layer that is tied to its own."""
    held = [["kernel", "tied", "own", "bias"], ["kernel", "tied", "bias"], ["tied"]]
    sent = []

    def allreduce(doing, *vectors):
        sent.append([int(vector.shape[0]) for vector in vectors])
        return [vector + 1 for vector in vectors]

    world = SimpleNamespace(rank=0, allgather=lambda doing, names: held)
    monkeypatch.setattr(variables, "world", lambda: world)
    monkeypatch.setattr(variables, "backend_among", lambda _: SimpleNamespace(allreduce=allreduce))
    precise = tf.constant([2**-40], tf.float64)
    sums = [tf.Variable(x) for x in ([[1.0, 2.0], [3.0, 4.0]], [5.0], [6.0], precise)]
    used = [True, False, False, False]
    variables.SharedVariables(held[0]).allreduce(sums, used)
    assert sent == [[4 + 1 + 2], [1 + 1]]
    assert [x.numpy().tolist() for x in sums] == [[[2, 3], [4, 5]], [6], [6], [1 + 2**-40]]
    assert used == [True, True, False, True]
