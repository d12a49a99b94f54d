"""The update chain, from micro-batches' gradients to new weights.

    accumulate -> reduce -> skip if not finite -> hook -> apply

`reduction.py` has the first two links and `chain.py` the others. `synchroniser.py` joins them for a
`DistributedOptimizer`. An engine whose weights lie elsewhere brings its own reduce and apply.
"""
