"""Checkpoints, and the agents in them, without Lightning."""
