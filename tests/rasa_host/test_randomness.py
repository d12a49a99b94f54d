from hvd_rasa.hosts.rasa.step.randomness import pass_keys


def test_own_keys_all_differ_and_common_keys_differ_only_by_step():
    keys = {
        (step, rank, part): pass_keys(0, step, True, rank, part).tolist()
        for step in range(3)
        for rank in range(3)
        for part in range(3)
    }
    assert len({own for own, _ in keys.values()}) == 27
    assert len({(step, common) for (step, _, _), (_, common) in keys.items()}) == 3
    assert len({common for _, common in keys.values()}) == 3
