"""Rasa's neural models, written down once as plain functions. Nothing here imports a framework.

A model has three parts. `pack` says, in NumPy, which rows a micro-batch has. `encode` computes
their embeddings and likelihoods, with the operations of an engine. `terms` describes the losses,
which look at the rows of the whole batch.
"""
