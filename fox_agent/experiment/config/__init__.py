"""A run's settings: their schema, and how defaults, files and keywords are resolved."""
