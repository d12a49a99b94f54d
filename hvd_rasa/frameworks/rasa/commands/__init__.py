"""What runs on the job: `rasa` from `command.py`, and a call from Python from `calls.py`."""
