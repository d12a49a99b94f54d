"""A rank's cores, memory and GPU."""
