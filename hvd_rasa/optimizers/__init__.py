"""Accumulation, the reduction of gradients, and LARS."""
