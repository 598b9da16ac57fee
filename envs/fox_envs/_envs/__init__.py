"""The Gymnasium envs. Each is a `Simulation`, wrapped as a single env and as a vector env."""
