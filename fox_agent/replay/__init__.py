"""Prioritized experience replay for PyTorch. It needs neither Lightning nor Stable-Baselines3."""

from fox_agent.replay.buffer import Batch, PrioritizedReplay
from fox_agent.replay.transitions import SequenceBatch, TransitionBatch, TransitionReplay

__all__ = ["Batch", "PrioritizedReplay", "SequenceBatch", "TransitionBatch", "TransitionReplay"]
