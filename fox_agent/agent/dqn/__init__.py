"""Deep Q-learning from environment steps."""
