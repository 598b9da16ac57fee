"""A learner with a filled replay, built without Gymnasium, which GPU machines often lack."""

from functools import partial

import numpy as np
import torch

from fox_agent.agent.dqn.learner import Learner
from fox_agent.agent.dqn.update_path import GraphedUpdate, prepare_optimizer
from fox_agent.agent.model.policy import Policy
from fox_agent.agent.settings import C51Settings
from fox_agent.agent.spaces.layout import THRESHOLD, ActionLayout, Layout, Leaf, ObservationLayout
from fox_agent.agent.training import Optimization
from fox_agent.agent.variant import Variant
from fox_agent.replay.transitions import TransitionReplay

FEATURES, ACTIONS, ENVS = 32, 4, 64


class Rig:
    """`update()` makes one update, as a graph or not. Two rigs start out and are fed alike."""

    def __init__(
        self,
        backend,
        *,
        graph,
        stored,
        encoder=None,
        autocast=None,
        refresh_interval=50,
        fused=True,
        clip=True,
        **settings,
    ):
        settings = C51Settings(seed=0, **settings).for_envs(8)
        variant = Variant(threshold="input" if settings.cvar else None)
        observations = ObservationLayout({"obs": Leaf("vector", (FEATURES,))}, "obs")
        torch.manual_seed(0)
        self.policy = Policy(
            Layout(observations, ActionLayout((ACTIONS,))), settings, variant, encoder
        )
        self.learner = Learner(self.policy, settings).to(backend.device)
        self.replay = self.learner.replay = TransitionReplay(
            settings.buffer_size,
            num_envs=ENVS,
            n_steps=settings.n_steps,
            seed=0,
            backend=backend,
            beta_annealing_steps=1_000,
            cooldown=settings.per_cooldown,
            window_share=settings.per_window_share,
            refresh_interval=refresh_interval,
        )
        self._random = np.random.default_rng(0)
        self._obs = self._observe()
        for _ in range(stored // ENVS):
            self.step_envs()

        self.optimizer = torch.optim.Adam(self.policy.network.parameters(), eps=1e-6, fused=True)
        prepare_optimizer(self.optimizer, backend.device, graph)
        clip = partial(torch.nn.utils.clip_grad_norm_, max_norm=0.5) if clip else None
        fused = fused and self.policy.support is not None
        optimization = Optimization(self.optimizer, clip, autocast)
        if graph:
            self.update = GraphedUpdate(self.learner, optimization, fused)
        else:
            self.update = partial(self.learner.update, optimization, fused)

    def step_envs(self):
        random, following = self._random, self._observe()
        actions, rewards = random.integers(ACTIONS, size=(ENVS, 1)), random.normal(size=ENVS)
        terminated, truncated = random.random((2, ENVS)) < 0.02
        self.replay.add(self._obs, actions, rewards, following, terminated, truncated)
        self._obs = following

    def _observe(self):
        fields = {"obs": self._random.standard_normal((ENVS, FEATURES), np.float32)}
        if self.policy.variant.threshold:
            fields[THRESHOLD] = 20 * self._random.standard_normal((ENVS, 1), np.float32)
        return fields
