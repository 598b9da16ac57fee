"""Keeps the atoms on the learned values, and preserves predictions when the atoms move.

At each epoch's end, `observe_targets` gives the support a sample of TD targets, from which
`AtomWarmStart` places the atoms. If they move, `remap_output_layer` adapts both networks.
"""

import warnings
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor, nn

from fox_agent.agent.distributed import ProcessGroup
from fox_agent.agent.dqn.learner import Learner
from fox_agent.agent.model.network import LookupLinear, QNetwork, eval_mode
from fox_agent.agent.rollout.returns import RewardLimit
from fox_agent.agent.training import Optimization
from fox_agent.replay.transitions import TransitionBatch, TransitionReplay
from fox_callbacks import Normalizer, Support
from fox_kernels import project

_TARGET_ROWS, _SAMPLES_PER_ROW = 1_024, 4
_EXTREMES = 8  # rows taken from each tail, and copies of each end of the range
# Mass ignored in each tail. A softmax puts some on every atom, so the range would never shrink.
_TAIL_MASS = 0.005
_BACKUPS = 10  # about as many Bellman backups as an epoch achieves
_TOLERANCE, _LATE_TOLERANCE = 0.1, 0.4  # fractions of the values' range

_FIT_STATES, _FIT_ITERATIONS = 768, 25
_NEW_ATOM_MASS = 0.1  # atoms beyond the old range share this fraction of the nearest one's mass
_RIDGE = 1e-3
_MEAN_WEIGHT = 30.0  # of the means' squared drift (in variances), added to the cross-entropy
_MIN_DRIFT = 1e-3  # fraction of the atoms' range. Means that drifted less need no correction.

_CHUNK = 256
_GOLDEN = (5**0.5 - 1) / 2


def observe_targets(
    learner: Learner, optimization: Optimization, limit: RewardLimit, progress: float
) -> bool:
    """Replace the support's sample with current TD targets, unless the atoms still fit them.

    The bulk of the sample comes from rows spread evenly over replay, whatever their priority. Its
    ends also cover the mean targets of the rows with the lowest and highest outcomes, so that a
    rare but real loss stays in range. Return False if the loss gives no target distribution.
    """
    policy, replay = learner.policy, learner.replay
    assert replay is not None
    assert policy.support is not None
    slots, rewards, discounts = replay.outcomes()
    bound = limit.for_sums(learner.settings.n_steps)
    rewards = rewards.clip(-bound, bound)

    def targets(batches: Iterable[TransitionBatch]) -> tuple[Tensor, Tensor] | None:
        parts = []
        for batch in map(learner.to_device, batches):
            with eval_mode(policy.network):
                loss = learner.loss(
                    batch._replace(reward=batch.reward.clamp(-bound, bound)), optimization
                )
            if loss.points is None or loss.probs is None:
                return None
            parts.append((loss.points.detach().expand_as(loss.probs), loss.probs.detach()))
        points, probs = map(torch.cat, zip(*parts, strict=True))
        return points, probs

    if (bulk := targets(_spread_batches(replay, slots, _TARGET_ROWS))) is None:
        return False
    samples = _sample_targets(*bulk)
    levels = samples.new_tensor([_TAIL_MASS, 0.5, 1 - _TAIL_MASS])
    low, median, high = samples.quantile(levels, dim=0)
    outcomes = rewards + discounts * policy.to_raw(median).mean()
    highest = len(outcomes) - 1 - _lowest_indices(-outcomes[::-1])[::-1]
    extremes = targets([replay.peek(slots[np.concatenate([_lowest_indices(outcomes), highest])])])
    assert extremes is not None
    means = torch.mul(*extremes).sum(-1)
    # Targets past an end were bootstrapped from atoms that stop there, so extrapolate further.
    atoms, max_extension = policy.support.atoms, (high - low) / 2
    backups = 1 / max(1 - float(discounts.mean()), 1 / _BACKUPS) - 1
    below = (backups * (atoms[:, 0] - low)).clamp(min=0).minimum(max_extension)
    above = (backups * (high - atoms[:, -1])).clamp(min=0).minimum(max_extension)
    ends = torch.stack(
        [(low - below).minimum(means.amin(0)), (high + above).maximum(means.amax(0))]
    )
    values = torch.cat([samples.clamp(low, high), ends.repeat(_EXTREMES, 1)])
    # Moving atoms disturbs the network a little, and late in a run it can no longer recover.
    tolerance = min(_TOLERANCE / max(1 - progress, 1e-9), _LATE_TOLERANCE)
    if not _atoms_still_fit(policy.support, policy.normalizer, values, tolerance):
        policy.support.forget()
        policy.support.observe(policy.normalizer.denormalize(values))
    return True


def _lowest_indices(values: np.ndarray) -> np.ndarray:
    """Return the indices of the `_EXTREMES` lowest values, earliest first among ties."""
    last = min(_EXTREMES, len(values)) - 1
    (candidates,) = np.nonzero(values <= np.partition(values, last)[last])
    return candidates[np.argsort(values[candidates], kind="stable")[:_EXTREMES]]


def _atoms_still_fit(
    support: Support, normalizer: Normalizer, values: Tensor, tolerance: float
) -> bool:
    """Return whether the atoms cover `values`, and were placed from similar deciles."""
    pooled = support.returns.rows()
    if not support.placed or pooled.shape != values.shape:
        return False
    levels = torch.linspace(0, 1, 11, device=values.device)
    old, new = (each.quantile(levels, dim=0) for each in (normalizer(pooled.to(values)), values))
    slack = tolerance * (new[-1] - new[0])
    beyond = (support.atoms[:, 0] - new[0]).maximum(new[-1] - support.atoms[:, -1])
    return bool(((new - old).abs() <= slack).all() and (beyond <= slack / 10).all())


def _sample_targets(points: Tensor, probs: Tensor) -> Tensor:
    """Sample (rows, branches, n) distributions by inverse CDF, into (samples, branches)."""
    rows, branches, count = probs.shape
    levels = probs.new_tensor(_golden_sequence(rows * _SAMPLES_PER_ROW))
    levels = levels.view(rows, 1, _SAMPLES_PER_ROW).expand(-1, branches, -1)
    chosen = torch.searchsorted(probs.cumsum(-1), levels.contiguous()).clamp_(max=count - 1)
    return points.gather(2, chosen).transpose(1, 2).reshape(-1, branches)


@torch.inference_mode(False)
@torch.no_grad()
def remap_output_layer(learner: Learner, old: Tensor, group: ProcessGroup) -> None:
    """Adapt both networks' last layers after the atoms moved from `old`. A collective call.

    The logits are re-binned onto the new atoms. A correction is then fitted so that the predictions
    match the projection of the old ones.
    """
    policy = learner.policy
    assert policy.support is not None
    new, network = policy.support.atoms, policy.network
    # Not `median`, which has no deterministic kernel on CUDA.
    median_gap = old.diff().quantile(0.5, 1, interpolation="lower")
    if ((new - old).abs().amax(1) < 1e-3 * median_gap).all():
        return  # the atoms only changed by the rounding of a PopArt update
    last = network.last
    if type(last) not in (nn.Linear, LookupLinear) or list(last.state_dict()) != ["weight", "bias"]:
        warnings.warn(
            "The atoms have moved, which changed the predictions: they can be preserved only with "
            "a last layer that is a plain nn.Linear with a bias.",
            stacklevel=2,
        )
        return
    # Only re-bin if there are no states to fit on, or too few for this many weights.
    can_fit = learner.replay and type(last) is nn.Linear and last.in_features < _FIT_STATES // 2
    probed = _probe_last_layer(learner) if can_fit else None
    mixing, log_mass = _rebinning(old, new)
    for each in (network, learner.target):
        _rebin(each, mixing, log_mass)

    change = last.weight.new_zeros(last.in_features + 1, last.out_features)
    if probed is not None:
        features, logits = probed
        probs = logits.softmax(-1).transpose(1, 2).flatten(0, 1)
        target_probs = project(new, old.expand_as(probs), probs).unflatten(0, (len(logits), -1))
        change = _fit_correction(
            network, features, target_probs.transpose(1, 2), new, ~policy.padding
        )
    group.average(change)
    for layer in (last, learner.target.last):  # the target is close enough to share the fit
        layer.weight.add_(change[:-1].T)
        layer.bias.add_(change[-1])


def _probe_last_layer(learner: Learner) -> tuple[Tensor, Tensor] | None:
    """Return the last layer's inputs and the network's outputs, on states spread over replay.

    Return None if a custom `forward` transforms the outputs, as the fit would apply that twice.
    """
    policy, replay = learner.policy, learner.replay
    assert replay is not None
    features, logits = [], []
    for batch in _spread_batches(replay, replay.outcomes()[0], _FIT_STATES):
        obs = {name: part.cpu().numpy() for name, part in batch.obs.items()}
        with policy.network.last.register_forward_pre_hook(lambda _, x: features.append(x[0])):
            logits.append(policy.stage_outputs(obs))
        if len(features) != len(logits) or len(features[-1]) != len(batch.reward):
            return None
    inputs, outputs = torch.cat(features).float(), torch.cat(logits)
    is_plain = torch.allclose(
        policy.network.combine(policy.network.last(inputs)), outputs, atol=1e-3
    )
    return (inputs, outputs) if is_plain else None


def _rebinning(old: Tensor, new: Tensor) -> tuple[Tensor, Tensor]:
    """Return (branches, new, old) mixing weights that sum to 1, and each new bin's log mass."""

    def edges(atoms: Tensor) -> Tensor:
        first, last = 2 * atoms[:, :1] - atoms[:, 1:2], 2 * atoms[:, -1:] - atoms[:, -2:-1]
        extended = torch.cat([first, atoms, last], 1)
        return (extended[:, 1:] + extended[:, :-1]) / 2

    before, after = edges(old.cpu().double()), edges(new.cpu().double())
    after[:, 0], after[:, -1] = -torch.inf, torch.inf  # the end bins absorb the tails
    below = ((after[:, :, None] - before[:, None, :-1]) / before.diff()[:, None]).clamp(0, 1)
    shares = below.diff(dim=1)
    outside = shares.sum(-1) < 1e-9
    for end, beyond in ((0, new < old[:, :1]), (-1, new > old[:, -1:])):
        unseen = outside & beyond.cpu()
        shares[..., end] += unseen * _NEW_ATOM_MASS / unseen.sum(1, keepdim=True).clamp(min=1)
    shares += 1e-12
    mass = shares.sum(-1, keepdim=True)
    return (shares / mass).to(new), mass.log().to(new)


def _rebin(network: QNetwork, mixing: Tensor, log_mass: Tensor) -> None:
    """Re-bin the last layer. Under dueling, a shift of all rows shifts the outputs equally."""
    weight, bias = (each.view(*network.shape, -1) for each in network.last.parameters())
    weight.copy_(mixing.unsqueeze(1) @ weight)
    bias.copy_(mixing.unsqueeze(1) @ bias + log_mass.unsqueeze(1))


def _fit_correction(
    network: QNetwork, features: Tensor, target_probs: Tensor, atoms: Tensor, valid: Tensor
) -> Tensor:
    """Return the (features + 1, outputs) correction of the last layer's weight and bias.

    It is fitted by L-BFGS on whitened features. The states are on the last axis, which makes a
    softmax over a few dozen atoms several times faster.
    """
    last = torch.nn.functional.linear(features, network.last.weight, network.last.bias)
    change = last.new_zeros(features.shape[1] + 1, last.shape[1])
    start, target_probs = (
        each.permute(1, 2, 3, 0).contiguous() for each in (network.combine(last), target_probs)
    )
    shares = valid[..., None, None] / (len(features) * valid.sum())
    # Rescale the atoms to [0, 1], so that the fit does not depend on the values' scale.
    atoms = ((atoms - atoms[:, :1]) / (atoms[:, -1:] - atoms[:, :1]))[:, None, :, None]
    weights, means = target_probs * shares, atoms.mT @ target_probs
    variance = (weights * (atoms - means).square()).sum() + _MIN_DRIFT**2
    if (shares * (atoms.mT @ start.softmax(2) - means).square()).sum() < _MIN_DRIFT**2:
        return change
    inputs = torch.cat([features, torch.ones_like(features[:, :1])], 1).cpu().double()
    gram = inputs.T @ inputs / len(inputs)
    gram += _RIDGE * gram.diagonal().mean() * torch.eye(len(gram))
    whitening = torch.linalg.inv(torch.linalg.cholesky(gram)).T
    white, whitening = (inputs @ whitening).to(features), whitening.to(features)
    mean_weights = _MEAN_WEIGHT * shares / variance

    def closure() -> Tensor:
        """Return the cross-entropy plus the means' drift. The manual gradient is 3 times faster."""
        combined = network.combine(change).flatten(1)
        with torch.no_grad():
            logits = torch.addmm(start.flatten(0, 2), combined.T, white.T).view_as(start)
            log_probs = logits.log_softmax(2)
            probs = log_probs.exp()
            drift = (predicted_means := atoms.mT @ probs) - means
            slope = 2 * mean_weights * drift
            grad = torch.addcmul(shares - slope * predicted_means, slope, atoms)
            grad.mul_(probs).sub_(weights)
            loss = (mean_weights * drift.square()).sum() - weights.flatten() @ log_probs.flatten()
        (change.grad,) = torch.autograd.grad(combined, change, (grad.flatten(0, 2) @ white).T)
        change.grad = change.grad.contiguous()
        return loss

    optimizer = torch.optim.LBFGS(
        [change.requires_grad_()], max_iter=_FIT_ITERATIONS, line_search_fn="strong_wolfe"
    )
    optimizer.step(closure)
    return (whitening @ change).nan_to_num_(0, 0, 0)


def _golden_sequence(count: int) -> np.ndarray:
    """Return a low-discrepancy sequence in [0, 1), which aliases with no period in replay."""
    return (np.arange(count) + 0.5) * _GOLDEN % 1


def _spread_batches(
    replay: TransitionReplay, slots: np.ndarray, count: int
) -> Iterator[TransitionBatch]:
    """Yield `count` rows spread evenly over `slots`, in batches of at most `_CHUNK`."""
    chosen = slots[(_golden_sequence(count) * len(slots)).astype(np.int64)]
    return map(replay.peek, np.array_split(chosen, -(-count // _CHUNK)))
