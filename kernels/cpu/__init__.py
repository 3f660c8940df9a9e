"""Numba kernels for training on a CPU."""
