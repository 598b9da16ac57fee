"""Target normalisation that preserves a network's outputs when its statistics change."""

from typing import Any, Protocol

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from fox_callbacks.pool import Pool, finite_columns


class Rescalable(Protocol):
    def rescale(self, gain: Any, offset: Any) -> None:
        """Turn each normalised value x that this object holds or gives into gain * x + offset.

        Both are floats, or tensors shaped (columns,) if the normaliser has several columns.
        """


class Normalizer(nn.Module):
    """Maps values to `(value - shift) / scale` and back. `RobustPopArt` sets the statistics.

    Args:
        *outputs: What must keep its meaning when the statistics move (van Hasselt et al. 2016):
            a last `nn.Linear`, or anything with a method `rescale(gain, offset)`.
        columns: If above 1, values are shaped (..., columns), and each column has its own center
            and scale. With 1, values of any shape share one center and scale.
        gamma: If the network predicts discounted sums of the observed values, the discount.
            The shift is then `center / (1 - gamma)`, and 0 for a gamma of 1.
        window: How many of the latest observed values, of each column, the statistics come from.
            None is the latest 65,536, or if an epoch has more, that many sampled from all of it.
    """

    center: Tensor
    scale: Tensor
    fitted: Tensor
    count: Tensor
    moments: Tensor

    def __init__(
        self,
        *outputs: nn.Linear | Rescalable,
        columns: int = 1,
        gamma: float = 0.0,
        window: int | None = None,
    ) -> None:
        super().__init__()
        if not 0 <= gamma <= 1:
            raise ValueError(f"gamma must be between 0 and 1, not {gamma}.")
        if columns < 1 or columns != int(columns):
            raise ValueError(f"columns must be a whole number, at least 1, not {columns!r}.")
        self.columns = int(columns)
        self.horizon = 1 / (1 - gamma) if gamma < 1 else 0.0
        self._outputs: list[Any] = []  # a plain list: these belong to their own parents
        self.pool = Pool(window, self.columns)
        self._fed_columns = 1  # of the latest values, which one set of statistics pools together
        shape = (self.columns,) if self.columns > 1 else ()
        self.register_buffer("center", torch.zeros(shape))
        self.register_buffer("scale", torch.ones(shape))
        # Not a bool, on which weight averaging fails.
        self.register_buffer("fitted", torch.zeros(shape, dtype=torch.int64))
        # For running statistics alone: how many values were read, their mean and deviation.
        self.register_buffer("count", torch.zeros(shape, dtype=torch.int64))
        self.register_buffer("moments", torch.zeros(2, *shape))
        for output in outputs:
            self.preserve(output)

    def preserve(self, output: nn.Linear | Rescalable) -> None:
        """Add to the outputs that keep their meaning when the statistics move."""
        if not hasattr(output, "rescale"):
            if not isinstance(output, nn.Linear):
                raise TypeError(
                    "Normalizer can preserve an nn.Linear or an object with a method "
                    f"rescale(gain, offset), not a {type(output).__name__}. Pass the last layer."
                )
            if output.bias is None:
                raise ValueError("A layer needs a bias to follow a shift: use bias=True.")
            if self.columns not in (1, output.out_features):
                raise ValueError(
                    f"A layer with {output.out_features} outputs cannot follow {self.columns} "
                    "columns. Give it one output for each column, or pass an object with a method "
                    "rescale(gain, offset) that knows which outputs belong to which column."
                )
        self._outputs.append(output)

    @property
    def shift(self) -> Tensor:
        return self.center * self.horizon

    def observe(self, values: Tensor) -> None:
        """Feed raw values for the next fit, which skips NaN. In eval mode they are ignored."""
        if self.training:
            values = self._checked(torch.as_tensor(values))
            self.pool.add(values.reshape(-1, self.columns))
            self._fed_columns = values.shape[-1] if values.dim() > 1 else 1

    def forward(self, values: Tensor) -> Tensor:
        return (self._checked(values) - self.shift) / self.scale

    def denormalize(self, values: Tensor) -> Tensor:
        return self._checked(values) * self.scale + self.shift

    def pooled_columns(self) -> list[Tensor]:
        """If columns were fed to one set of statistics, this process's finite values of each."""
        width = self._fed_columns
        if self.columns > 1 or width < 2:
            return []
        values = self.pool.rows()
        return finite_columns(values[len(values) % width :].reshape(-1, width))

    @torch.no_grad()
    def set_statistics(
        self, center: ArrayLike, scale: ArrayLike, *, where: ArrayLike = True
    ) -> None:
        """Change the statistics in place, and rescale the outputs to match.

        Each argument is one value, or one for each column. Columns where `where` is false stay
        as they are. A column's first statistics leave the outputs alone, apart from atoms that
        were placed from data: an untrained network is already of the right size in normalised
        units.
        """
        chosen = self._per_column("where", where, torch.bool)
        centers = self._per_column("center", center, self.center.dtype).where(chosen, self.center)
        scales = self._per_column("scale", scale, self.scale.dtype).where(chosen, self.scale)
        if not (centers.isfinite() & scales.isfinite() & (scales > 0)).all():
            raise ValueError(
                "Need a finite center and a scale above 0, "
                f"not {centers.tolist()}, {scales.tolist()}."
            )
        old_shift, old_scale = _exact(self.shift), _exact(self.scale)
        trained = self.fitted.cpu() > 0
        self.center.copy_(centers)
        self.scale.copy_(scales)
        self.fitted.masked_fill_(chosen, 1)
        gain = old_scale / _exact(self.scale)
        offset = (old_shift - _exact(self.shift)) / _exact(self.scale)
        for output in self._outputs:
            if getattr(output, "placed", False):
                self._rescale(output, gain, offset)
            elif trained.any():
                self._rescale(output, gain.where(trained, 1.0), offset.where(trained, 0.0))

    def _rescale(self, output: Any, gain: Tensor, offset: Tensor) -> None:
        gains, offsets = (x.to(self.scale) if x.dim() else float(x) for x in (gain, offset))
        if hasattr(output, "rescale"):
            output.rescale(gains, offsets)
        else:
            output.weight.T.mul_(gains)
            output.bias.mul_(gains).add_(offsets)

    def _per_column(self, name: str, given: ArrayLike, dtype: torch.dtype) -> Tensor:
        values = torch.as_tensor(given, dtype=dtype, device=self.scale.device).flatten()
        if len(values) not in (1, self.columns):
            raise ValueError(
                f"{name} has {len(values)} values, but this Normalizer has columns={self.columns}."
            )
        return values.expand(self.columns).reshape(self.scale.shape)

    def _checked(self, values: Tensor) -> Tensor:
        if self.columns > 1 and values.shape[-1:] != (self.columns,):
            raise ValueError(
                f"Expected values shaped (..., {self.columns}), not {tuple(values.shape)}. "
                "Put the columns last."
            )
        return values


def _exact(statistic: Tensor) -> Tensor:
    """A float64 copy on the host, since not every device has that type."""
    return statistic.cpu().to(torch.float64, copy=True)
