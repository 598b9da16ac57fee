"""Prioritized replay for unmodified Stable-Baselines3 algorithms."""

import importlib.util

if importlib.util.find_spec("stable_baselines3") is None:
    raise ModuleNotFoundError(
        "fox_agent.sb3 needs Stable-Baselines3. Install it with: pip install 'fox-agent[sb3]'",
        name="stable_baselines3",
    )

from fox_agent.sb3.buffer import PrioritizedReplayBuffer
from fox_agent.sb3.callback import PrioritizedReplayCallback

__all__ = ["PrioritizedReplayBuffer", "PrioritizedReplayCallback"]
