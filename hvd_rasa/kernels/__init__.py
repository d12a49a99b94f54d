"""CPU kernels for the work that TensorFlow does slowly. NumPy in and out; no TensorFlow."""
