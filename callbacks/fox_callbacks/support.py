"""The atoms of a categorical distribution: strictly increasing, but not evenly spaced."""

from collections.abc import Callable

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import ArrayLike
from torch import Tensor, nn

from fox_callbacks.normalizer import Normalizer
from fox_callbacks.pool import Pool
from fox_callbacks.quantiles import Floats, strictly_increasing
from fox_kernels import project

# Two neighbours that each move this share of their gap cannot meet, even after rounding.
_LARGEST_STEP = 0.2


class Support(nn.Module):
    """One row of atoms for each branch of a prediction. `AtomWarmStart` places them.

    Args:
        num_atoms: Atoms in a row. They start evenly on [-50, 50].
        branches: Rows, each with its own atoms.
        normalizer: If given, `atoms` is stored in its normalised units and follows its changes.
            The support normalises for itself: `observe`, `place` and `forward` take raw values,
            and `mean` returns them. Never pass them `normalizer(values)`. With several columns,
            each branch has the units of its own column.
        window: How many of the latest observed values the atoms are placed from. None is the
            latest 65,536, or if an epoch has more, a sample of that many from all of it.
    """

    atoms: Tensor
    placed: Tensor

    def __init__(
        self,
        num_atoms: int = 51,
        branches: int = 1,
        *,
        normalizer: Normalizer | None = None,
        window: int | None = None,
    ) -> None:
        super().__init__()
        if num_atoms < 2 or branches < 1:
            raise ValueError(f"Need at least 2 atoms and 1 branch, not {num_atoms} and {branches}.")
        if normalizer is not None and normalizer.columns not in (1, branches):
            raise ValueError(
                f"A normalizer with {normalizer.columns} columns needs branches="
                f"{normalizer.columns}, not {branches}."
            )
        self.register_buffer("atoms", torch.linspace(-50, 50, num_atoms).repeat(branches, 1))
        self.register_buffer("placed", torch.tensor(0))  # weight averaging fails on a bool
        self.returns = Pool(window, branches)
        self.rewards = Pool(window)
        self._followers: list[Callable[[Tensor], None]] = []
        self._units = (normalizer,)  # in a tuple, so that it stays its own parent's submodule
        if normalizer is not None:
            normalizer.preserve(self)

    def observe(self, values: Tensor) -> None:
        """Feed raw targets, (n,) for all branches or (n, branches). Ignored in eval mode."""
        if self.training:
            self.returns.add(self._per_branch(values))

    def observe_rewards(self, rewards: Tensor) -> None:
        """Feed raw one-step rewards, for `AtomWarmStart(source="rewards")`."""
        if self.training:
            self.rewards.add(torch.as_tensor(rewards).reshape(-1, 1))

    def forget(self) -> None:
        """Drop what `observe` was fed, for targets whose older values no longer count."""
        self.returns.clear()

    def on_move(self, follower: Callable[[Tensor], None]) -> None:
        """Have `follower(old_atoms)` called whenever `place` moves atoms that it placed before."""
        self._followers.append(follower)

    def forward(self, values: Tensor) -> Tensor:
        """Raw values as class probabilities, each split between its two nearest atoms.

        (n,) gives (n, atoms) on a support of one branch; (n, branches) gives (n, branches, atoms).
        """
        (normalizer,) = self._units
        targets = self._per_branch(values).float()
        if normalizer is not None:
            targets = normalizer(targets)
        targets = targets.unsqueeze(-1)
        probs = project(self.atoms, targets.contiguous(), torch.ones_like(targets))
        return probs.squeeze(1) if values.dim() == 1 else probs

    def mean(self, probs: Tensor) -> Tensor:
        """The raw expected value of probabilities shaped as `forward` gives them."""
        (normalizer,) = self._units
        mean = (probs * self.atoms).sum(-1)
        return mean if normalizer is None else normalizer.denormalize(mean)

    def place(
        self, atoms: ArrayLike, *, rewards: bool = False, branches: list[int] | None = None
    ) -> None:
        """Move the atoms, in place, to rising raw values (or one-step `rewards`).

        If `branches` are listed, `atoms` has a row for each of those, and the others stay.
        """
        rows = slice(None) if branches is None else branches
        (normalizer,) = self._units
        positions = np.asarray(atoms, dtype=np.float64)
        if not (np.isfinite(positions).all() and (np.diff(positions) >= 0).all()):
            raise ValueError("Atoms must be finite and in rising order.")
        if normalizer is not None:
            origin = normalizer.center if rewards else normalizer.shift
            positions = positions - self._by_row(origin)[rows]
            positions = positions / self._by_row(normalizer.scale)[rows]
        old, was_placed = self.atoms.clone(), bool(self.placed)
        self.atoms[rows] = torch.from_numpy(strictly_increasing(positions)).to(self.atoms)
        self.placed.fill_(1)
        if was_placed and not torch.equal(old, self.atoms):
            for follower in self._followers:
                follower(old)

    def rescale(self, gain: float | Tensor, offset: float | Tensor) -> None:
        moved = self.atoms.cpu().double().numpy() * self._by_row(gain) + self._by_row(offset)
        self.atoms.copy_(torch.from_numpy(strictly_increasing(moved)))

    def refine(self, targets: Tensor, probs: Tensor, learning_rate: float) -> None:
        """One SGD step on the squared distance between targets and their projection.

        Cross-entropy would be the wrong objective: it rewards atoms for collapsing. `targets`
        and `probs` are (batch, branches, points), in the atoms' own units. With several
        processes, all must call this together, and all take the same step.
        """
        with torch.enable_grad():
            atoms = self.atoms.clone().requires_grad_()
            distance = projection_distance(atoms, targets.detach(), probs.detach())
            (gradient,) = torch.autograd.grad(distance, atoms)
        if dist.is_available() and dist.is_initialized():
            dist.all_reduce(gradient.div_(dist.get_world_size()))
        # An atom carries about 1 / count of the mass, so this step is free of units and count.
        step = -learning_rate * self.atoms.shape[1] * gradient
        limit = _LARGEST_STEP * self.atoms.diff()
        down, up = torch.cat([limit[:, :1], limit], 1), torch.cat([limit, limit[:, -1:]], 1)
        self.atoms.add_(step.clamp(-down, up))

    def _by_row(self, statistic: float | Tensor) -> Floats:
        """One value, or one for each branch, as (branches, 1)."""
        values = statistic.tolist() if isinstance(statistic, Tensor) else statistic
        return np.full(len(self.atoms), values, dtype=np.float64)[:, None]

    def _per_branch(self, values: Tensor) -> Tensor:
        values, branches = torch.as_tensor(values), len(self.atoms)
        if values.dim() > 2 or (values.dim() == 2 and values.shape[1] not in (1, branches)):
            raise ValueError(
                f"Expected values shaped (n,) or (n, {branches}), not {tuple(values.shape)}."
            )
        return (values if values.dim() == 2 else values.reshape(-1, 1)).expand(-1, branches)


def projection_distance(atoms: Tensor, targets: Tensor, probs: Tensor) -> Tensor:
    """Expected squared distance that projection moves mass: batch mean, summed over branches.

    Between atoms l and u, a target y moves by (y - l)(u - y) on average; past an end, by its
    squared distance to that end.
    """
    points = targets.transpose(0, 1).flatten(1).contiguous()
    inside = points.clamp(atoms[:, :1], atoms[:, -1:])
    upper = torch.searchsorted(atoms.detach(), points).clamp(1, atoms.shape[1] - 1)
    spread = (inside - atoms.gather(1, upper - 1)) * (atoms.gather(1, upper) - inside)
    moved = spread + (points - inside).square()
    return (moved * probs.transpose(0, 1).flatten(1)).sum() / len(targets)
