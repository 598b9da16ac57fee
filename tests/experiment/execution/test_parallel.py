import gc
import multiprocessing
import runpy
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import pytest

from fox_agent.experiment import train
from fox_agent.experiment.execution import parallel
from fox_agent.replay.guard import live_buffers
from tests.experiment.conftest import TINY, hourly_bars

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


@pytest.mark.parametrize(("platform", "count"), [("win32", 61), ("linux", 128)])
def test_a_pool_has_at_most_61_processes_on_windows(platform, count, monkeypatch):
    def pool(processes, *others):
        raise LookupError(processes)

    monkeypatch.setattr(parallel, "sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr(parallel, "cpu_count", lambda: 128)
    monkeypatch.setattr(parallel, "ProcessPoolExecutor", pool)
    with pytest.raises(LookupError, match=f"^{count}$"):
        train("CartPole-v1", seeds=2, progress=False, **TINY | {"jobs": None})


def test_a_daemonic_process_trains_its_seeds_in_turn(monkeypatch):
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    run = train("CartPole-v1", seeds=2, progress=False, **TINY | {"jobs": 2, "epochs": 1})
    assert len(run.metrics["seeds"]) == 2


@pytest.mark.parametrize("source", ["CartPole-v1", hourly_bars()], ids=["env", "prices"])
def test_no_finished_seeds_replay_is_still_held(source):
    def count(status=None):
        held.append(len(set(live_buffers()) - set(earlier)))

    earlier, held = live_buffers(), []
    gc.disable()
    try:
        train(source, seeds=5, progress=count, **TINY | {"epochs": 1})
        count()
    finally:
        gc.enable()
    assert (max(held), held[-1]) == (1, 0)
