"""Evaluation scores whole games, on the env that was asked for, and records each of them."""

import functools
import sys
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv
from gymnasium.wrappers import ClipReward, NormalizeReward, RecordVideo, TimeLimit, vector

from fox_agent import C51
from fox_agent.agent.lightning import schedule
from fox_agent.errors import InvalidInputError
from fox_agent.experiment import train
from tests.agent.tiny import Counting, Cue, small_agent, trained
from tests.experiment.conftest import TINY

ID, WHOLE = "Arcade-v0", 30
SCREEN, STACK = (9, 7, 3), (4, 5, 5)


class Arcade(gym.Env):
    """Three lives of two steps, each of which pays 5."""

    action_space = spaces.Discrete(2)

    def __init__(self, difficulty=0, obs_type="rgb", episodic_life=False):
        self.observation_space = spaces.Box(0, 255, (8,) if obs_type == "ram" else SCREEN, np.uint8)
        self.episodic_life, self.length = episodic_life, 2 if episodic_life else 6

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observation_space.low.copy(), {}

    def step(self, action):
        self.steps += 1
        return self.observation_space.low.copy(), 5.0, self.steps == self.length, False, {}


class ArcadeVector(VectorEnv):
    """As Atari's: it alone preprocesses frames, clips by default, and cannot be copied."""

    single_observation_space = spaces.Box(0, 255, STACK, np.uint8)
    single_action_space = spaces.Discrete(2)

    def __init__(self, num_envs, episodic_life=False, reward_clipping=True):
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}
        self.num_envs, self.length = num_envs, 2 if episodic_life else 6
        self.pay = np.full(num_envs, 1.0 if reward_clipping else 5.0)
        self.frames = np.zeros((num_envs, *STACK), np.uint8)

    def __deepcopy__(self, memo):
        raise TypeError("its state is in compiled code")

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.frames, {}

    def step(self, actions):
        self.steps = (self.steps + 1) % (self.length + 1)
        over = np.full(self.num_envs, self.steps == self.length)
        return self.frames, self.pay * (self.steps > 0), over, np.zeros_like(over), {}


class EpisodicLifeEnv(gym.Wrapper):
    def step(self, action):
        obs, reward, _, truncated, info = self.env.step(action)
        return obs, reward, self.unwrapped.steps % 2 == 0, truncated, info


class Preprocessing(EpisodicLifeEnv):
    terminal_on_life_loss = False

    def __init__(self, env):
        super().__init__(env)
        self.terminal_on_life_loss = True

    def step(self, action):
        return (super() if self.terminal_on_life_loss else self.env).step(action)


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    spec = gym.envs.registration.EnvSpec(ID, Arcade, vector_entry_point=ArcadeVector)
    monkeypatch.setitem(gym.registry, ID, spec)


def shape_seen(agent):
    (leaf,) = agent._envs.layout.observations.leaves.values()
    return leaf.shape


def clipped():
    return TimeLimit(ClipReward(EpisodicLifeEnv(Arcade()), -1, 1), 99)


def test_training_keeps_its_options_and_validation_and_evaluation_score_whole_games(tmp_path):
    agent = trained(ID, 1, env_kwargs={"episodic_life": True})
    logged = agent.trainer.callback_metrics
    assert (logged["train/return"], logged["val/return"]) == (2, WHOLE)
    agent.save(tmp_path / "agent.ckpt")
    for each in (agent, C51.load_from_checkpoint(tmp_path / "agent.ckpt")):
        assert [*each.evaluate(episodes=1), *each.evaluate(ID, 1)] == [WHOLE, WHOLE]


def test_so_does_a_run(tmp_path):
    settings = TINY | {"epochs": 1, "env_kwargs": {"episodic_life": True}, "episodes": 2}
    run = train(ID, out=tmp_path / "run", progress=False, **settings)
    assert run.metrics["mean_return"] == WHOLE


@pytest.mark.filterwarnings("ignore:The wrapper NormalizeReward keeps running statistics")
@pytest.mark.parametrize(
    "make",
    [
        clipped,
        lambda: type("Mine", (ClipReward,), {})(Arcade(), -1, 1),
        functools.partial(ArcadeVector, 1, episodic_life=True),
        lambda: NormalizeReward(Preprocessing(Arcade())),
        functools.partial(Arcade, episodic_life=True),
        lambda: gym.make(ID, episodic_life=True),
        lambda: gym.make_vec(ID, 4, episodic_life=True),
        lambda: vector.ClipReward(SyncVectorEnv([clipped] * 4), 0, 0.5),
        lambda: AsyncVectorEnv([clipped]),
    ],
)
def test_the_options_are_off_wherever_an_env_function_sets_them(make):
    agent = small_agent(make, num_envs=None)
    assert [agent.validate(), *agent.evaluate(make, 1)] == [WHOLE, WHOLE]


@pytest.mark.parametrize("make", [clipped, lambda: gym.make_vec(ID, 1, episodic_life=True)])
def test_an_instance_is_scored_without_them_and_left_as_it_was(make):
    agent = trained(env := make(), 1, num_envs=None)
    assert [agent.validate(), *agent.evaluate(env, 1)] == [WHOLE, WHOLE]
    assert agent.trainer.callback_metrics["train/return"] == 2
    env.reset(seed=0)
    assert env.step(np.zeros(1, int))[1] == 1


class OneLife(Arcade):
    def __init__(self):
        super().__init__(episodic_life=True)


@pytest.mark.parametrize(
    "make",
    [
        lambda: ArcadeVector(1, episodic_life=True),
        lambda: TimeLimit(Arcade(episodic_life=True), 99),
        lambda: AsyncVectorEnv([OneLife]),
    ],
)
def test_options_that_cannot_be_turned_off_get_a_warning(make):
    advice = "episodic_life.* cannot be turned off. Pass its id, or an eval_env"
    with pytest.warns(UserWarning, match=advice):
        agent = small_agent(make, num_envs=None)
    with pytest.warns(UserWarning, match=advice):
        agent.evaluate(make, 1)


def test_an_eval_env_answers_that_warning():
    whole = ArcadeVector(1, reward_clipping=False)
    agent = small_agent(lambda: ArcadeVector(1, True), eval_env=whole, num_envs=None)
    assert agent.validate() == WHOLE


def test_an_option_may_be_given_as_a_number():
    assert small_agent(ID, env_kwargs={"reward_clipping": 1}).validate() == WHOLE


def test_a_value_that_the_vector_env_refuses_is_told_from_a_keyword_that_it_lacks():
    def strict(num_envs, episodic_life=False):
        if not isinstance(episodic_life, bool):
            raise TypeError("incompatible function arguments")
        return ArcadeVector(num_envs, episodic_life)

    gym.registry[ID].vector_entry_point = strict
    with pytest.raises(InvalidInputError, match=r"type of episodic_life=1 \(by default False\)\.$"):
        small_agent(ID, env_kwargs={"episodic_life": 1})
    with pytest.raises(InvalidInputError, match="not take difficulty=1, and"):
        small_agent(ID, env_kwargs={"episodic_life": 1, "difficulty": 1})


def test_one_that_cannot_be_copied_is_refused():
    env = vector.RecordEpisodeStatistics(gym.make_vec(ID, 1))
    with pytest.raises(InvalidInputError, match=r"clips .* Pass an id or a function"):
        small_agent(ID).evaluate(env)


@pytest.mark.parametrize(("asked", "score"), [("episodic_life", 10), ("reward_clipping", 6)])
def test_an_option_that_is_asked_for_in_evaluation_stays(asked, score):
    agent = small_agent(ID, env_kwargs={"episodic_life": True}, eval_env_kwargs={asked: True})
    assert agent.validate() == score


@pytest.mark.parametrize("env_kwargs", [{}, {"episodic_life": True}, {"reward_clipping": False}])
def test_async_envs_keeps_the_observations_of_the_native_vector_env(env_kwargs):
    agent = small_agent(ID, env_kwargs=env_kwargs, async_envs=True)
    assert (shape_seen(agent), agent.validate()) == (STACK, WHOLE)


@pytest.mark.parametrize("others", [{}, {"reward_clipping": False}])
@pytest.mark.parametrize("name", ["max_episode_steps", "difficulty", "disable_env_checker"])
def test_a_keyword_that_would_swap_in_another_env_is_refused(name, others):
    with pytest.raises(InvalidInputError, match=f"not take {name}=1, .*episodic_life, reward_clip"):
        small_agent(ID, env_kwargs={name: 1} | others)


def test_the_single_env_serves_a_keyword_that_asks_for_other_observations():
    assert shape_seen(small_agent(ID, env_kwargs={"obs_type": "ram"})) == (8,)


def test_and_a_stored_agent_that_was_trained_on_it(tmp_path):
    small_agent(Arcade).save(tmp_path / "agent.ckpt")
    agent = C51.load_from_checkpoint(tmp_path / "agent.ckpt", env=ID, env_kwargs={"difficulty": 1})
    assert (shape_seen(agent), *agent.evaluate(episodes=1)) == (SCREEN, WHOLE)


class Filmed(Counting):
    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    render_mode = "rgb_array"

    def reset(self, *, seed=None, options=None):
        self.length = 1 + (seed or 0) % 3
        return super().reset(seed=seed)

    def render(self):
        return np.zeros((2, 2, 3), np.uint8)


@pytest.fixture
def filmed(tmp_path, monkeypatch):
    """Makes the real `RecordVideo`, over an encoder that writes the number of frames."""

    def clip(frames, fps):
        return SimpleNamespace(
            write_videofile=lambda path, logger: Path(path).write_text(str(len(frames)))
        )

    for name in ("moviepy", "moviepy.video.io.ImageSequenceClip"):
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(ImageSequenceClip=clip))
    return lambda **options: RecordVideo(Filmed(), tmp_path, gc_trigger=None, **options)


@pytest.mark.filterwarnings("ignore:.*Overwriting existing videos")
@pytest.mark.parametrize(
    ("options", "episodes", "recorded"),
    [({}, 3, range(3)), ({}, 20, range(20)), ({"episode_trigger": lambda n: n % 2}, 4, [1, 3])],
)
def test_each_episode_gets_its_own_video(filmed, tmp_path, options, episodes, recorded):
    small_agent(Counting).evaluate(lambda: filmed(**options), episodes)
    videos = {path.name: int(path.read_text()) for path in tmp_path.iterdir()}
    assert videos == {f"rl-video-episode-{n}.mp4": 2 + n % 3 for n in recorded}


@pytest.mark.filterwarnings("ignore:.*Overwriting existing videos")
def test_the_training_envs_and_validation_do_not_write_over_each_other(filmed, tmp_path):
    trained(lambda: filmed(episode_trigger=lambda n: n == 0), 1, num_envs=2)
    assert {path.name for path in tmp_path.iterdir()} == {
        f"rl-video{env}-episode-0.mp4" for env in ("", "-env-0", "-env-1")
    }


def test_an_evaluation_epsilon_makes_that_share_of_actions_random():
    def returns(epsilon):
        pay = lambda cue, action, random: float(action)  # noqa: E731
        agent = small_agent(lambda: Cue(cues=(0, 0), pay=pay), eval_epsilon=epsilon)
        return agent.evaluate(episodes=400)

    assert np.mean(returns(0.0) != returns(0.5)) == pytest.approx(0.25, abs=0.06)


@pytest.mark.parametrize(("share", "epochs"), [(0.2, [0, 5]), (None, [0, 1, 2, 3, 4, 5])])
def test_slow_validations_are_skipped_but_for_the_last(share, epochs, monkeypatch):
    clock, seen = [0.0], []

    def slow(agent):
        clock[0] += 100
        seen.extend([] if agent.trainer.sanity_checking else [agent.current_epoch])
        return 0.0

    monkeypatch.setattr(schedule, "monotonic", lambda: clock[0])
    trained(epochs=6, validation=slow, eval_time_share=share)
    assert seen == epochs
