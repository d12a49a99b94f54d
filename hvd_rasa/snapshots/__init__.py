"""Training state on disk, so that a job that is stopped can go on."""
