"""Decides what of an earlier training is used again.

Rasa's own keys leave out much that changes a model: the order of examples, roles and some actions
in stories, `use_entities`, a language model's files, a component's helpers. So `keys.py` makes
others, `reads.py` finds what a component takes from outside the graph, and `entries.py` keeps the
results in Rasa's cache. None of stock's entries is read.
"""
