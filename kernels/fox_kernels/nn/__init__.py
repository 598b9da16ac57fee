"""Numba kernels for training a small Q-network on the CPU, without autograd."""
