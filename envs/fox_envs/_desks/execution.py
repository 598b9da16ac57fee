"""FoxExecution-v0: sell a parent order, in the model of Almgren and Chriss (2001)."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from gymnasium import spaces

from fox_envs._arguments import integer, number
from fox_envs._desks.arrays import Array, Arrays, Streams
from fox_envs._desks.history import WARM_UP, History, refuse_unused
from fox_envs._desks.model import Model, Picture, Policy, Rule, State, nearest, one_of, positive
from fox_envs._errors import EnvValueError

# An action sells this many times the even share of what is left.
PACES = np.array([0, 0.25, 0.45, 0.62, 0.8, 1, 1.22, 1.5, 1.85, 2.3, 2.9, 3.7, 5, 8])
_MAX_STEPS, _MAX_LOTS = 400, 2_000
# Simulated log volume is a daily profile, plus a Markov chain on these many standard deviations.
_LEVELS = np.linspace(-2, 2, 9)
_MAX_SURPRISE = math.log(10)  # A bar counts as from a tenth to ten times its expected volume.
_SEASONAL_BARS = 100  # the memory of the profile in bars, at each time of day
_TIME, _LEFT, _LAG, _SURPRISE, _PROFILE, _VWAP, _VOLATILITY = range(7)


class Execution(Model):
    """Prices and profits are in basis points of the order's value at arrival.

    Selling a share n of the order in a step of relative volume v fills at `impact * steps * n / v`
    below the price, and lowers the price by `permanent_impact * n`. The step's volume is not known
    until it is over. The last step sells all that is left.

    Args:
        lots: The order is sold in whole lots.
        impact: What even slices cost at the usual volume.
        risk_aversion: The reward is the profit, less this times the variance of what is unsold.
        reward: "denoised" has the same best policy, and is easier to learn from. It leaves out the
            price's own moves, takes simulated costs at their expected value, and is shaped by the
            cost of selling the rest evenly.
        volatility: Of the price over the whole order. None is 100.
        volume_noise: The standard deviation of log volume around its profile. None is 0.5.
        persistence: That noise's autocorrelation. None is 0.8.
        seasonality: Log volume at the open and the close, less that at midday. None is 0.7.
        bars: Bars to take the returns and the volume from. A step is then a bar.
        warm_up: The first bars, which only feed the forecasts. None is 64, the least.
    """

    observed = (
        "time_left",
        "left",
        "lag",
        "volume_surprise",
        "volume_profile",
        "vwap_left",
        "log_volatility",
    )
    unit = "basis points"

    def __init__(
        self,
        arrays: Arrays,
        *,
        steps: int = 20,
        lots: int = 200,
        impact: float = 10.0,
        permanent_impact: float = 5.0,
        risk_aversion: float = 1e-3,
        reward: str = "realised",
        volatility: float | None = None,
        volume_noise: float | None = None,
        persistence: float | None = None,
        seasonality: float | None = None,
        bars: Any = None,
        loading: Mapping[str, Any] | None = None,
        warm_up: int | None = None,
    ) -> None:
        super().__init__(arrays)
        self.action_space = spaces.Discrete(len(PACES))
        self.steps, self.lots = (
            integer("steps", steps, 1, _MAX_STEPS),
            integer("lots", lots, 1, _MAX_LOTS),
        )
        self.terms = terms = {
            "steps": self.steps,
            "lots": self.lots,
            "impact": positive("impact", impact, 1e4),
            "permanent_impact": number("permanent_impact", permanent_impact, 0, 2 * impact * steps),
            "risk_aversion": number("risk_aversion", risk_aversion, 0, 1e3),
            "reward": one_of("reward", reward, "realised", "denoised"),
        }
        self._paces = arrays(PACES)
        simulated = {
            "volatility": (volatility, 100.0, 1e4),
            "volume_noise": (volume_noise, 0.5, 2),
            "persistence": (persistence, 0.8, 1),
            "seasonality": (seasonality, 0.7, 5),
        }
        if bars is not None:
            refuse_unused("with bars", {name: given for name, (given, *_) in simulated.items()})
            history = History(bars, loading, warm_up, self.steps)
            self._first_row = history.first
            self.windows, terms["bars"] = history.windows, history.digest
            self._returns, self._volatility = arrays(history.returns), arrays(history.volatility)
            log_volume, slots, expected = _volumes(history.bars)
            self._log_volume, self._slots = arrays(log_volume), arrays(slots, "int64")
            self._expected, self._slot_count = arrays(expected.ravel()), expected.shape[1]
            return
        refuse_unused("without bars", {"loading": loading, "warm_up": warm_up})
        self.is_solvable = True
        for name, (given, default, below) in simulated.items():
            terms[name] = number(name, default if given is None else given, 0, below)
        self._profile = terms["seasonality"] * np.linspace(-1, 1, self.steps) ** 2
        self._levels, rho = terms["volume_noise"] * _LEVELS, terms["persistence"]
        density = -((_LEVELS - rho * _LEVELS[:, None]) ** 2) / (2 * (1 - rho**2))
        density = np.exp(density - density.max(1, keepdims=True))
        self._moves = density / density.sum(1, keepdims=True)
        self._first = np.exp(-(_LEVELS**2) / 2) / np.exp(-(_LEVELS**2) / 2).sum()
        thresholds = np.cumsum([*self._moves, self._first], 1)[:, :-1]
        self._tables = arrays(self._profile[None]), arrays(self._levels), arrays(thresholds)
        # The expected 1 / v of each step and its sum over the later ones, given the last level.
        inverse_profile = np.exp(-_schedule(np, self._profile[None])["profile"][0, :-1, None])
        now = inverse_profile * (self._moves @ np.exp(-self._levels))
        later = np.zeros_like(now)
        for time in reversed(range(self.steps - 1)):
            later[time] = self._moves @ (now[time + 1] + later[time + 1])
        self._inverse = {"inverse_now": arrays(now.ravel()), "inverse_later": arrays(later.ravel())}

    def start(self, random: Streams, windows: Array | None) -> State:
        state = self._simulated(random) if windows is None else self._replayed(windows)
        state["lots"] = self.xp.full_like(state["volatility"], self.lots)
        return state

    def step(
        self, state: State, time: Array, actions: Array, random: Streams
    ) -> tuple[State, Array, Array]:
        xp, at = self.xp, self.arrays.at
        steps_left = self.steps - self.arrays.floats(time)
        sold = _sold(xp, xp.take(self._paces, actions), state["lots"], steps_left)
        inverse_volume = xp.exp(-at(state["profile"], time) - at(state["surprises"], time + 1))
        lots = state["lots"] - sold
        costs, penalty = self._costs(sold, lots, inverse_volume, state["volatility"])
        profit = lots / self.lots * at(state["moves"], time) - costs
        reward = profit - penalty
        if self.terms["reward"] == "denoised":
            now, later = xp.ones_like(lots), steps_left - 1
            if "inverse_now" in state:
                now, later = at(state["inverse_now"], time), at(state["inverse_later"], time)
                costs, _ = self._costs(sold, lots, now, state["volatility"])
            before = self._even_cost(state["lots"], steps_left, now + later, state["volatility"])
            after = self._even_cost(lots, steps_left - 1, later, state["volatility"])
            reward = before - after - costs - penalty
        return {"lots": lots}, profit, reward

    def observe(self, state: State, time: Array) -> list[Array]:
        paths = (self.arrays.at(state[name], time) for name in ("surprises", "relative", "vwap"))
        return self._observed(
            self.xp, self.arrays.floats(time), state["lots"], *paths, state["volatility"]
        )

    @property
    def rules(self) -> dict[str, Rule]:
        candidates = np.geomspace(1e-5, 1e-1, 25).tolist()
        return {
            "twap": Rule(self._twap),
            "vwap": Rule(self._vwap),
            "almgren_chriss": Rule(
                self._almgren_chriss, "risk_aversion", self.terms["risk_aversion"], candidates
            ),
        }

    @property
    def picture(self) -> Picture:
        return Picture(
            "The last step's volume over its usual, in logs", "Pace, in even shares", _paces
        )

    def solve(self, policy: Policy | None) -> tuple[float, Policy]:
        if not self.is_solvable:
            return super().solve(policy)
        lots, levels = np.indices((self.lots + 1, len(_LEVELS))).reshape(2, -1)
        ones, schedule = np.ones(len(lots)), _schedule(np, self._profile[None])
        volatility = self.terms["volatility"] / math.sqrt(self.steps)
        inverse_volume = (self._moves @ np.exp(-self._levels))[levels, None]
        values = np.zeros((self.lots + 1, len(_LEVELS)))
        table = np.zeros((self.steps, len(lots)), np.int64)
        for time in reversed(range(self.steps)):
            profile, relative, vwap = (
                schedule[name][0, time] for name in ("profile", "relative", "vwap")
            )
            sold = _sold(np, PACES, lots[:, None], np.float64(self.steps - time))
            left = lots[:, None] - sold
            each = (values @ self._moves.T)[left.astype(int), levels[:, None]]
            each -= sum(self._costs(sold, left, inverse_volume * np.exp(-profile), volatility))
            table[time] = each.argmax(1)
            if policy is not None:
                entries = (
                    time * ones,
                    lots,
                    self._levels[levels],
                    relative * ones,
                    vwap * ones,
                    volatility * ones,
                )
                table[time] = self.checked_actions(
                    policy, np.column_stack(self._observed(np, *entries))
                )
            values = np.take_along_axis(each, table[time, :, None], 1).reshape(values.shape)
        return float(values[-1] @ self._first), Rule(functools.partial(self._from, table)).policy()

    def _costs(
        self, sold: Array, left: Array, inverse_volume: Array, volatility: Any
    ) -> tuple[Array, Array]:
        """A step's cost of impact, and its penalty for risk."""
        terms, sold, left = self.terms, sold / self.lots, left / self.lots
        temporary = terms["impact"] * self.steps * sold**2 * inverse_volume
        return temporary + terms["permanent_impact"] * sold * left, terms["risk_aversion"] * (
            volatility * left
        ) ** 2

    def _even_cost(
        self, lots: Array, steps_left: Array, inverse_volume: Array, volatility: Array
    ) -> Array:
        """About what even slices of the rest would cost, with their risk.

        `inverse_volume` is the expected sum of 1 / v over the steps left.
        """
        terms, slices = self.terms, self.xp.clip(steps_left, min=1.0)
        impact = terms["impact"] * self.steps / slices * (inverse_volume / slices)
        risk = terms["risk_aversion"] * volatility**2 * steps_left / 3
        return (lots / self.lots) ** 2 * (impact + terms["permanent_impact"] / 2 + risk)

    def _observed(self, xp: Any, time: Array, lots: Array, *known: Array) -> list[Array]:
        surprise, relative, vwap, volatility = known
        time_left, left = 1 - time / self.steps, lots / self.lots
        return [time_left, left, left - time_left, surprise, relative, vwap, xp.log1p(volatility)]

    def _simulated(self, random: Streams) -> State:
        """The price moves, the surprises in log volume from the step before the first, one
        step's volatility, and the schedule."""
        xp, (profile, levels, thresholds) = self.xp, self._tables
        draws, path = random.uniform(self.steps + 1), [random.counters * 0 + len(_LEVELS)]
        for step in range(self.steps + 1):  # The thresholds' last row is that of the first level.
            below = xp.take(thresholds, path[-1], axis=0) < draws[:, step, None]
            path.append(xp.sum(self.arrays.integers(below), axis=1))
        volatility = xp.full_like(draws[:, 0], self.terms["volatility"] / math.sqrt(self.steps))
        moves = volatility[:, None] * random.normal(self.steps)
        visited, lookup = xp.stack(path[1:], axis=1), self.arrays.lookup
        state = {"moves": moves, "surprises": lookup(levels, visited), "volatility": volatility}
        if self.terms["reward"] == "denoised":
            cells = visited[:, :-1] + len(_LEVELS) * xp.arange(
                self.steps, device=self.arrays.device
            )
            state |= {name: lookup(table, cells) for name, table in self._inverse.items()}
        return state | _schedule(xp, profile + xp.zeros_like(moves))

    def _replayed(self, windows: Array) -> State:
        """Like `_simulated`. The profile and the volatility are forecast at the window's start."""
        xp, lookup = self.xp, self.arrays.lookup
        rows = (
            self._first_row
            + windows[:, None]
            + xp.arange(self.steps + 1, device=self.arrays.device)
        )
        expected = lookup(
            self._expected, rows[:, :1] * self._slot_count + lookup(self._slots, rows)
        )
        surprises = xp.clip(
            lookup(self._log_volume, rows) - expected, -_MAX_SURPRISE, _MAX_SURPRISE
        )
        prices = 1e4 * xp.exp(
            xp.cumulative_sum(lookup(self._returns, rows[:, 1:]), axis=1, include_initial=True)
        )
        volatility = 1e4 * xp.take(self._volatility, rows[:, 0])
        moves = prices[:, 1:] - prices[:, :-1]
        state = {"moves": moves, "surprises": surprises, "volatility": volatility}
        return state | _schedule(xp, expected[:, 1:])

    def _towards(self, observations: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        """The actions that leave the nearest to a share `wanted` of the order."""
        lots = np.rint(observations[:, _LEFT, None] * self.lots)
        steps_left = np.rint(observations[:, _TIME, None] * self.steps).clip(1)
        return nearest(lots - _sold(np, PACES, lots, steps_left), wanted * self.lots)

    def _twap(self, observations: np.ndarray, _: None) -> np.ndarray:
        return self._towards(observations, observations[:, _TIME] - 1 / self.steps)

    def _vwap(self, observations: np.ndarray, _: None) -> np.ndarray:
        return self._towards(observations, observations[:, _VWAP])

    def _almgren_chriss(self, observations: np.ndarray, risk_aversion: float) -> np.ndarray:
        terms, steps = self.terms, self.steps
        net_impact = terms["impact"] * steps - terms["permanent_impact"] / 2
        variance = np.expm1(observations[:, _VOLATILITY]) ** 2
        urgency = np.arccosh(1 + risk_aversion * variance / (2 * net_impact)).clip(1e-6)
        after = (np.rint(observations[:, _TIME] * steps) - 1).clip(0)
        # sinh(urgency * after) / sinh(urgency * steps), in a form that cannot overflow
        ratio = np.expm1(-2 * urgency * after) / np.expm1(-2 * urgency * steps)
        return self._towards(observations, ratio * np.exp(urgency * (after - steps)))

    def _from(self, table: np.ndarray, observations: np.ndarray, _: None) -> np.ndarray:
        time = (
            np.rint((1 - observations[:, _TIME]) * self.steps).astype(int).clip(max=self.steps - 1)
        )
        lots = np.rint(observations[:, _LEFT] * self.lots).astype(int)
        return table[time, lots * len(_LEVELS) + nearest(self._levels, observations[:, _SURPRISE])]


def _sold(xp: Any, paces: Array, lots: Array, steps_left: Array) -> Array:
    return xp.where(steps_left == 1, lots, xp.minimum(xp.round(paces * lots / steps_left), lots))


def _schedule(xp: Any, expected: Array) -> State:
    """Turn (envs, steps) expected log volumes into three (envs, steps + 1) paths.

    They are the log of each step's volume over the mean of all steps, the same over the mean of the
    steps left, and the share of the volume that follows the step.
    """
    volume = xp.exp(expected - xp.max(expected, axis=1, keepdims=True))
    volume = volume / xp.mean(volume, axis=1, keepdims=True)
    left = xp.flip(xp.cumulative_sum(xp.flip(volume, axis=1), axis=1), axis=1)
    count = xp.flip(xp.cumulative_sum(xp.ones_like(volume), axis=1), axis=1)
    paths = {
        "profile": xp.log(volume),
        "relative": xp.log(volume * count / left),
        "vwap": (left - volume) / count[:, :1],
    }
    return {
        name: xp.concat([path, xp.zeros_like(path[:, :1])], axis=1) for name, path in paths.items()
    }


def _volumes(bars: pd.DataFrame) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each bar's log volume, its slot, and (bars, slots) the log volume then expected in each slot.

    A slot is an hour of the day, or for daily bars a day of the week.
    """
    volume = bars["volume"]
    if (volume > 0).mean() < 0.5 or not (volume[:WARM_UP] > 0).any():
        raise EnvValueError("bars must have volume, which most of these lack")
    usual = np.log(volume.where(volume > 0)).ewm(span=WARM_UP).mean().bfill()
    log_volume = np.maximum(np.log(volume.clip(1e-300)), usual - 2 * _MAX_SURPRISE)
    is_intraday = bars.index[:WARM_UP].normalize().has_duplicates
    slots = pd.factorize(bars.index.hour if is_intraday else bars.index.dayofweek)[0]
    by_slot = (log_volume - usual).to_frame("excess").assign(slot=slots).pivot(columns="slot")
    seasonal = by_slot.ewm(span=_SEASONAL_BARS, ignore_na=True).mean().fillna(0.0)
    return log_volume.to_numpy(), slots, usual.to_numpy()[:, None] + seasonal.to_numpy()


def _paces(observations: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    has_choice = (observations[:, _LEFT] > 0.1) & (observations[:, _TIME] > 0.15)
    return observations[has_choice, _SURPRISE], PACES[actions[has_choice]]
