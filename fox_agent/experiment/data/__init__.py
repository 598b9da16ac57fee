"""A run's inputs: price series, feature functions and a user's strategy."""
