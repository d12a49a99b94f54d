"""Replaces Keras's `fit` for one Rasa model. To follow a step, start at `epochs.py`."""
