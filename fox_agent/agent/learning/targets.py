"""Feeds the support the values that are being learned: the targets of the rows in replay."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from fox_agent.agent.learning.base import Optimization
from fox_agent.agent.learning.learner import Learner
from fox_agent.agent.learning.spread import evenly, spread_batches
from fox_agent.agent.model.network import evaluating
from fox_agent.agent.rollout.outliers import RewardLimit
from fox_agent.replay.transitions import TransitionBatch
from fox_callbacks import Normalizer, Support

_ROWS, _DRAWS = 1_024, 4
_EXTREMES = 8  # rows of each kind, and copies of each end
# A softmax leaves a little on every atom. Counting that as a target would keep the ends for ever.
_STRAY = 0.005
_BACKUPS = 10  # about as many as an epoch makes
_TOLERANCE, _LATE_TOLERANCE = 0.1, 0.4  # shares of the values' range


def feed_targets(
    learner: Learner, optimization: Optimization, limit: RewardLimit, progress: float
) -> bool:
    """Replace what the support holds, if it is out of date. False if the loss names no targets.

    The body is draws from the targets of rows spread evenly over replay, whatever their priority.
    The ends also reach the mean targets of the rows with the lowest and highest outcomes, so that
    a loss that is rare but real stays in range.
    """
    policy, replay = learner.policy, learner.replay
    assert replay is not None
    assert policy.support is not None
    slots, rewards, discounts = replay.outcomes()
    bound = limit.for_sums(learner.settings.n_steps)
    rewards = rewards.clip(-bound, bound)

    def targets(batches: Iterable[TransitionBatch]) -> tuple[Tensor, Tensor] | None:
        parts = []
        for batch in map(learner.local, batches):
            with evaluating(policy.network):
                loss = learner.loss(
                    batch._replace(reward=batch.reward.clamp(-bound, bound)), optimization
                )
            if loss.points is None or loss.probs is None:
                return None
            parts.append((loss.points.detach().expand_as(loss.probs), loss.probs.detach()))
        points, probs = map(torch.cat, zip(*parts, strict=True))
        return points, probs

    if (body := targets(spread_batches(replay, slots, _ROWS))) is None:
        return False
    draws = _draws(*body)
    low, typical, high = draws.quantile(draws.new_tensor([_STRAY, 0.5, 1 - _STRAY]), dim=0)
    outcomes = rewards + discounts * policy.to_raw(typical).mean()
    highest = len(outcomes) - 1 - _lowest(-outcomes[::-1])[::-1]
    extremes = targets([replay.peek(slots[np.concatenate([_lowest(outcomes), highest])])])
    assert extremes is not None
    means = torch.mul(*extremes).sum(-1)
    # Targets beyond an end were made from atoms that stop there, so the values lie further out.
    atoms, most = policy.support.atoms, (high - low) / 2
    backups = 1 / max(1 - float(discounts.mean()), 1 / _BACKUPS) - 1
    below = (backups * (atoms[:, 0] - low)).clamp(min=0).minimum(most)
    above = (backups * (high - atoms[:, -1])).clamp(min=0).minimum(most)
    ends = torch.stack(
        [(low - below).minimum(means.amin(0)), (high + above).maximum(means.amax(0))]
    )
    values = torch.cat([draws.clamp(low, high), ends.repeat(_EXTREMES, 1)])
    # Moving atoms disturbs the network a little, and late in a run it can no longer recover.
    tolerance = min(_TOLERANCE / max(1 - progress, 1e-9), _LATE_TOLERANCE)
    if not _still_fit(policy.support, policy.normalizer, values, tolerance):
        policy.support.forget()
        policy.support.observe(policy.normalizer.denormalize(values))
    return True


def _lowest(values: np.ndarray) -> np.ndarray:
    """Where the few lowest are, the earliest of any that tie, without sorting them all."""
    last = min(_EXTREMES, len(values)) - 1
    (candidates,) = np.nonzero(values <= np.partition(values, last)[last])
    return candidates[np.argsort(values[candidates], kind="stable")[:_EXTREMES]]


def _still_fit(support: Support, units: Normalizer, values: Tensor, tolerance: float) -> bool:
    """Whether the atoms cover `values`, and were placed from ones with much the same deciles."""
    held = support.returns.rows()
    if not support.placed or held.shape != values.shape:
        return False
    levels = torch.linspace(0, 1, 11, device=values.device)
    then, now = (each.quantile(levels, dim=0) for each in (units(held.to(values)), values))
    room = tolerance * (now[-1] - now[0])
    beyond = (support.atoms[:, 0] - now[0]).maximum(now[-1] - support.atoms[:, -1])
    return bool(((now - then).abs() <= room).all() and (beyond <= room / 10).all())


def _draws(points: Tensor, probs: Tensor) -> Tensor:
    """(rows, branches, n) distributions as (rows * draws, branches) values."""
    rows, branches, count = probs.shape
    levels = probs.new_tensor(evenly(rows * _DRAWS)).view(rows, 1, _DRAWS).expand(-1, branches, -1)
    chosen = torch.searchsorted(probs.cumsum(-1), levels.contiguous()).clamp_(max=count - 1)
    return points.gather(2, chosen).transpose(1, 2).reshape(-1, branches)
