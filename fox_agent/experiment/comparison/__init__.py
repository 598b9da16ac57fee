"""The parts of `compare`: its envs, its agents, one evaluator, one run, and the result."""
