"""Train a run's agents, locally or on a cluster, and evaluate them on held-out data."""
