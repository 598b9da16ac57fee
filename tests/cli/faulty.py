"""An env that fails on cue. Its id is `tests.cli.faulty:Faulty-v0`, in any process."""

import os
import signal
import time

import gymnasium as gym
import numpy as np


class TwoPartError(Exception):
    """Cannot be unpickled, like many a library's errors."""

    def __init__(self, part, state):
        super().__init__(f"the {part} is {state}")


class Faulty(gym.Env):
    observation_space = gym.spaces.Box(-1, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, fault):
        self.fault, self.steps = fault, 0

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        reward = 1.0 if self.steps != 15 else self.fail()
        return np.zeros(1, np.float32), reward, self.steps % 10 == 0, False, {}

    def fail(self):
        if self.fault == "raise":
            raise TwoPartError("simulator", "on fire")
        if self.fault == "pipe":
            raise BrokenPipeError("the simulator hung up")
        if self.fault == "hang":
            signal.raise_signal(signal.SIGTERM)
            signal.raise_signal(signal.SIGTERM)
            time.sleep(120)
        if self.fault.startswith("SIG") and not os.path.exists("signalled"):
            open("signalled", "w").close()
            signal.raise_signal(getattr(signal, self.fault))
        return float("nan") if self.fault == "NaN" else 1.0

    def close(self):
        with open("closed", "a") as log:
            log.write(f"{self.steps}\n")


gym.register("Faulty-v0", Faulty, disable_env_checker=True)
