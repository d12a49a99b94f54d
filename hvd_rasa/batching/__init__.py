"""The plan: which examples each rank takes at each step. NumPy only; it never communicates."""
