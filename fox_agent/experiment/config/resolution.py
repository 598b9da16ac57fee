"""Resolve a run's settings from layers: defaults, then config files, then keywords or flags."""

import dataclasses
import math
import secrets
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from fox_agent.agent.counterfactual import eligibility
from fox_agent.agent.settings import (
    DEFAULT_ENVS,
    MAX_TABLE_ACTIONS,
    MAX_TABLE_FEATURES,
    RELEASED_VALUES,
    REMOVED_SETTINGS,
    C51Settings,
)
from fox_agent.errors import InvalidInputError, MissingFileError, SettingError
from fox_agent.experiment.config.schema import (
    BACKTEST_SETTINGS,
    PRICE_SECTIONS,
    READING_SETTINGS,
    SECTIONS,
    SETTINGS,
    parse_settings,
    read_yaml,
    suggestion,
)
from fox_agent.experiment.config.settings import (
    COUNTERFACTUAL_DEFAULTS,
    DESK_DEFAULTS,
    DESK_STEPS_ON_BARS,
    ENV_STEPS,
    EXPLORING_DEFAULTS,
    MAX_AGENTS,
    PRICE_EPOCHS,
    EvaluationSettings,
    LoadingSettings,
    RunSettings,
    TradingSettings,
    price_steps,
)
from fox_agent.experiment.messages import Message, option

FORMAT_VERSION = 2
CONFIG_SUFFIXES = (".toml", ".yaml", ".yml", ".json")

# Mutually exclusive settings. A layer that sets one of a group drops earlier layers' values for all
# of it.
_ALTERNATIVES = (
    {"env", "prices", "demo"},
    {"steps", "epochs"},
    {"validation_fraction", "validation_start"},
    {"test_fraction", "test_start"},
)
_ENV_ONLY = (
    "env_kwargs",
    "episodes",
    "eval_episodes",
    "eval_max_steps",
    "eval_epsilon",
    "action_mask",
    "history",
    "memory",
    "grid_reach",
)
# Feature counts, written out so that resolving settings does not import `fox_envs`.
_BUILT_IN_FEATURES, _CROSS_SECTIONAL_FEATURES = 31, 13
_BRACKET_ONLY = ("sizes", "stop_losses", "take_profits")


@dataclass(frozen=True)
class Config:
    """A run's settings by section, validated and with every default filled in."""

    run: RunSettings
    trading: TradingSettings
    evaluation: EvaluationSettings
    loading: LoadingSettings
    agent: C51Settings

    @property
    def trades(self) -> bool:
        """Whether the run is on prices, as opposed to an env id."""
        return self.run.env is None

    @property
    def desk(self) -> str | None:
        """The env's id, if it is that of hedging, market making or execution."""
        return _desk_of(self.run.env)

    @property
    def desk_bars(self) -> str | None:
        return self.run.env_kwargs.get("bars") if self.desk else None

    @property
    def columns(self) -> tuple[str, ...]:
        """The extra columns that are read besides OHLCV. All are features."""
        return tuple(dict.fromkeys([*self.loading.extra, *filter(None, [self.trading.funding])]))

    @property
    def counterfactual(self) -> bool:
        """Whether the run uses the counterfactual algorithm, on every position's return."""
        trading = self.trading
        entries = _BUILT_IN_FEATURES + len(self.columns) + len(trading.features)
        entries += (_CROSS_SECTIONAL_FEATURES + len(self.columns)) * trading.portfolio
        holdings, actions = 1, len(trading.positions)  # A long list is interpolated.
        if trading.bracket:
            holdings = 2 * len(trading.sizes) + 1
            actions = 3 * math.prod(
                map(len, (trading.sizes, trading.stop_losses, trading.take_profits))
            )
        return self.trades and eligibility.applies(self.agent, entries, holdings, actions)

    @property
    def learns_validation(self) -> bool:
        """Whether the validation period is trained on too, under cross-validation."""
        return self.counterfactual and self.evaluation.learn_validation

    @property
    def seeds(self) -> range:
        first = self.agent.seed or 0
        return range(first, first + self.run.seeds)

    @property
    def epochs(self) -> int:
        return math.ceil((self.run.steps or 0) / self.agent.steps_per_epoch)

    @property
    def total_steps(self) -> int:
        """Each agent's env steps: the budget, rounded up to whole epochs."""
        return self.epochs * self.agent.steps_per_epoch

    def values(self) -> dict[str, Any]:
        """The settings that apply to this run, as a flat dict that `resolve` accepts."""
        unused = {"out", "epochs", "cluster", *_inapplicable(vars(self.run) | vars(self.trading))}
        unused |= SETTINGS.keys() - BACKTEST_SETTINGS if self.run.strategy else {"strategy"}
        return {
            name: getattr(getattr(self, setting.section), name)
            for name, setting in SETTINGS.items()
            if name not in unused
        }

    def to_yaml(self) -> str:
        document: dict[str, Any] = {"fox_agent_format": FORMAT_VERSION}
        for name, value in self.values().items():
            document.setdefault(SETTINGS[name].section, {})[name] = value
        return yaml.safe_dump(document, sort_keys=False, allow_unicode=True)


def read_config(path: Path) -> dict[str, Any]:
    """The settings in a TOML or YAML file, whether at its top level or under their sections.

    In a run's config.yaml, an agent setting that was added later gets the value that keeps the
    run's behaviour.
    """
    if not path.is_file():
        raise MissingFileError(f"there is no config file {path}")
    if path.suffix.lower() not in CONFIG_SUFFIXES:
        raise InvalidInputError(f"{path}: a config file's name must end in .toml, .yaml or .yml")
    try:
        text = path.read_text(encoding="utf-8-sig")
        document = tomllib.loads(text) if path.suffix.lower() == ".toml" else read_yaml(text)
        values = parse_settings(_flatten({} if document is None else document))
    except (ValueError, yaml.YAMLError) as error:
        raise InvalidInputError(f"{path}: {' '.join(str(error).split())}") from None
    if "prices" in values:
        values["prices"] = tuple(_relative_to_config(path, name) for name in values["prices"])
    if values.get("strategy"):
        values["strategy"] = _relative_to_config(path, values["strategy"])
    if "features" in values:
        values["features"] = {
            n: _relative_to_config(path, str(s)) for n, s in values["features"].items()
        }
    return values


def _relative_to_config(config: Path, name: str) -> str:
    """Resolve a file, or a file:function, against the config's folder if it exists there."""
    near = (config.parent / file for file in (name, name.rpartition(":")[0]))
    return str(config.parent / name) if any(each.is_file() for each in near) else name


def names_function(text: str) -> bool:
    return ":" in text and text.rpartition(":")[2].isidentifier()


def _absolute(spec: Any) -> Any:
    """Make the path in a file:function absolute. A module:function is unchanged."""
    file = str(spec).rpartition(":")[0]
    return str(Path(spec).absolute()) if file.endswith((".py", ".pkl")) else spec


def _flatten(document: Any) -> dict[str, Any]:
    """Merge a config document's sections into one dict, and migrate a stored run's settings."""
    if not isinstance(document, dict):
        raise InvalidInputError(
            "expected settings and their values, such as `steps: 10000` in YAML"
        )
    is_saved_run = "fox_agent_format" in document
    version = document.pop("fox_agent_format", FORMAT_VERSION)
    if version not in (1, FORMAT_VERSION):
        raise InvalidInputError(
            f"it has format {version}, and this fox-agent reads up to {FORMAT_VERSION}: "
            "upgrade fox-agent"
        )
    values: dict[str, Any] = {}
    for key, value in document.items():
        name = str(key).replace("-", "_")
        if isinstance(value, dict) and name not in SECTIONS and name not in SETTINGS:
            advice = suggestion(name, [*SECTIONS, *SETTINGS])
            raise InvalidInputError(f"unknown section or setting {key!r}. {advice}")
        entries = (value or {}) if name in SECTIONS else {name: value}
        if not isinstance(entries, dict):
            raise InvalidInputError(f"{key} is a section, and must hold settings")
        if twice := values.keys() & entries.keys():
            raise InvalidInputError(f"{min(twice)} is set twice")
        values |= entries
    if not is_saved_run or values.get("strategy"):
        return values
    values = {name: value for name, value in values.items() if name not in REMOVED_SETTINGS}
    if not values.get("env"):
        values = {"learn_validation": False} | values
    observes_trade = values.get("bracket") or values.get("reward") == "shaped"
    is_long = len(values.get("positions", ())) > MAX_TABLE_ACTIONS
    if version == 1 and (observes_trade or is_long) and values.get("counterfactual") is None:
        values["counterfactual"] = False  # These runs always stepped through the env.
    unused = () if values.get("env") else _ENV_ONLY
    return {name: old for name, old in RELEASED_VALUES.items() if name not in unused} | values


def merge(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Merge dicts of parsed settings. Later layers win."""
    values: dict[str, Any] = {}
    for layer in layers:
        for names in _ALTERNATIVES:
            if any(layer.get(name) for name in names):
                values = {name: value for name, value in values.items() if name not in names}
        values |= layer
    return values


def resolve(given: Mapping[str, Any], *, walk_forward: bool = False) -> Config:
    """Fill in the defaults that suit the source, and check every value."""
    sources = [name for name in ("env", "prices", "demo") if given.get(name)]
    if len(sources) != 1:
        raise InvalidInputError(
            Message(
                "name one thing to train on: an env id such as CartPole-v1, ",
                Message("DataFrames or ", command=""),
                "price files, or ",
                option("demo", True),
            )
        )
    trades = sources != ["env"]
    if walk_forward and not trades:
        raise InvalidInputError(
            f"a walk forward needs prices, and {given['env']} was read as an env id"
        )
    for name, reason in _inapplicable(given).items():
        if given.get(name, SETTINGS[name].default) != SETTINGS[name].default:
            raise InvalidInputError(Message(f"{name} ", reason))
    if given.get("steps") and given.get("epochs"):
        raise InvalidInputError("give the budget as steps or as epochs, not both")

    values = {"seed": 0, **given}
    if desk := _desk_of(given.get("env")):
        defaults = dict(DESK_DEFAULTS[desk])
        if given.get("head") == "scalar":
            defaults["cvar"] = None
        if given.get("env_kwargs", {}).get("bars") is not None:
            defaults["steps"] = DESK_STEPS_ON_BARS
        values = merge(defaults, values)
    if values["seed"] is None:
        values["seed"] = secrets.randbelow(2**31)
    if "commission" in values.get("contract", {}):
        values.setdefault("fee", 0.0)
    values["prices"] = tuple(str(Path(path).absolute()) for path in values.get("prices", ()))
    values["features"] = {n: _absolute(s) for n, s in values.get("features", {}).items()}
    if spec := values.get("strategy"):
        values["strategy"] = _absolute(spec) if names_function(spec) else str(Path(spec).absolute())
    split = (0.1, 0.5, 4) if walk_forward else (0.2, 0.2, 1)
    for name, default in zip(("validation_fraction", "test_fraction", "folds"), split, strict=True):
        if values.get(name) is None:
            values[name] = default
    config = _config_of(values)
    if trades:
        defaults = COUNTERFACTUAL_DEFAULTS if config.counterfactual else EXPLORING_DEFAULTS
        if config.counterfactual and config.trading.target_volatility:
            defaults = defaults | {"risk_aversion": 0.0}  # The target has settled the risk.
        config = _config_of(defaults | values)
    if trades and config.agent.risk_aversion != 1 and not config.counterfactual:
        raise InvalidInputError(eligibility.NEEDS_RETURN_FORECAST)
    if trades and config.agent.counterfactual and not config.counterfactual:
        raise InvalidInputError(
            "learning from counterfactuals needs the categorical head, and "
            f"at most {MAX_TABLE_FEATURES} features and, with brackets, "
            f"{MAX_TABLE_ACTIONS // 2 - 1} sizes: leave counterfactual out"
        )
    if (agents := config.run.seeds * (config.evaluation.folds or 1)) > MAX_AGENTS:
        raise SettingError("seeds times folds", agents, f"at most {MAX_AGENTS:,}")
    return _with_budget(config)


def _config_of(values: Mapping[str, Any]) -> Config:
    return Config(
        **{
            section: owner(**{k: v for k, v in values.items() if SETTINGS[k].section == section})
            for section, owner in SECTIONS.items()
        }
    )


def _with_budget(config: Config) -> Config:
    run, given = config.run, config.agent
    envs = DEFAULT_ENVS if config.counterfactual else given.num_envs or DEFAULT_ENVS
    # The default buffer depends on the size of an observation too, so the agent chooses it.
    agent = dataclasses.replace(given.for_envs(envs), buffer_size=given.buffer_size)
    default = agent.total_steps or ENV_STEPS * max(envs, DEFAULT_ENVS) // DEFAULT_ENVS
    if config.trades:
        default = agent.total_steps or price_steps(config.agent, config.counterfactual)
        if given.steps_per_epoch is None:
            agent = dataclasses.replace(
                agent, steps_per_epoch=price_steps(given, config.counterfactual) // PRICE_EPOCHS
            )
    steps = run.epochs * agent.steps_per_epoch if run.epochs else run.steps or default
    return dataclasses.replace(
        config,
        run=dataclasses.replace(run, steps=steps, epochs=None),
        agent=dataclasses.replace(agent, steps_per_epoch=min(agent.steps_per_epoch, steps)),
    )


def _desk_of(env: str | None) -> str | None:
    name = (env or "").removeprefix("fox_envs:")
    return next((desk for desk in DESK_DEFAULTS if desk in (name, f"{name}-v0")), None)


def _inapplicable(values: Mapping[str, Any]) -> dict[str, str]:
    """The settings that a run with these ``values`` would ignore, each with the reason."""
    if values.get("env"):
        used = {"confidence"} if _desk_of(values["env"]) else set()
        if used and values.get("env_kwargs", {}).get("bars") is not None:
            used |= {"test_fraction", "test_start", *READING_SETTINGS}
        names = [
            n for n, each in SETTINGS.items() if each.section in PRICE_SECTIONS and n not in used
        ]
        return dict.fromkeys(names, "applies to price files. Give an env's options by env_kwargs")
    unused = dict.fromkeys(_ENV_ONLY, "applies to an env id, not to prices")
    if values.get("bracket"):
        return unused | {"positions": "does not apply to bracket orders: set sizes"}
    advice = Message("applies to bracket orders: add ", option("bracket", True))
    return unused | dict.fromkeys(_BRACKET_ONLY, advice)
