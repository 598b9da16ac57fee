"""Prioritized experience replay for PyTorch. It needs neither Lightning nor Stable-Baselines3."""

from fox_agent.replay.buffer import Batch, PrioritizedReplay

__all__ = ["Batch", "PrioritizedReplay"]
