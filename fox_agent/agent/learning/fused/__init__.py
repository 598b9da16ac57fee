"""The agent's update and acting on the CPU, without autograd but for an encoder's own.

On small networks, autograd and the dispatch of a hundred little operations cost several times
the arithmetic. Here Numba kernels work in buffers that are allocated once. `Learner.update` is
the plain version, and a test holds them equal.
"""
