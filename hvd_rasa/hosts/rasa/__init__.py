"""Rasa 3.6. `command` is where a launched `rasa` starts, and `seams` lists what is replaced."""
