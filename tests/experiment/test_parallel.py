import runpy
from pathlib import Path

import gymnasium as gym
import pytest

from tests.experiment.conftest import TINY

# No guard around its main code, and an env that only this script knows.
SCRIPT = f"""
import os, warnings
import gymnasium as gym
from gymnasium.envs.classic_control import CartPoleEnv
from fox_agent.experiment import train

class Mine(CartPoleEnv):
    def step(self, action):
        if os.getpid() != PARENT and not os.path.exists("nested"):
            open("nested", "w").close()
            gym.make_vec("CartPole-v1", 1, "async").close()  # as async_envs does, but sooner
            warnings.warn("a worker's caution")
        return super().step(action)

PARENT = os.getpid()
gym.register("Mine-v0", Mine, max_episode_steps=20)
with open("started", "a") as log:
    log.write("once")
steps = dict()
settings = {TINY} | dict(seeds=2, jobs=2, episodes=1, eval_episodes=1)
run = train("Mine-v0", progress=lambda s: steps.update([(s.seed, s.steps)]), **settings)
"""


def test_a_plain_script_trains_in_several_processes_and_hears_from_them(capfd):
    Path("script.py").write_text(SCRIPT)
    with pytest.warns(UserWarning, match="a worker's caution"):
        script = runpy.run_path("script.py", run_name="__main__")
    del gym.registry["Mine-v0"]
    assert script["steps"] == {0: 320, 1: 320}
    assert len(script["run"].metrics["seeds"]) == 2
    assert Path("started").read_text() == "once"
    assert capfd.readouterr() == ("", "")
