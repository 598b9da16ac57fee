"""The agents of a comparison. Settings, names and rules all become a function of (env, seed)."""

from __future__ import annotations

import copy
import dataclasses
import inspect
import pickle
import re
from collections.abc import Callable, Mapping
from typing import Any

import cloudpickle
import gymnasium as gym
import yaml

from fox_agent.agent.rollout.env_source import spaces_of
from fox_agent.agent.settings import C51Settings
from fox_agent.errors import InvalidInputError, Refusal, SettingTypeError
from fox_agent.experiment.comparison.tasks import Task
from fox_agent.experiment.config.schema import SETTINGS, parse_settings, read_yaml, suggestion

MAX_AGENTS = 50
_KINDS = ("c51", "sb3-dqn", "sb3-dqn-per", "random")
_PARTS = ("encoder", "exploration", "logs", "head")
_FORMS = "a dict of settings, a function of (env, seed), a rule of the observations, or a name"


@dataclasses.dataclass(frozen=True)
class FromSettings:
    """A `C51`. It makes its own envs, as many as its settings say."""

    settings: dict[str, Any]

    def __post_init__(self) -> None:
        for name in self.settings:
            if name in ("seed", "validation") or str(name).startswith(("eval_", "env")):
                raise InvalidInputError(f"{name} is the same for every agent: leave it out")
        plain = {n: v for n, v in self.settings.items() if n not in _PARTS or isinstance(v, str)}
        C51Settings.from_keywords(plain)

    def build(self, task: Task, seed: int) -> Any:
        from fox_agent.agent.c51 import C51

        env, kwargs = task.for_c51()
        settings = copy.deepcopy(self.settings)  # An encoder must not carry over between runs.
        return C51(env, env_kwargs=kwargs, seed=seed, eval_episodes=0, **settings)


@dataclasses.dataclass(frozen=True)
class StockDqn:
    """Stable-Baselines3's DQN, with its own buffer or with ours."""

    is_prioritized: bool
    keywords: dict[str, Any]

    def __post_init__(self) -> None:
        try:
            import fox_agent.sb3  # noqa: F401
        except ModuleNotFoundError as error:
            raise InvalidInputError(str(error)) from None
        from stable_baselines3 import DQN

        known = inspect.signature(DQN).parameters.keys() - {"env", "seed", "replay_buffer_class"}
        for name in self.keywords.keys() - known:
            raise InvalidInputError(f"DQN takes no {name!r} here. {suggestion(name, known)}")

    def __call__(self, env: gym.Env, seed: int) -> Any:
        from stable_baselines3 import DQN
        from stable_baselines3.common.preprocessing import is_image_space

        from fox_agent.sb3 import PrioritizedReplayBuffer

        space = env.observation_space
        policy = "CnnPolicy" if is_image_space(space) else "MlpPolicy"
        policy = "MultiInputPolicy" if isinstance(space, gym.spaces.Dict) else policy
        buffer = PrioritizedReplayBuffer if self.is_prioritized else None
        keywords: dict[str, Any] = {"policy": policy} | copy.deepcopy(self.keywords)
        return DQN(env=env, seed=seed, replay_buffer_class=buffer, **keywords)


@dataclasses.dataclass(frozen=True)
class FixedRule:
    """Each run gets its own copy, so that a rule's state cannot carry over."""

    rule: Callable[[Any], Any]

    def __call__(self, env: Any, seed: int) -> Callable[[Any], Any]:
        return pickle.loads(cloudpickle.dumps(self.rule))


def random_rule(env: Any, seed: int) -> Callable[[Any], Any]:
    space = copy.deepcopy(spaces_of(env)[1])
    space.seed(seed)
    return lambda obs: space.sample()


def agents_of(agents: Any) -> dict[str, Any]:
    """Each agent by its name, as `FromSettings` or as a function of (env, seed)."""
    if isinstance(agents, list | tuple) and all(isinstance(each, str) for each in agents):
        if len(set(agents)) < len(agents):
            raise InvalidInputError("an agent is named twice: leave one out")
        agents = dict(zip(agents, agents, strict=True))
    if not isinstance(agents, Mapping) or not 0 < len(agents) <= MAX_AGENTS:
        wanted = f'a dict of 1 to {MAX_AGENTS} agents by name, such as {{"c51": {{}}}}'
        raise SettingTypeError("agents", agents, wanted)
    parsed = {}
    for name, agent in agents.items():
        try:
            parsed[str(name)] = _parse(agent)
        except Refusal as error:
            error.args = (f"agent {name}: {error}",)
            raise
    return parsed


def _parse(agent: Any) -> Any:
    if isinstance(agent, Mapping):
        return FromSettings(dict(agent))
    if isinstance(agent, str):
        return _from_text(agent)
    # A model that is already made could not be given a seed or an env.
    if callable(agent) and not hasattr(agent, "predict"):
        parameters = inspect.signature(agent).parameters
        positional = [p for p in parameters.values() if p.kind <= p.VAR_POSITIONAL]
        required = [p for p in positional if p.default is p.empty]
        if len(required) == 2 or (len(required) < 2 and [*parameters][1:2] == ["seed"]):
            return agent
        if len(required) == 1 and required[0].name not in ("env", "seed"):
            return FixedRule(agent)
    raise SettingTypeError("it", agent, _FORMS)


def _from_text(text: str) -> Any:
    """Parse ``kind`` or ``kind:name=value,name=value``."""
    kind, _, pairs = text.partition(":")
    if kind not in _KINDS:
        advice = suggestion(kind, _KINDS) or "Settings follow a colon: c51:use_per=false,n_steps=1"
        raise InvalidInputError(f"the agents with names are {', '.join(_KINDS)}. {advice}")
    try:
        keywords = read_yaml("{" + re.sub(r"(\w)\s*=", r"\1: ", pairs) + "}")
    except yaml.YAMLError:
        keywords = None
    if keywords is None or (pairs and ("=" not in pairs or kind == "random")):
        raise InvalidInputError(f"{pairs!r} is not settings of {kind}, such as gamma=0.9,n_steps=1")
    if kind == "c51":
        known = [name for name, each in SETTINGS.items() if each.section == "agent"]
        return FromSettings(parse_settings(keywords, known, "is not the agent's. These are"))
    return random_rule if kind == "random" else StockDqn(kind == "sb3-dqn-per", keywords)
