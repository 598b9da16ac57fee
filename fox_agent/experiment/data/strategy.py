"""Turn a user's strategy, as precomputed targets or a function, into orders for a backtest."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fox_agent.errors import InvalidInputError, InvalidTypeError
from fox_agent.evaluation.checks.lookahead import checked_values
from fox_agent.evaluation.splits import MIN_PERIOD_BARS, Period, make_folds
from fox_agent.experiment.config.resolution import Config
from fox_agent.experiment.config.settings import EvaluationSettings
from fox_agent.experiment.data.user_code import missing_column_errors
from fox_envs import Timeline, suspected_leak
from fox_envs._internal import check_close_stamps

MAX_LEVERAGE = 100
# This share of the targets may have no bar, since the loader may have dropped rows.
_MAX_UNMATCHED = 0.05
# A smaller position is rounding error, such as demeaning leaves.
_DUST = 1e-12

# From this ratio on, bars have a longer interval, and not just irregular lengths.
_LONGER_RATIO = 1.5


@dataclass(frozen=True)
class Strategy:
    """A strategy's targets and orders, validated.

    Attributes:
        targets: By series, the target position, indexed by the bar that decided it.
        orders: By series, the orders (bars, 2) that follow from the targets.
        lagged_orders: The orders if each target had seen every bar that had started by its time.
            Only for precomputed targets in a portfolio whose bars differ in length or zone.
        folds: Each fold's "test" period, and for a function its "train" period, as in JSON.
        leak: Why the targets seem to leak the future, if they do.
        notes: What was inferred about the targets.
    """

    targets: dict[str, pd.Series]
    orders: dict[str, np.ndarray]
    lagged_orders: dict[str, np.ndarray]
    folds: list[dict[str, dict[str, str]]]
    leak: str | None
    notes: list[str]

    @property
    def tests(self) -> list[Period]:
        return [Period.from_dict(fold["test"]) for fold in self.folds]

    @property
    def period(self) -> Period:
        return Period(self.tests[0].first, self.tests[-1].last)


def prepare(series: Mapping[str, pd.DataFrame], positions: Any, config: Config) -> Strategy:
    """Validate precomputed targets, or walk a function forward to get them."""
    check_close_stamps(series)
    notes: list[str] = []
    is_portfolio, is_function = config.trading.portfolio, callable(positions)
    accounts = [series] if is_portfolio else [{name: bars} for name, bars in series.items()]
    timeline = Timeline([bars.index for bars in series.values()])
    if is_function:
        targets, folds = _walk_forward(series, positions, config.evaluation, timeline, is_portfolio)
        stated = {name: each.index for name, each in targets.items()}
    else:
        given, targets, stated = _by_name(positions, list(series)), {}, {}
        for name, bars in series.items():
            index = timeline.times if is_portfolio else bars.index
            targets[name], stated[name] = _align_to_bars(given[name], index, notes)
        first = min(each.index[1] for each in targets.values())
        last = max(each.index[-1] for each in targets.values())
        folds = [{"test": Period(first, last).to_dict()}]

    for asset, (name, own) in enumerate(targets.items()):
        if is_portfolio:
            rows = timeline.closes if is_function else timeline.opens
            own = _between_bars(own, timeline.times[rows[asset]])
        own = _validated(own, notes, bool(config.trading.contract))[stated[name]]
        is_by_row = is_function and is_portfolio and not timeline.synchronous
        targets[name] = by_own_bars(own, timeline, asset) if is_by_row else own
    orders: dict[str, np.ndarray] = {}
    for account in accounts:
        orders |= schedule(account, targets, None if is_function else notes)
    may_leak = is_portfolio and not is_function and not timeline.synchronous
    lagged = schedule(series, targets, None, lagged=True) if may_leak else {}
    leaks = (_leak(series[name], each, orders[name]) for name, each in targets.items())
    leak = next(filter(None, leaks), None)
    return Strategy(targets, orders, lagged, folds, leak, list(dict.fromkeys(notes)))


def _walk_forward(
    series: Mapping[str, pd.DataFrame],
    function: Callable[[pd.DataFrame], Any],
    split: EvaluationSettings,
    timeline: Timeline,
    is_portfolio: bool,
) -> tuple[dict[str, pd.Series], list[dict[str, dict[str, str]]]]:
    """Fit ``function`` on each fold. Returns the targets by series, and the folds' periods."""
    folds = make_folds(
        timeline.times,
        # Nothing is validated, so make the shortest validation period, and train on it too.
        validation_fraction=MIN_PERIOD_BARS / len(timeline.times),
        test_fraction=split.test_fraction or 0,
        folds=split.folds or 1,
        rolling=split.window == "rolling",
        test_start=split.test_start,
    )
    periods = [(Period(fold.train.first, fold.validation.last), fold.test) for fold in folds]
    targets: dict[str, Any] = {}
    # For each call of the function: a label, its bars, and the series whose targets it gives.
    groups = [(name, bars, [name]) for name, bars in series.items()]
    if is_portfolio:
        pairs = zip(series.items(), timeline.closes, strict=True)
        closed = {name: bars.set_axis(timeline.times[rows]) for (name, bars), rows in pairs}
        table = pd.concat(closed, axis=1, sort=True).reindex(timeline.times).swaplevel(axis=1)
        groups = [("the portfolio", table, list(series))]
    for name, bars, names in groups:
        with missing_column_errors("the strategy", bars.columns.unique(0)):
            parts = [_fold_targets(name, bars, function, names, *fold) for fold in periods]
        # The last close of a test period is decided by the next fold's policy.
        whole = pd.concat([*(part.iloc[:-1] for part in parts), parts[-1].iloc[-1:]])
        targets |= dict(whole.items())
    return targets, [{"train": train.to_dict(), "test": test.to_dict()} for train, test in periods]


def _fold_targets(
    name: str,
    bars: pd.DataFrame,
    function: Callable[[pd.DataFrame], Any],
    names: list[str],
    train: Period,
    test: Period,
) -> pd.DataFrame:
    """Targets for each of ``names``, from the last training bar to the last test bar."""
    known, tested = train.rows(bars.index), test.rows(bars.index)
    if min(len(known), len(tested)) < MIN_PERIOD_BARS:
        raise InvalidInputError(
            f"{name} has {len(known)} bars to train on and {len(tested)} to test on from "
            f"{test.first}, and needs {MIN_PERIOD_BARS} of each: give a longer history"
        )
    policy = function(bars.iloc[known.start : known.stop].copy())
    if isinstance(policy, pd.Series | pd.DataFrame | np.ndarray):
        policy = function  # A rule that fits nothing is its own policy.
    elif not callable(policy):
        raise InvalidTypeError(
            "the function must return a policy, which is a function from bars to a target for "
            f"each, not {type(policy).__name__}"
        )
    first = tested.start - 1

    def in_order(given: pd.DataFrame) -> Any:
        output = policy(given)
        if len(names) == 1 or not isinstance(output, pd.DataFrame):
            return output
        return pd.DataFrame(_by_name(output, names))[names]

    values = checked_values(in_order, bars.iloc[: tested.stop], "the policy", focus=first)
    if values.shape[1] != len(names):
        wanted = f"{len(names)} targets" if names[1:] else "one target"
        raise InvalidInputError(f"the policy must give {wanted} a bar, not {values.shape[1]}")
    return pd.DataFrame(values[first:], bars.index[first : tested.stop], names)


def _by_name(positions: Any, names: list[str]) -> Mapping[str, Any]:
    """The positions as a mapping with an entry for each of ``names``."""
    if isinstance(positions, pd.DataFrame):
        alone = len(names) == positions.shape[1] == 1
        positions = positions.iloc[:, 0] if alone else dict(positions.items())
    if not isinstance(positions, Mapping):
        positions = {names[0]: positions}
    positions = {str(name): each for name, each in positions.items()}
    if set(positions) != set(names):
        raise InvalidInputError(
            f"give the positions as a dict with a Series for each of {', '.join(names)}"
        )
    return positions


def _align_to_bars(
    given: Any, index: pd.DatetimeIndex, notes: list[str]
) -> tuple[pd.Series, pd.DatetimeIndex]:
    """Forward-fill ``given`` onto the bars that it spans. Also returns the bars that it labels."""
    if not isinstance(given, pd.Series) or not isinstance(given.index, pd.DatetimeIndex):
        kind = type(getattr(given, "index", None) if isinstance(given, pd.Series) else given)
        raise InvalidTypeError(
            "positions must be a Series whose index is the bars' times, or a function from "
            f"training bars to a policy, not {kind.__name__}"
        )
    if (given.index.tz is None) != (index.tz is None):
        raise InvalidInputError(
            f"the positions' times are in {given.index.tz or 'no zone'} and the bars' in "
            f"{index.tz or 'no zone'}: give both the same, with tz_localize"
        )
    try:
        given = pd.Series(given.to_numpy(float, na_value=np.nan), given.index).sort_index()
    except (TypeError, ValueError):
        raise InvalidInputError(f"positions must be numbers, not {given.dtype}") from None
    if not given.index.is_unique:
        twice = given.index[given.index.duplicated()][0]
        raise InvalidInputError(f"the positions have two targets at {twice}: keep one")
    counts = np.arange(len(given))
    if not given.index.equals(index):
        unmatched = given.index[~given.index.isin(index)]
        if len(unmatched) > _MAX_UNMATCHED * len(given):
            raise InvalidInputError(
                f"{len(unmatched):,} of the positions' {len(given):,} times are not those of bars, "
                f"first {unmatched[0]}: label each target with the bar at whose close it is decided"
            )
        if len(unmatched):
            notes.append(
                f"{len(unmatched):,} targets have no bar, first at {unmatched[0]}, and count from "
                "the next"
            )
        index = index[(index >= given.index.min()) & (index <= given.index.max())]
        counts = given.index.searchsorted(index, side="right")
        given = given.reindex(index, method="ffill")
    if len(given) < 2:
        raise InvalidInputError("the positions must span at least 2 bars: one decides, one fills")
    is_stated = np.diff(counts, prepend=-1) > 0
    is_stated[-1] = True  # so that the targets, once stored, span the same bars
    return given.set_axis(index), index[is_stated]


def _between_bars(targets: pd.Series, own: pd.DatetimeIndex) -> pd.Series:
    """Fill missing targets at times when only other assets have a bar. ``own`` are this one's."""
    if targets.isna().all():
        return targets.fillna(0.0)
    return targets.where(targets.index.isin(own), targets.ffill())


def _validated(targets: pd.Series, notes: list[str], in_contracts: bool) -> pd.Series:
    """Refuse missing, fractional-contract or excessive targets, and zero the warm-up and dust."""
    missing = targets.isna().to_numpy()
    warm_up = int(missing.argmin())
    if missing[warm_up:].any():
        time = targets.index[warm_up + missing[warm_up:].argmax()]
        raise InvalidInputError(
            f"the position at {time} is missing: use ffill() to keep the last one, or fillna(0) "
            "to go flat. Targets that leave such rows out rebalance at each row given"
        )
    if warm_up:
        notes.append(f"the targets before {targets.index[warm_up]} are missing, and count as flat")
    if in_contracts and (fractional := targets.fillna(0.0) % 1 != 0).any():
        time = fractional.idxmax()
        raise InvalidInputError(
            f"the position at {time} is {targets[time]:g}, but with a contract it is a whole "
            "number of contracts: use round()"
        )
    if (sizes := targets.abs()).max() > MAX_LEVERAGE and not in_contracts:
        raise InvalidInputError(
            f"the position at {sizes.idxmax()} is {targets[sizes.idxmax()]:g}, beyond the limit of "
            f"{MAX_LEVERAGE}: a position is a share of equity, so 1 is all of it"
        )
    return targets.where(sizes > _DUST, 0.0)


def _leak(bars: pd.DataFrame, targets: pd.Series, orders: np.ndarray) -> str | None:
    if targets.empty:
        return None
    decided = bars[["open", "close"]].assign(position=np.append(orders[1:, 0], targets.iloc[-1]))
    text = suspected_leak(decided.loc[targets.index[0] : targets.index[-1]], "position")
    return text and "The " + text


def schedule(
    series: Mapping[str, pd.DataFrame],
    targets: Mapping[str, pd.Series],
    notes: list[str] | None,
    lagged: bool = False,
) -> dict[str, np.ndarray]:
    """The orders (bars, 2) of each series in one account: the target, and the rebalances so far.

    A target is decided at the close of the bar that labels it. Pass ``notes`` for precomputed
    targets: those that may have come from another series' longer bars then wait for these to close,
    and a note says so. With ``lagged``, each waits for every bar that had started by its time.
    """
    timeline = Timeline([bars.index for bars in series.values()])
    labels = [timeline.times.searchsorted(targets[name].index) for name in series]
    rebalances = [_rebalances(*each) for each in zip(labels, timeline.opens, strict=True)]
    if all(np.array_equal(each, labels[0]) for each in labels):  # A table's row is one order.
        rebalances = [np.logical_or.reduce(rebalances)] * len(series)
    latest = np.zeros(len(timeline.times), int)
    for opens, closes in zip(timeline.opens, timeline.closes, strict=True):
        latest[opens] = np.maximum(latest[opens], closes)

    orders = {}
    for asset, name in enumerate(series):
        opens, values = timeline.opens[asset], targets[name].to_numpy()
        decided = np.maximum.accumulate(latest)
        if not lagged:
            decided = latest.copy()
            decided[opens] = timeline.closes[asset]
        decided = decided[labels[asset]]
        if notes is not None and not timeline.synchronous:
            is_order = rebalances[asset] | (np.diff(values, prepend=0) != 0)
            waiting = _after_longer_bars(timeline, asset, labels[asset], is_order)
            if (waiting > decided).any():
                notes.append(
                    f"targets for {name} that change only as another asset's longer bar starts "
                    "count from that bar's close"
                )
            decided = np.maximum(decided, waiting)
        table = np.column_stack([np.r_[0, values], np.r_[0, rebalances[asset].cumsum()]])
        orders[name] = table[np.maximum.accumulate(decided).searchsorted(opens)]
    return orders


def by_own_bars(targets: pd.Series, timeline: Timeline, asset: int) -> pd.Series:
    """Relabel targets, decided at the end of each timeline row, with the asset's own bars."""
    opens = timeline.opens[asset]
    last_rows = timeline.times[np.append(opens[1:] - 1, timeline.closes[asset][-1])]
    own = targets.reindex(last_rows).set_axis(timeline.times[opens])
    return own[last_rows.isin(targets.index)]


def _rebalances(labels: np.ndarray, opens: np.ndarray) -> np.ndarray:
    """A mask of the targets that follow a bar with none, and so rebalance."""
    bars = opens.searchsorted(labels, side="right")
    return np.diff(bars, prepend=bars[:1]) > 1


def _after_longer_bars(
    timeline: Timeline, asset: int, labels: np.ndarray, is_order: np.ndarray
) -> np.ndarray:
    """For each target, the timeline row in which the longer bar that it may have seen closes.

    That applies while every order so far has come at the start of such a bar. Elsewhere it is 0.
    """
    waiting = np.zeros(len(labels), int)
    for other, length in enumerate(timeline.lengths):
        if length >= _LONGER_RATIO * timeline.lengths[asset]:
            bars = timeline.opens[other].searchsorted(labels, side="right")
            is_first = np.diff(bars, prepend=-1) > 0
            follows = is_order & np.logical_and.accumulate(is_first | ~is_order)
            follows[:1] &= np.isin(labels[:1], timeline.opens[other])
            waiting = np.maximum(waiting, follows * np.r_[0, timeline.closes[other]][bars])
    return waiting
