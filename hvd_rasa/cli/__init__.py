"""The `hvd-rasa` command."""
