"""Every setting of the agent, with its default and its range. Imports no torch."""

import dataclasses
import difflib
import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from fox_agent.errors import InvalidInputError, InvalidTypeError, SettingError
from fox_agent.ranges import check_fields, ranged

Init = TypeVar("Init", bound=Callable[..., None])

# A setting that may be left as None. An agent's own settings have had it filled in by `for_envs`.
if TYPE_CHECKING:
    Scaled = int
else:
    Scaled = int | None

DEFAULT_ENVS = 8
MAX_EPISODES = 1_000_000
_FILLED_IN = ("seed", "steps_per_epoch", "learning_starts", "batch_size", "buffer_size")
_MAX_BATCH, _MAX_BUFFER_BYTES = 16_384, 2**30  # of the defaults
_MAX_LAYERS, _MAX_ASYNC_ENVS = 100, 1_024
# Limits of a counterfactual table. The search for product terms is quadratic in the features.
MAX_TABLE_FEATURES, MAX_TABLE_ACTIONS = 512, 256
_DQN_ONLY = (
    *("dueling", "n_steps", "double_q", "target_update_rate", "epsilon_start", "epsilon_end"),
    *("exploration_fraction", "exploration_repeat", "cut_returns", "layer_norm"),
    *("normalize_observations", "per_signal", "grid_reach"),
)

# For each setting added or changed since the first release, the value that reproduces it. A
# stored file that lacks one of these settings was trained with this value.
RELEASED_VALUES: dict[str, Any] = {
    "atom_learning_rate": 0.01,
    "n_steps": 2,
    "cut_returns": False,
    "learning_rate": 1e-3,
    "per_cooldown": 50,
    "per_signal": "td",
    "per_topk_fraction": 0.2,
    "per_beta_annealing_steps": None,
    "counterfactual": False,
    "members": 5,
    "risk_aversion": 1.0,
    "action_mask": False,
    "history": 1,
    "memory": False,
    "exploration": "epsilon",
    "eval_epsilon": 0.0,
    "eval_time_share": None,
    "replay_save_minutes": None,
    "grid_reach": 0,
    "joint_actions": False,
    "steps_per_epoch": 2_000,
    "learning_starts": 1_000,
    "batch_size": 128,
    "buffer_size": 100_000,
}
# Stored files may name these, and loading drops them. They affected training, but not predictions.
REMOVED_SETTINGS = ("robust_observations", "atom_source", "adaptive_repeat")


@dataclasses.dataclass(frozen=True, kw_only=True)
class C51Settings:
    """The keyword arguments of `C51`.

    Args:
        seed: Seeds the networks, envs, exploration and replay. None draws one from torch.
        steps_per_epoch: Env steps in an epoch, summed over all envs and processes. None is 250 for
            each env, and at least 2,000.
        num_envs: Parallel envs in each process. None is 8, or as many as a given instance holds.
        rollout_length: Steps of the vector env in one Trainer step. None is a tenth of an epoch,
            and at most 25.
        async_envs: Run each env in its own process, which helps with slow simulators.
        updates_per_step: Updates per step of the vector env; may be a fraction. None is 2, or
            enough for 500 in an epoch, and at most one per 4 env steps. Stages of actions raise it.
        learning_starts: Env steps collected before the first update. None is 32 for each env, and
            at least 1,000.
        total_steps: Env steps that the schedules span. None follows the Trainer's budget.
        action_mask: Take only the actions that the env's info["action_mask"] allows.
        history: Frame stacking: how many of the latest observations the agent sees at once.
        memory: Remember the episode so far, actions and rewards included. Act with `actor()`.
        head: "categorical" is C51, and "scalar" is plain DQN. `C51` also takes a `Head`.
        scalar_loss: The loss of the scalar head.
        hidden_sizes: Widths of the hidden layers.
        grid_reach: Radius, in cells, of relative-position features on a small grid with a channel
            for each kind of object. 0 turns them off.
        layer_norm: Apply layer normalisation in each hidden layer.
        dueling: Split the head into a state value and advantages.
        normalize_observations: Standardise vector observations by their running statistics.
        joint_actions: Choose a MultiDiscrete action in stages, so that branches which pay only
            together are found. False values each branch alone. None does so where it is supported.
        num_atoms: Atoms in each action branch's support.
        atom_learning_rate: Learning rate of the SGD that refines the atoms. 0 turns it off.
        gamma: Discount factor.
        n_steps: Rewards summed before bootstrapping, the n of n-step returns.
        cut_returns: Cut an n-step return before an exploratory action and bootstrap there, as in
            Watkins's Q(lambda). With logs and no env, it is off unless given.
        double_q: Use double Q-learning: the online network selects the next action, and the target
            network evaluates it.
        batch_size: Transitions in an update, in each process. None is one for each env, from 128 to
            16,384.
        learning_rate: Adam's initial learning rate.
        final_learning_rate_fraction: Fraction of the learning rate left at the end of its linear
            decay.
        target_update_rate: Polyak coefficient (tau) of the target network, at each update.
        counterfactual: Learn from full-information feedback (every action's reward at every step),
            without exploring. None does so if the env provides them, as FoxTrading-v0 does.
        members: Models in the ensemble that learns from counterfactuals.
        risk_aversion: Relative risk aversion of the agent that sizes positions on prices. 1
            maximises log growth (Kelly), 2 is half Kelly, and 0 maximises the expected return.
        exploration: "epsilon" is temporally extended epsilon-greedy. "deep" spends that share of
            the episodes seeking what it has not tried. `C51` also takes an `Exploration`.
        epsilon_start: Fraction of actions that are random at the start.
        epsilon_end: Fraction of actions that are random once epsilon has decayed.
        exploration_fraction: Fraction of the run over which epsilon decays linearly. It stays at
            `epsilon_start` until the rewards are informative.
        exploration_repeat: Longest repeat of a random action, in temporally extended
            epsilon-greedy. 1 is plain epsilon-greedy.
        cvar: Maximise the CVaR at this level: the mean of this worst fraction of whole episodes.
            None maximises the mean.
        buffer_size: Replay capacity in transitions, summed over all processes. None is 1,000 for
            each env, up to 1 GiB of observations, and at least 100,000.
        use_per: Use prioritized replay. False samples uniformly, with no cooldown or top-K.
        per_signal: What sets a priority. "td" is the absolute TD error. "surprise" rises only once
            that exceeds two predicted standard deviations, so expected noise does not count. The
            scalar head always uses "td".
        per_alpha: Exponent of the priorities. 0 is uniform.
        per_beta_start: Exponent of the importance weights at the start.
        per_beta_max: Exponent of the importance weights at the end.
        per_beta_annealing_steps: Updates over which beta rises. None spans the run.
        per_topk_fraction: Fraction of each batch given to the highest priorities.
        per_cooldown: Window, in batches, within which no transition is drawn twice. 0 turns it off,
            and "auto" ends each window by the share of the total priority that it has drawn.
        per_window_share: End that window early once this share of replay has been drawn, so that
            a small buffer is not simply swept. None never does.
        atom_warm_start: Attach `AtomWarmStart`, unless the Trainer already has one.
        popart: Attach `RobustPopArt`, unless the Trainer already has one.
        curriculum: Attach `Curriculum`, unless the Trainer already has one.
        curriculum_warmup_epochs: Epochs for which the default curriculum favours easy samples.
        eval_episodes: Greedy episodes in each validation. 0 turns validation off.
        eval_max_steps: Steps after which an evaluation episode is truncated.
        eval_epsilon: Fraction of actions that are random in validation and evaluation.
        eval_time_share: Skip the Trainer's validations while they have taken more than this share
            of the time. Those of under 2 seconds, and the last, always run. None skips none.
        fused: Update with the fused kernels, which is several times faster. A network that is
            modified after its encoder, or has hooks, takes the plain path.
        cuda_graph: Run acting and the update as CUDA graphs when replay is on the GPU.
        save_replay: Keep replay in checkpoints, so that a resumed run continues exactly.
        replay_save_minutes: How often a replay of over 256 MiB is saved, in a separate checkpoint.
            None keeps it in every checkpoint.
    """

    # Run and envs
    seed: int | None = ranged(None, at_least=0)
    steps_per_epoch: Scaled = ranged(None, at_least=1, at_most=10**12)
    num_envs: int | None = ranged(None, at_least=1, at_most=65_536)
    rollout_length: int | None = ranged(None, at_least=1)
    async_envs: bool = False
    updates_per_step: float | None = ranged(None, above=0, at_most=1_000_000)
    learning_starts: Scaled = ranged(None, at_least=0)
    total_steps: int | None = ranged(None, at_least=1)
    action_mask: bool = False
    history: int = ranged(1, at_least=1, at_most=1_024)
    memory: bool = False

    # Network
    head: Literal["categorical", "scalar"] = "categorical"
    scalar_loss: Literal["huber", "squared"] = "huber"
    hidden_sizes: tuple[int, ...] = ranged((128, 128), at_least=1, at_most=65_536)
    grid_reach: int = ranged(0, at_least=0, at_most=15)
    layer_norm: bool = True
    dueling: bool = True
    normalize_observations: bool = True
    joint_actions: bool | None = None
    num_atoms: int = ranged(51, at_least=2, at_most=4_096)
    atom_learning_rate: float = ranged(0.0, at_least=0)

    # Update
    gamma: float = ranged(0.99, at_least=0, at_most=1)
    n_steps: int = ranged(3, at_least=1, at_most=10_000)
    cut_returns: bool = True
    double_q: bool = True
    batch_size: Scaled = ranged(None, at_least=1, at_most=1_048_576)
    learning_rate: float = ranged(8e-4, above=0)
    final_learning_rate_fraction: float = ranged(0.02, at_least=0, at_most=1)
    target_update_rate: float = ranged(0.03, above=0, at_most=1)

    # Counterfactuals
    counterfactual: bool | None = None
    members: int = ranged(5, at_least=2, at_most=64)
    risk_aversion: float = ranged(1.0, at_least=0, at_most=1_000)

    # Acting
    exploration: Literal["epsilon", "deep"] = "epsilon"
    epsilon_start: float = ranged(1.0, at_least=0, at_most=1)
    epsilon_end: float = ranged(0.02, at_least=0, at_most=1)
    exploration_fraction: float = ranged(0.2, at_least=0, at_most=1)
    exploration_repeat: int = ranged(100, at_least=1, at_most=1_000_000)
    cvar: float | None = ranged(None, above=0, at_most=1)

    # Replay
    buffer_size: Scaled = ranged(None, at_least=1, at_most=1_000_000_000)
    use_per: bool = True
    per_signal: Literal["td", "surprise"] = "surprise"
    per_alpha: float = ranged(0.6, at_least=0)
    per_beta_start: float = ranged(0.4, at_least=0, at_most=1)
    per_beta_max: float = ranged(1.0, at_least=0, at_most=1)
    per_beta_annealing_steps: int | None = ranged(1_000, at_least=0)
    per_topk_fraction: float = ranged(0.05, at_least=0, at_most=1)
    per_cooldown: int | Literal["auto"] = ranged("auto", at_least=0, at_most=1_000_000)
    per_window_share: float | None = ranged(0.25, above=0, at_most=1)

    # Callbacks
    atom_warm_start: bool = True
    popart: bool = True
    curriculum: bool = True
    curriculum_warmup_epochs: int = ranged(2, at_least=0)

    # Evaluation
    eval_episodes: int = ranged(10, at_least=0, at_most=MAX_EPISODES)
    eval_max_steps: int = ranged(10_000, at_least=1)
    eval_epsilon: float = ranged(0.0, at_least=0, at_most=1)
    eval_time_share: float | None = ranged(0.2, above=0, at_most=1)

    # Speed and checkpoints
    fused: bool = True
    cuda_graph: bool = True
    save_replay: bool = True
    replay_save_minutes: float | None = ranged(30.0, above=0)

    def __post_init__(self) -> None:
        check_fields(self)
        if len(self.hidden_sizes) > _MAX_LAYERS:
            raise InvalidInputError(
                f"hidden_sizes has at most {_MAX_LAYERS} layers, not {len(self.hidden_sizes):,}."
            )
        if self.async_envs and (self.num_envs or 0) > _MAX_ASYNC_ENVS:
            rule = f"at most {_MAX_ASYNC_ENVS:,} with async_envs, which gives each env a process"
            raise SettingError("num_envs", self.num_envs, rule)
        if self.per_beta_start > self.per_beta_max:
            raise InvalidInputError(
                f"per_beta_start ({self.per_beta_start}) must not exceed per_beta_max "
                f"({self.per_beta_max}): beta only rises."
            )
        if self.batch_size and self.buffer_size and self.batch_size > self.buffer_size:
            raise InvalidInputError(
                f"batch_size ({self.batch_size}) must not exceed buffer_size ({self.buffer_size})."
            )
        if self.cvar is not None and self.head == "scalar":
            raise InvalidInputError('cvar needs a return distribution: use head="categorical".')

    def for_envs(self, envs: int, observation_bytes: int = 1) -> "C51Settings":
        """Return these settings with the defaults that follow the number of envs filled in."""
        steps = self.steps_per_epoch or max(2_000, 250 * envs)
        batch = self.batch_size or min(max(128, envs), _MAX_BATCH)
        capacity = self.buffer_size or max(
            100_000, batch, min(1_000 * envs, _MAX_BUFFER_BYTES // observation_bytes)
        )
        warm_up = self.learning_starts
        return dataclasses.replace(
            self,
            steps_per_epoch=steps,
            learning_starts=max(1_000, min(32 * envs, steps)) if warm_up is None else warm_up,
            batch_size=self.batch_size or min(batch, max(capacity, 128)),
            buffer_size=capacity,
        )

    def explicit_keywords(self, keywords: Mapping[str, Any]) -> set[str]:
        """Return the names among `keywords` that the user set on purpose.

        LightningCLI passes every setting. Then only those that differ from the default count.
        """
        fields = dataclasses.fields(self)
        if len({*keywords, "exploration"}) == len(fields):
            return {each.name for each in fields if getattr(self, each.name) != each.default}
        unset = {name for name in _FILLED_IN if getattr(self, name) is None}
        return keywords.keys() - unset

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "C51Settings":
        """Build the settings, and name the nearest known one if a keyword is misspelt."""
        known = [field.name for field in dataclasses.fields(cls)]
        for name in keywords:
            if name not in known:
                raise InvalidTypeError(f"C51 has no setting {name!r}. {_suggestion(name, known)}")
        return cls(**keywords)


def changed_dqn_only_settings(settings: C51Settings) -> dict[str, Any]:
    """Return the DQN-only settings that differ from their defaults, each with its default."""
    defaults = {name: getattr(C51Settings, name) for name in _DQN_ONLY}
    return {name: value for name, value in defaults.items() if getattr(settings, name) != value}


def with_settings_in_signature(init: Init) -> Init:
    """Show each setting as an argument of `init`, for `help` and for LightningCLI."""
    *named, _ = inspect.signature(init).parameters.values()
    settings = inspect.signature(C51Settings).parameters.values()
    others = (each for each in settings if each.name not in {own.name for own in named})
    parameters = [*named, *(each.replace(kind=each.KEYWORD_ONLY) for each in others)]
    init.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    described = inspect.cleandoc(C51Settings.__doc__ or "").partition("Args:")[2]
    init.__doc__ = inspect.cleandoc(init.__doc__ or "") + described
    return init


def _suggestion(name: str, known: list[str]) -> str:
    if name.replace("_", "").lower() in ("vmin", "vmax"):
        return "It needs no value range: the atoms are placed from the returns it sees."
    if name in REMOVED_SETTINGS:
        return "It has been removed: leave it out."
    near = difflib.get_close_matches(name, known, n=1)
    return f"Did you mean {near[0]!r}?" if near else f"The settings are: {', '.join(known)}."
