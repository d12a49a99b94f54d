"""The CPU's kernels, which Numba compiles for the host's own instructions. See `compiler.py`."""
