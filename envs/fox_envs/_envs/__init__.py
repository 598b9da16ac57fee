"""The Gymnasium envs. Each is a `Simulation`, served as a single env and as a vector env."""
