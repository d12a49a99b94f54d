"""Ranks, their devices, how they talk, and how they fail together."""
