"""The default agent's update and acting on the CPU, without autograd.

On small networks, autograd and the dispatch of a hundred little operations cost several times
the arithmetic. Here torch does only the matrix products and the softmax, into buffers allocated
once, and Numba does the rest. `Learner.update` is the plain version, and a test holds them equal.
"""
