"""Making and stepping envs, exploration, and collecting transitions."""
