"""Making and stepping envs, exploring, and collecting what happens."""
