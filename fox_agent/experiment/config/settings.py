"""The settings of an experiment. The agent's are in `C51Settings`.

These dataclasses are the one schema. Each field is a keyword, a flag and a config key. Its
annotation and `ranged` bounds validate it, and its entry under ``Args`` is its help text.
"""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from fox_agent.agent.settings import C51Settings
from fox_agent.errors import InvalidInputError, SettingError
from fox_agent.ranges import check_fields, ranged

ENV_STEPS = 50_000
PRICE_STEPS = 40_000
PRICE_EPOCHS = 20
_PRICE_ENVS = 16
_TARGET_UPDATES, _MIN_BATCH, _MAX_BATCH = 1_000, 128, 4_096
MAX_AGENTS = 10_000
MAX_CHOICES = 1_000

# The counterfactual agent's defaults on prices. Its networks only learn a correction.
COUNTERFACTUAL_DEFAULTS: dict[str, Any] = {"hidden_sizes": (32, 32)}
# The exploring agent's defaults on prices, tuned on synthetic series with weak signals. A price
# history is short and nearly all noise, which the defaults for games overfit.
EXPLORING_DEFAULTS: dict[str, Any] = {
    # A position can be changed at the next bar, so a longer horizon adds little but noise.
    "gamma": 0.7,
    "n_steps": 1,
    "hidden_sizes": (32, 32),
    "learning_rate": 2e-4,
    # The largest errors are the market's shocks, which teach nothing.
    "per_alpha": 0.2,
    "per_topk_fraction": 0.05,
    # Exploring costs nothing on past bars, and every change of position has to be tried.
    "epsilon_end": 0.3,
    "exploration_repeat": 1,
    "num_envs": _PRICE_ENVS,
    "updates_per_step": 2.0,
}

# The desks' defaults, tuned on seeds from 100 up. Their simulators are cheap and their episodes
# end, and the best action is close to its neighbours, which therefore have to be tried often.
_ANY_DESK: dict[str, Any] = {
    "gamma": 1.0,
    "n_steps": 1,
    "num_envs": 256,
    "hidden_sizes": (64, 64),
    "epsilon_end": 0.3,
    "exploration_repeat": 1,
    "validations": 5,
    "episodes": 50_000,
}
DESK_DEFAULTS: dict[str, dict[str, Any]] = {
    "FoxHedging-v0": _ANY_DESK | {"steps": 1_920_000, "cvar": 0.1},
    "FoxMarketMaking-v0": _ANY_DESK
    | {"steps": 4_800_000, "episodes": 10_000, "final_learning_rate_fraction": 0.001}
    # The two sides' values nearly add up, so each is valued alone.
    | {"gamma": 0.995, "joint_actions": False},
    "FoxExecution-v0": _ANY_DESK | {"steps": 4_800_000},
}
DESK_STEPS_ON_BARS = 1_280_000  # A longer run would only fit the same windows more closely.


def price_steps(agent: C51Settings, counterfactual: bool) -> int:
    """The least default budget on prices. It grows with the envs of an agent that steps them."""
    envs = _PRICE_ENVS if counterfactual else max(agent.num_envs or 0, _PRICE_ENVS)
    return PRICE_STEPS * envs // _PRICE_ENVS


def price_budget(bars: int, agent: C51Settings, counterfactual: bool) -> dict[str, int]:
    """The default training budget on prices: one env step for each of ``bars`` training bars."""
    steps = max(price_steps(agent, counterfactual), bars)
    budget = {"steps": steps, "steps_per_epoch": math.ceil(steps / PRICE_EPOCHS)}
    if counterfactual and (batch_size := steps // _TARGET_UPDATES) > _MIN_BATCH:
        budget["batch_size"] = min(batch_size, _MAX_BATCH)
    return budget


_COST: dict[str, Any] = {
    "at_least": 0,
    "at_most": 0.1,
    "note": "a share of traded value: 0.0005 is 5 basis points",
}


@dataclass(frozen=True)
class RunSettings:
    """What to train on, for how long, and where.

    Args:
        env: A Gymnasium env id.
        env_kwargs: Keyword arguments of the env, as name=value.
        prices: Price files. One agent is trained on them all.
        demo: Use the daily NASDAQ bars of 1999 to 2018 that come with the arch package.
        out: The run folder. None makes a new one under runs/.
        steps: Env steps to train each agent for, rounded up to whole epochs. None is 50,000 for
            an env, and some millions at a desk. For prices it is one for each bar learned from, and
            at least 40,000.
        epochs: The budget in epochs, in place of steps.
        seeds: Agents to train, with the seeds that follow from seed.
        jobs: Agents trained at once, each in a process. None is one per core.
        threads: Torch threads of each job. One is fastest for the default network.
        accelerator: Where the network runs. "auto" is the CPU when the update can be fused, as
            the default network's can, since a small network is slower on a GPU.
        precision: Lightning's precision setting.
        gradient_clip_val: Largest norm of the gradient. None does not clip.
        validations: Most validations in a run. The best one chooses the checkpoint, except that
            an agent that learns from counterfactuals keeps its last.
        checkpoint_seconds: Least time between the checkpoints that a run resumes from.
        episodes: Episodes in the final evaluation on an env. A desk has many more.
        cluster: Train on the Dask cluster whose scheduler has this address: tcp://host:8786.
        strategy: What a backtest trades: a file of positions, or a function from training bars
            to a policy, as module:function or file.py:function.
    """

    env: str | None = None
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    prices: tuple[str, ...] = ()
    demo: bool = False
    out: str | None = None
    steps: int | None = ranged(None, at_least=1, at_most=10**12)
    epochs: int | None = ranged(None, at_least=1, at_most=10**9)
    seeds: int = ranged(1, at_least=1, at_most=1_000)
    jobs: int | None = ranged(None, at_least=1, at_most=1_024)
    threads: int = ranged(1, at_least=1, at_most=1_024)
    accelerator: Literal["auto", "cpu", "gpu", "cuda", "mps"] = "auto"
    precision: Literal["32-true", "bf16-mixed"] = "32-true"
    gradient_clip_val: float | None = ranged(None, above=0)
    validations: int = ranged(25, at_least=1, at_most=10**9)
    checkpoint_seconds: float = ranged(10.0, at_least=0)
    episodes: int = ranged(20, at_least=1, at_most=100_000)
    cluster: str | None = None
    strategy: str | None = None

    def __post_init__(self) -> None:
        check_fields(self)


@dataclass(frozen=True)
class ComparisonSettings:
    """The budget of a comparison, and how its agents are scored.

    Args:
        seeds: Runs of each agent on each env.
        steps: Env steps of each run.
        seed: The first seed.
        episodes: Greedy episodes in each evaluation.
        evaluations: Points of each learning curve. The last is the run's score.
        confidence: Confidence of each interval, and of the verdicts taken together.
        jobs: Runs at once, each in a process. None is one per core.
    """

    seeds: int = ranged(10, at_least=1, at_most=1_000)
    steps: int = ranged(ENV_STEPS, at_least=1, at_most=10**12)
    seed: int = ranged(0, at_least=0, below=2**31)
    episodes: int = ranged(20, at_least=1, at_most=100_000)
    evaluations: int = ranged(10, at_least=1, at_most=1_000)
    confidence: float = ranged(0.95, at_least=0.5, at_most=0.999)
    jobs: int | None = ranged(None, at_least=1, at_most=1_024)

    def __post_init__(self) -> None:
        check_fields(self)


@dataclass(frozen=True)
class TradingSettings:
    """The costs, trading rules, actions and features of a run on prices.

    Args:
        fee: Commission, as a share of traded value: 0.0005 is 5 basis points.
        spread: Share of traded value lost to the spread on each fill.
        slippage: Share of traded value lost to slippage on each fill.
        borrow_rate: Yearly rate paid on shorts and on leverage.
        initial_capital: Opening equity, shared equally among the series.
        positions: The positions to choose from, as shares of equity. Beyond 1 is leverage.
        bracket: Choose a direction, size, stop-loss and take-profit in place of a position.
        sizes: Sizes of a bracket order, as shares of equity.
        stop_losses: Stops of a bracket order, as shares of the entry price.
        take_profits: Targets of a bracket order, as shares of the entry price.
        reward: The reward in training. Results are always judged on equity after costs.
        lookback: Bars that the features look back over.
        episode_length: Bars in a training episode, which starts at a random bar. An agent that
            learns from counterfactuals has no episodes.
        features: Features that are computed from the bars, as name=module:function or
            name=file.py:function. The run stores their code.
        contract: Trade whole contracts: multiplier=50 tick=0.25 commission=2.25 margin=12000
            maintenance=11000. The last three are money a contract. With a commission, the fee is 0
            unless it is given.
        session: Trading hours: open=09:30 close=16:00 timezone=America/New_York flat=true. With
            flat, nothing is held past the close.
        funding: The column of funding rates, which a long pays and a short receives.
        cash_rate: Yearly interest on cash. Staying flat earns it, and the ratios are beyond it.
        max_leverage: Rebalance a position once it is more than this many times equity.
        impact: Slippage of an order as large as the bar's volume. It goes by the square root.
        portfolio: Trade all the series in one account, with cross-sectional features. A position
            of 1 is then an asset's equal share. One table may hold them all.
        max_gross: In a portfolio, the most that the holdings' sizes add up to, in times equity.
        max_net: In a portfolio, the most by which longs and shorts differ, in times equity.
        target_volatility: Scale the agent's positions so that the account's forecast volatility is
            this much a year: 0.1 is 10%. risk_aversion is then 0 unless it is given.
    """

    fee: float = ranged(5e-4, **_COST)
    spread: float = ranged(0.0, **_COST)
    slippage: float = ranged(0.0, **_COST)
    borrow_rate: float = ranged(0.0, at_least=0)
    initial_capital: float = ranged(10_000.0, above=0)
    positions: tuple[float, ...] = (-1.0, 0.0, 1.0)
    bracket: bool = False
    sizes: tuple[float, ...] = (0.25, 0.5, 1.0)
    stop_losses: tuple[float, ...] = ranged(
        (0.01, 0.02, 0.05), at_most=1, note="a share of the entry price: 0.02 is 2%"
    )
    take_profits: tuple[float, ...] = (0.02, 0.05, 0.1)
    reward: Literal["log_return", "shaped"] = "log_return"
    lookback: int = ranged(64, at_least=1, at_most=100_000)
    episode_length: int = ranged(128, at_least=1, at_most=10**9)
    features: dict[str, Any] = field(default_factory=dict)
    contract: dict[str, Any] = field(default_factory=dict)
    session: dict[str, Any] = field(default_factory=dict)
    funding: str | None = None
    cash_rate: float = ranged(0.0, above=-1, below=1, note="a share: 0.04 is 4% a year")
    max_leverage: float | None = ranged(None, above=0)
    impact: float = ranged(0.0, at_least=0, below=1)
    portfolio: bool = False
    max_gross: float | None = ranged(None, above=0)
    max_net: float | None = ranged(None, at_least=0)
    target_volatility: float | None = ranged(
        None, above=0, at_most=2, note="a share of equity a year: 0.1 is 10%"
    )

    def __post_init__(self) -> None:
        check_fields(self)
        for name in ("contract", "bracket", "max_leverage") if self.portfolio else ():
            if getattr(self, name):
                raise InvalidInputError(
                    f"a portfolio has no {name}: its positions are shares of equity, and its "
                    "limits are max_gross and max_net"
                )
        if not self.portfolio and (self.max_gross, self.max_net) != (None, None):
            raise InvalidInputError("max_gross and max_net are a portfolio's: use max_leverage")
        if self.target_volatility and (self.bracket or self.reward == "shaped"):
            raise InvalidInputError(
                "target_volatility rescales positions, and with bracket orders or the shaped "
                "reward the agent follows its own trade's return: leave one of them out"
            )
        if len(set(self.positions)) < 2:
            raise SettingError("positions", self.positions, "two or more positions")
        for name in ("positions", "sizes", "stop_losses", "take_profits", "features"):
            if (count := len(getattr(self, name))) > MAX_CHOICES:
                raise SettingError(f"the number of {name}", count, f"at most {MAX_CHOICES:,}")
        if not all(isinstance(spec, str) and ":" in spec for spec in self.features.values()):
            wanted = "functions by name, or pairs such as rsi=indicators.py:rsi"
            raise SettingError("features", self.features, wanted)


@dataclass(frozen=True)
class EvaluationSettings:
    """How prices are split in time, and the confidence level of the verdict.

    Args:
        validation_fraction: Share of the bars in a validation period. None is 0.2, or 0.1 in a
            walk forward.
        test_fraction: Share of the bars, at the end, that is tested on. None is 0.2, or 0.5 in a
            walk forward.
        validation_start: Date on which validation starts, in place of its fraction.
        test_start: Date on which testing starts, in place of its fraction.
        folds: Consecutive test periods, each with newly trained agents. None is 1, or 4 in a
            walk forward.
        window: Whether later folds train on all earlier bars, or on as many as the first.
        confidence: Confidence of the intervals, and of the verdicts taken together.
        learn_validation: Let an agent that learns from counterfactuals learn from the validation
            period too. It holds out blocks of both periods in turn, and needs none of its own.
    """

    validation_fraction: float | None = ranged(None, above=0, below=1)
    test_fraction: float | None = ranged(None, above=0, below=1)
    validation_start: str | None = None
    test_start: str | None = None
    folds: int | None = ranged(None, at_least=1, at_most=1_000)
    window: Literal["expanding", "rolling"] = "expanding"
    confidence: float = ranged(0.95, at_least=0.5, below=1)
    learn_validation: bool = True

    def __post_init__(self) -> None:
        check_fields(self)


@dataclass(frozen=True)
class LoadingSettings:
    """How a price file is read, where that cannot be inferred.

    Args:
        columns: Which column has which role, as role=name or role=position: close=Last time=0.
        dayfirst: Whether 03/04/2020 is the 3rd of April.
        decimal: The decimal mark.
        symbol: The symbol to take from a file that holds several.
        encoding: The file's text encoding.
        adjust: None adjusts prices for dividends and splits, by an Adj Close column or else by
            columns of them. True demands an Adj Close, and false takes the prices as written.
        splits: Splits that the file does not record, as date=new shares per old share:
            2020-08-31=4. 1 marks a real move, and auto adjusts for each gap that matches a split.
        extra: Further columns to use as features.
        max_bytes: Largest file that is read, once decompressed.
        timezone: The zone of the bars' clock, such as America/New_York. Times with no offset are
            read in it, and others are shown in it.
        resample: Join trades or bars into bars of this length, such as 1min, 4h or 1D.
        sheet: The sheet to read, where a workbook has prices on several.
    """

    columns: dict[str, Any] = field(default_factory=dict)
    dayfirst: bool | None = None
    decimal: Literal[".", ","] | None = None
    symbol: str | None = None
    encoding: str | None = None
    adjust: bool | None = None
    extra: tuple[str, ...] = ()
    max_bytes: int = 2**31
    timezone: str | None = None
    resample: str | None = None
    sheet: str | None = None
    splits: dict[str, Any] | Literal["auto"] = field(default_factory=dict)
