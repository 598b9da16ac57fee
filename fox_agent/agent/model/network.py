"""The Q-network: an encoder, hidden layers, and an output for each branch, action and atom."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fox_agent.agent.model.encoder import DefaultEncoder
from fox_agent.agent.settings import C51Settings
from fox_agent.errors import InvalidInputError

_MAX_WEIGHTS = 250_000_000
_MAX_ACTIVATIONS = 1_000_000_000
_MAX_ATOM_PAIRS = 50_000_000
_MODAL_LAYERS = {nn.Dropout.__module__, nn.BatchNorm1d.__module__}

# The functions of `nn.init` are not listed: they are recognised by their `generator` keyword.
_RANDOM_FUNCTIONS = {
    *(torch.rand, torch.randn, torch.randint, torch.randperm, torch.rand_like, torch.randn_like),
    *(torch.normal, torch.bernoulli, torch.multinomial),
    *(Tensor.uniform_, Tensor.normal_, Tensor.bernoulli_, Tensor.random_),
}


class QNetwork(nn.Module):
    """Returns (batch, branches, actions, outputs). A branch with fewer actions is padded."""

    dueling_weights: Tensor
    sizes: Tensor

    def __init__(
        self,
        encoder: nn.Module,
        features: int,
        sizes: Sequence[int],
        outputs: int,
        settings: C51Settings,
    ) -> None:
        super().__init__()
        # With dueling, row 0 of each branch is the state's value and the rest are advantages.
        self.dueling = settings.dueling
        self.shape = (len(sizes), max(sizes) + self.dueling, outputs)
        self.size = checked_size(settings, features, self.shape)
        self.encoder = encoder
        columns = encoder.columns if isinstance(encoder, DefaultEncoder) else None
        self.has_discrete_inputs = columns is not None
        layers: list[nn.Module] = []

        def linear(width: int) -> nn.Linear:
            if layers or columns is None:
                return nn.Linear(features, width)
            return LookupLinear(features, width, columns)

        for width in settings.hidden_sizes:
            layers.append(linear(width))
            if settings.layer_norm:
                layers.append(nn.LayerNorm(width))
            layers.append(nn.ReLU(inplace=True))
            features = width
        self.hidden = nn.Sequential(*layers)

        self.last = linear(len(sizes) * self.shape[1] * outputs)
        with torch.no_grad():  # all actions start with nearly equal values
            self.last.weight.mul_(0.1)
            self.last.bias.zero_()

        # The rows' sum with these weights is the value minus the mean of the unpadded advantages.
        counts = torch.tensor(sizes).unsqueeze(1)
        advantages = (torch.arange(max(sizes)) < counts) / -counts
        dueling_weights = torch.cat([torch.ones(len(sizes), 1), advantages], 1).unsqueeze(-1)
        self.register_buffer("dueling_weights", dueling_weights, persistent=False)
        self.register_buffer("sizes", torch.tensor(sizes), persistent=False)

    def forward(self, inputs: Any) -> Tensor:
        return self.combine(self.raw_outputs(inputs))

    def features(self, inputs: Any) -> Tensor:
        """Return the last hidden layer's activations."""
        return self.hidden(self.encoder(inputs))

    def raw_outputs(self, inputs: Any) -> Tensor:
        """Return the last layer's outputs, (batch, *shape), before the dueling combination."""
        return self.last(self.features(inputs)).float().reshape(-1, *self.shape)

    def combine(self, last: Tensor) -> Tensor:
        """Apply the dueling combination, if any, to the last layer's outputs."""
        rows = last.float().reshape(-1, *self.shape)
        if not self.dueling:
            return rows
        return rows[:, :, 1:] + (rows * self.dueling_weights).sum(2, keepdim=True)

    @torch.no_grad()
    def rescale(self, gain: float, offset: float) -> None:
        """Turn each output x into gain * x + offset. An offset on advantages cancels out."""
        self.last.weight.mul_(gain)
        self.last.bias.mul_(gain).add_(offset)


@contextmanager
def eval_mode(network: nn.Module, exploring: bool = False) -> Iterator[None]:
    """Put a network in eval mode, and afterwards restore each submodule's own mode.

    If `exploring`, only torch's own layers change, such as dropout and batch norm. The user's keep
    their mode, since a noisy layer explores only in training mode.
    """
    training = [m for m in _modules(network) if m.training and (not exploring or _is_torchs(m))]
    _set_mode(training, False)
    try:
        yield
    finally:
        _set_mode(training, True)


def _modules(root: nn.Module) -> list[nn.Module]:
    """Like `root.modules()`, without building a name for each."""
    found, seen = [root], {root, None}
    for module in found:
        for child in module._modules.values():
            if child not in seen:
                seen.add(child)
                found.append(cast(nn.Module, child))
    return found


def _set_mode(modules: list[nn.Module], training: bool) -> None:
    for module in modules:
        if "training" in (attributes := vars(module)):  # skips nn.Module's slow `__setattr__`
            attributes["training"] = training
        else:  # a scripted or compiled module
            module.training = training


def _is_torchs(module: nn.Module) -> bool:
    # Torch's dropouts and norms have no public base class, so a subclass is known by their files.
    own, *bases = (kind.__module__ for kind in type(module).__mro__)
    return own.startswith("torch.") or not _MODAL_LAYERS.isdisjoint(bases)


class LookupLinear(nn.Linear):
    """An `nn.Linear` that looks up the weights of one-hot inputs, in place of multiplying them.

    It takes (batch, entries). Each entry is a dense value, or the index of a hot column.

    Args:
        columns: The input column of each dense entry, and -1 for each index entry.
    """

    dense_entries: Tensor
    index_entries: Tensor
    dense_columns: Tensor

    def __init__(self, in_features: int, out_features: int, columns: Tensor) -> None:
        super().__init__(in_features, out_features)
        entries = torch.arange(len(columns))
        self.register_buffer("dense_entries", entries[columns >= 0], persistent=False)
        self.register_buffer("index_entries", entries[columns < 0], persistent=False)
        self.register_buffer("dense_columns", columns[columns >= 0], persistent=False)

    def forward(self, input: Tensor) -> Tensor:
        hot = input.index_select(1, self.index_entries).long()
        found = self.weight.index_select(1, hot.flatten()).view(self.out_features, -1, hot.shape[1])
        out = found.sum(-1).T + self.bias
        if len(self.dense_entries) == 0:
            return out
        weight = self.weight.index_select(1, self.dense_columns)
        return out + F.linear(input.index_select(1, self.dense_entries), weight)


class NetworkSize(NamedTuple):
    """The number of weights after the encoder, and of activations for one observation."""

    weights: int
    activations: int


def checked_size(
    settings: C51Settings, features: int, shape: tuple[int, int, int], copies: int = 1
) -> NetworkSize:
    """Return the size of `copies` networks, and raise if it exceeds a limit.

    `shape` is the last layer's: (branches, rows, outputs).
    """
    branches, rows, outputs = shape
    widths = [*settings.hidden_sizes, branches * rows * outputs]
    weights = sum(a * b for a, b in itertools.pairwise([features, *widths]))
    size = NetworkSize(copies * weights, copies * sum(widths))
    network = (
        f"{features:,} inputs, hidden_sizes={list(settings.hidden_sizes)} and {widths[-1]:,} "
        "outputs (actions times num_atoms)"
    )
    if size.weights > _MAX_WEIGHTS:
        raise InvalidInputError(
            f"A network of {network} has {size.weights:,} weights, and the limit is "
            f"{_MAX_WEIGHTS:,}. Lower hidden_sizes or num_atoms, or use smaller spaces."
        )
    for name in ("batch_size", "num_envs"):
        if (count := getattr(settings, name) or 1) * size.activations > _MAX_ACTIVATIONS:
            raise InvalidInputError(
                f"{name}={count:,} on a network of {network} makes {count * size.activations:,} "
                f"activations, and the limit is {_MAX_ACTIVATIONS:,}. Lower one of these."
            )
    if branches * outputs**2 > _MAX_ATOM_PAIRS:  # moving the atoms takes an old-by-new matrix
        raise InvalidInputError(
            f"{branches:,} action branches times the square of num_atoms ({outputs:,}) is "
            f"{branches * outputs**2:,}, and the limit is {_MAX_ATOM_PAIRS:,}. Lower num_atoms."
        )
    return size


class LocalGenerator(TorchFunctionMode):
    """A context in which this thread's random draws on the CPU use a private seeded generator.

    Seeding torch's global generator would not do: all threads share it, and a Trainer rewinds it.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if (func in _RANDOM_FUNCTIONS or "generator" in kwargs) and kwargs.get("generator") is None:
            devices = [
                each.device for each in (*args, *kwargs.values()) if isinstance(each, Tensor)
            ]
            target = kwargs.get("device") or (devices or [torch.get_default_device()])[0]
            if torch.device(target).type == "cpu":
                kwargs = kwargs | {"generator": self._generator}
        return func(*args, **kwargs)
