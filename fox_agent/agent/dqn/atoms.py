"""Feeds the support the values that are being learned: the targets of the rows in replay."""

import warnings
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor, nn

from fox_agent.agent.distributed import ProcessGroup
from fox_agent.agent.dqn.learner import Learner
from fox_agent.agent.model.network import LookupLinear, QNetwork, evaluating
from fox_agent.agent.rollout.returns import RewardLimit
from fox_agent.agent.training import Optimization
from fox_agent.replay.transitions import TransitionBatch, TransitionReplay
from fox_callbacks import Normalizer, Support
from fox_kernels import project

_ROWS, _DRAWS = 1_024, 4
_EXTREMES = 8  # rows of each kind, and copies of each end
# A softmax leaves a little on every atom. Counting that as a target would keep the ends for ever.
_STRAY = 0.005
_BACKUPS = 10  # about as many as an epoch makes
_TOLERANCE, _LATE_TOLERANCE = 0.1, 0.4  # shares of the values' range

_STATES, _ITERATIONS = 768, 25
_UNSEEN = 0.1  # an atom beyond the old range starts with this share of the nearest one's mass
_RIDGE = 1e-3
_MEAN_WEIGHT = 30.0  # of the means' squared drift, in variances, beside the cross-entropy
_CLOSE = 1e-3  # of the atoms' range: means that have drifted less are left alone

_CHUNK = 256
_GOLDEN = (5**0.5 - 1) / 2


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


@torch.inference_mode(False)
@torch.no_grad()
def follow_atoms(learner: Learner, old: Tensor, group: ProcessGroup) -> None:
    """`old` is where the atoms were. Every process calls this together."""
    policy = learner.policy
    assert policy.support is not None
    new, network = policy.support.atoms, policy.network
    if ((new - old).abs().amax(1) < 1e-3 * old.diff().median(1).values).all():
        return  # the same atoms, but for the rounding of a change of units
    last = network.last
    if type(last) not in (nn.Linear, LookupLinear) or list(last.state_dict()) != ["weight", "bias"]:
        warnings.warn(
            "The atoms have moved, and the predictions with them: they can be kept only under a "
            "last layer that is a plain nn.Linear with a bias.",
            stacklevel=2,
        )
        return
    # Without states, or with too few for so many weights, re-binning has to do.
    can_fit = learner.replay and type(last) is nn.Linear and last.in_features < _STATES // 2
    probed = _probe(learner) if can_fit else None
    mixing, log_mass = _rebinning(old, new)
    for each in (network, learner.target):
        _rebin(each, mixing, log_mass)

    change = last.weight.new_zeros(last.in_features + 1, last.out_features)
    if probed is not None:
        features, logits = probed
        probs = logits.softmax(-1).transpose(1, 2).flatten(0, 1)
        wanted = project(new, old.expand_as(probs), probs).unflatten(0, (len(logits), -1))
        change = _fitted_change(network, features, wanted.transpose(1, 2), new, ~policy.padding)
    group.average(change)
    for layer in (last, learner.target.last):  # the two networks are nearly alike
        layer.weight.add_(change[:-1].T)
        layer.bias.add_(change[-1])


def _probe(learner: Learner) -> tuple[Tensor, Tensor] | None:
    """The last layer's inputs and the outputs, on states spread over replay.

    None if a user's `forward` makes something else of that layer, which a fit would take in twice.
    """
    policy, replay = learner.policy, learner.replay
    assert replay is not None
    features, logits = [], []
    for batch in spread_batches(replay, replay.outcomes()[0], _STATES):
        obs = {name: part.cpu().numpy() for name, part in batch.obs.items()}
        with policy.network.last.register_forward_pre_hook(lambda _, x: features.append(x[0])):
            logits.append(policy.outputs(obs))
        if len(features) != len(logits) or len(features[-1]) != len(batch.reward):
            return None
    inputs, outputs = torch.cat(features).float(), torch.cat(logits)
    is_plain = torch.allclose(
        policy.network.combine(policy.network.last(inputs)), outputs, atol=1e-3
    )
    return (inputs, outputs) if is_plain else None


def _rebinning(old: Tensor, new: Tensor) -> tuple[Tensor, Tensor]:
    """(branches, new, old) weights that sum to 1, and the log of each new bin's share of mass."""

    def edges(atoms: Tensor) -> Tensor:
        first, last = 2 * atoms[:, :1] - atoms[:, 1:2], 2 * atoms[:, -1:] - atoms[:, -2:-1]
        extended = torch.cat([first, atoms, last], 1)
        return (extended[:, 1:] + extended[:, :-1]) / 2

    before, after = edges(old.cpu().double()), edges(new.cpu().double())
    after[:, 0], after[:, -1] = -torch.inf, torch.inf  # the ends take all that is beyond them
    below = ((after[:, :, None] - before[:, None, :-1]) / before.diff()[:, None]).clamp(0, 1)
    shares = below.diff(dim=1)
    outside = shares.sum(-1) < 1e-9
    for end, beyond in ((0, new < old[:, :1]), (-1, new > old[:, -1:])):
        unseen = outside & beyond.cpu()
        shares[..., end] += unseen * _UNSEEN / unseen.sum(1, keepdim=True).clamp(min=1)
    shares += 1e-12
    mass = shares.sum(-1, keepdim=True)
    return (shares / mass).to(new), mass.log().to(new)


def _rebin(network: QNetwork, mixing: Tensor, log_mass: Tensor) -> None:
    """A shift of every row of a dueling layer shifts its outputs by as much."""
    weight, bias = (each.view(*network.shape, -1) for each in network.last.parameters())
    weight.copy_(mixing.unsqueeze(1) @ weight)
    bias.copy_(mixing.unsqueeze(1) @ bias + log_mass.unsqueeze(1))


def _fitted_change(
    network: QNetwork, features: Tensor, wanted: Tensor, atoms: Tensor, real: Tensor
) -> Tensor:
    """(features + 1, outputs) to add to the layer. The features are whitened for the fit.

    The states go last, where a softmax over a few dozen atoms is several times quicker.
    """
    last = torch.nn.functional.linear(features, network.last.weight, network.last.bias)
    change = last.new_zeros(features.shape[1] + 1, last.shape[1])
    start, wanted = (
        each.permute(1, 2, 3, 0).contiguous() for each in (network.combine(last), wanted)
    )
    shares = real[..., None, None] / (len(features) * real.sum())
    # On a range of 1, so that nothing here depends on the values' size.
    atoms = ((atoms - atoms[:, :1]) / (atoms[:, -1:] - atoms[:, :1]))[:, None, :, None]
    weights, means = wanted * shares, atoms.mT @ wanted
    variance = (weights * (atoms - means).square()).sum() + _CLOSE**2
    if (shares * (atoms.mT @ start.softmax(2) - means).square()).sum() < _CLOSE**2:
        return change
    inputs = torch.cat([features, torch.ones_like(features[:, :1])], 1).cpu().double()
    gram = inputs.T @ inputs / len(inputs)
    gram += _RIDGE * gram.diagonal().mean() * torch.eye(len(gram))
    whitening = torch.linalg.inv(torch.linalg.cholesky(gram)).T
    white, whitening = (inputs @ whitening).to(features), whitening.to(features)
    pull = _MEAN_WEIGHT * shares / variance

    def misfit() -> Tensor:
        """The cross-entropy plus the means' drift. Autograd would take three times as long."""
        combined = network.combine(change).flatten(1)
        with torch.no_grad():
            logits = torch.addmm(start.flatten(0, 2), combined.T, white.T).view_as(start)
            log_probs = logits.log_softmax(2)
            probs = log_probs.exp()
            drift = (found := atoms.mT @ probs) - means
            slope = 2 * pull * drift
            grad = torch.addcmul(shares - slope * found, slope, atoms).mul_(probs).sub_(weights)
            loss = (pull * drift.square()).sum() - weights.flatten() @ log_probs.flatten()
        (change.grad,) = torch.autograd.grad(combined, change, (grad.flatten(0, 2) @ white).T)
        change.grad = change.grad.contiguous()
        return loss

    optimizer = torch.optim.LBFGS(
        [change.requires_grad_()], max_iter=_ITERATIONS, line_search_fn="strong_wolfe"
    )
    optimizer.step(misfit)
    return (whitening @ change).nan_to_num_(0, 0, 0)


def evenly(count: int) -> np.ndarray:
    """Numbers in [0, 1) that are evenly spread, yet in step with no period, such as the envs'."""
    return (np.arange(count) + 0.5) * _GOLDEN % 1


def spread_batches(
    replay: TransitionReplay, slots: np.ndarray, count: int
) -> Iterator[TransitionBatch]:
    """`count` rows spread evenly over `slots`, in batches small enough for any network."""
    chosen = slots[(evenly(count) * len(slots)).astype(np.int64)]
    return map(replay.peek, np.array_split(chosen, -(-count // _CHUNK)))
