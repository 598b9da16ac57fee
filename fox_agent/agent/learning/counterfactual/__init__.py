"""Learning from every action's reward at once, for an env that can tell them."""
