"""Learning from a table of every action's reward at every step."""
