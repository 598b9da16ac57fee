"""FoxHedging-v0: hedge a sold European option, at a cost for each trade."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from fox_envs._arguments import integer, number
from fox_envs._desks.arrays import Array, Arrays, Streams
from fox_envs._desks.history import History, refuse_unused
from fox_envs._desks.model import MAX_STEPS, Model, Picture, Rule, State, nearest, one_of, positive
from fox_envs._errors import EnvValueError

SPOT = 100.0
# An action trades this share of the way from the position to the delta.
SHARES = np.linspace(0, 1, 11)
_YEAR, _MIN_VOLATILITY = 252, 1e-6
_GAP, _BAND = 3, 4  # in the observation
# The stochastic model's terms, with their defaults and ranges. Times are in years.
_STOCHASTIC = {
    "vol_of_vol": (0.5, 0, 10),
    "correlation": (-0.7, -1, 1),
    "reversion": (3.0, 0, 1e3),
    "jump_rate": (3.0, 0, 1e3),
    "jump_mean": (-0.03, -1, 1),
    "jump_size": (0.02, 0, 1),
}


class Hedging(Model):
    """The option is marked by Black-Scholes at the forecast volatility, with no interest.

    At expiry the position is traded to what must be delivered.

    Args:
        option: "call" or "put".
        strike: As a share of the first price.
        steps: Trades before expiry.
        fee: Share of traded value lost on each trade.
        penalty: The reward is each step's profit, less this times its square.
        paths: "lognormal", or "stochastic" for Bates's model: Heston's volatility, with jumps.
        maturity: In years. None is 21 trading days.
        volatility: Yearly, and the stochastic model's first and long-run value. None is 0.2.
        bars: Prices to take the paths from. A step is then a bar.
        warm_up: The first bars, which only feed the forecasts. None is 64, the least.
    """

    observed = ("time_left", "moneyness", "delta", "gap", "band", "log_volatility")
    unit = "% of the first price"

    def __init__(
        self,
        arrays: Arrays,
        *,
        option: str = "call",
        strike: float = 1.0,
        steps: int = 21,
        fee: float = 0.005,
        penalty: float = 0.0,
        paths: str | None = None,
        maturity: float | None = None,
        volatility: float | None = None,
        vol_of_vol: float | None = None,
        correlation: float | None = None,
        reversion: float | None = None,
        jump_rate: float | None = None,
        jump_mean: float | None = None,
        jump_size: float | None = None,
        bars: Any = None,
        loading: Mapping[str, Any] | None = None,
        warm_up: int | None = None,
    ) -> None:
        super().__init__(arrays)
        self.action_space = spaces.Discrete(len(SHARES))
        self.steps = integer("steps", steps, 1, MAX_STEPS)
        self.terms = terms = {
            "option": one_of("option", option, "call", "put"),
            "strike": positive("strike", strike, below=10),
            "steps": self.steps,
            "fee": number("fee", fee, 0, 0.1),
            "penalty": number("penalty", penalty, 0, 1e6),
        }
        given = (vol_of_vol, correlation, reversion, jump_rate, jump_mean, jump_size)
        stochastic = dict(zip(_STOCHASTIC, given, strict=True))
        self._shares = arrays(SHARES)
        if bars is not None:
            simulated = {"paths": paths, "maturity": maturity, "volatility": volatility}
            refuse_unused("with bars", simulated | stochastic)
            history = History(bars, loading, warm_up, self.steps)
            self._first_row = history.first
            terms["bars"] = history.digest
            self.unit = "% of an at-the-money premium"
            self.windows, self._returns = history.windows, arrays(history.returns)
            self._volatility = arrays(history.volatility)
            return
        refuse_unused("without bars", {"loading": loading, "warm_up": warm_up})
        terms["paths"] = one_of("paths", paths or "lognormal", "lognormal", "stochastic")
        terms["maturity"] = positive("maturity", 21 / _YEAR if maturity is None else maturity, 30)
        terms["volatility"] = positive("volatility", 0.2 if volatility is None else volatility, 5)
        if terms["paths"] == "lognormal":
            refuse_unused("on lognormal paths", stochastic)
        for name, (default, low, below) in _STOCHASTIC.items() if paths == "stochastic" else ():
            terms[name] = number(
                name, default if stochastic[name] is None else stochastic[name], low, below
            )
        if terms.get("jump_rate", 0) * terms["maturity"] > self.steps:
            raise EnvValueError(
                "jump_rate must give at most one jump a step: lower it, or add steps"
            )

    def start(self, random: Streams, windows: Array | None) -> State:
        xp, terms = self.xp, self.terms
        returns, volatility = (
            self._simulated(random) if windows is None else self._replayed(windows)
        )
        prices = SPOT * xp.exp(xp.cumulative_sum(returns, axis=1, include_initial=True))
        strike, is_put = SPOT * terms["strike"], float(terms["option"] == "put")
        left = xp.arange(self.steps, -1, -1, dtype=xp.float64, device=self.arrays.device)
        deviation = xp.clip(volatility * xp.sqrt(left), min=1e-12)  # of the log price at expiry
        d1 = xp.clip(xp.log(prices / strike) / deviation + deviation / 2, -20.0, 20.0)
        density = xp.exp(-0.5 * d1 * d1) / math.sqrt(math.tau)
        # The density at d2 is this times prices / strike.
        delta = self._normal_cdf(d1, density) - is_put
        exercised = self._normal_cdf(d1 - deviation, density * prices / strike) - is_put
        # With bars, each sale has the same vega, so that calm and wild years count alike.
        size = math.sqrt(math.tau) / deviation[:, 0] if self.windows else xp.ones_like(d1[:, 0])
        return {
            "prices": prices,
            "values": prices * delta - strike * exercised,
            "moneyness": xp.clip(d1, -4.0, 4.0),
            "deltas": delta,
            "gammas": density / (prices * deviation) * xp.clip(left, max=1.0),
            "volatility": volatility,
            "size": size,
            "position": xp.zeros_like(prices[:, 0]),
        }

    def step(
        self, state: State, time: Array, actions: Array, random: Streams
    ) -> tuple[State, Array, Array]:
        xp, at, later = self.xp, self.arrays.at, time + 1
        price, next_price = at(state["prices"], time), at(state["prices"], later)
        traded = xp.take(self._shares, actions) * (at(state["deltas"], time) - state["position"])
        position = state["position"] + traded
        delivered = self.arrays.floats(later == self.steps) * (state["deltas"][:, -1] - position)
        profit = state["size"] * (
            position * (next_price - price)
            - (at(state["values"], later) - at(state["values"], time))
            - self.terms["fee"] * (xp.abs(traded) * price + xp.abs(delivered) * next_price)
        )
        return (
            {"position": position + delivered},
            profit,
            profit - self.terms["penalty"] * profit**2,
        )

    def observe(self, state: State, time: Array) -> list[Array]:
        names = ("prices", "moneyness", "deltas", "gammas", "volatility")
        price, moneyness, delta, gamma, volatility = (self.arrays.at(state[n], time) for n in names)
        band = (1.5 * self.terms["fee"] * price * gamma**2) ** (1 / 3)
        left = 1 - self.arrays.floats(time) / self.steps
        return [
            left,
            moneyness,
            delta,
            delta - state["position"],
            band,
            self.xp.log(100 * volatility),
        ]

    @property
    def rules(self) -> dict[str, Rule]:
        return {
            "no_hedge": Rule(_no_hedge),
            "delta": Rule(_delta),
            "whalley_wilmott": Rule(
                _band, "risk_aversion", 5.0, np.geomspace(0.01, 10_000, 37).tolist()
            ),
        }

    @property
    def picture(self) -> Picture:
        return Picture("Delta less the position", "Shares traded", _trades)

    def _simulated(self, random: Streams) -> tuple[Array, Array]:
        """(envs, steps) log returns, and (envs, steps + 1) the volatility of one step."""
        xp, terms, steps = self.xp, self.terms, self.steps
        dt, shocks = terms["maturity"] / steps, random.normal(steps)
        usual = terms["volatility"] ** 2 * dt
        variance = xp.full_like(shocks[:, 0], usual)
        if terms["paths"] == "lognormal":
            returns = math.sqrt(usual) * shocks - usual / 2
            return returns, xp.stack([xp.sqrt(variance)] * (steps + 1), axis=1)
        rho, variances = terms["correlation"], [variance]
        own = rho * shocks + math.sqrt(1 - rho**2) * random.normal(steps)
        for step in range(steps):  # Euler's scheme, with the variance absorbed at 0
            variance = (
                usual
                + (variance - usual) * math.exp(-terms["reversion"] * dt)
                + (terms["vol_of_vol"] * dt * xp.sqrt(variance) * own[:, step])
            )
            variances.append(variance := xp.clip(variance, min=0.0))
        variance = xp.stack(variances, axis=1)
        chance, mean, size = terms["jump_rate"] * dt, terms["jump_mean"], terms["jump_size"]
        jumps = self.arrays.floats(random.uniform(steps) < chance) * (
            mean + size * random.normal(steps)
        )
        compensator = math.log1p(chance * math.expm1(mean + size**2 / 2))
        returns = xp.sqrt(variance[:, :-1]) * shocks - variance[:, :-1] / 2 + jumps - compensator
        return returns, xp.sqrt(variance + chance * (mean**2 + size**2) + _MIN_VOLATILITY**2)

    def _replayed(self, windows: Array) -> tuple[Array, Array]:
        """Like `_simulated`, from the bars."""
        arrays = self.arrays
        rows = (
            self._first_row
            + windows[:, None]
            + self.xp.arange(self.steps + 1, device=arrays.device)
        )
        return arrays.lookup(self._returns, rows[:, 1:]), arrays.lookup(self._volatility, rows)

    def _normal_cdf(self, x: Array, density: Array) -> Array:
        """Within 1e-7 (Abramowitz and Stegun 26.2.17). The array API has no error function."""
        t, series = 1 / (1 + 0.2316419 * self.xp.abs(x)), 0.0
        for coefficient in (1.330274429, -1.821255978, 1.781477937, -0.356563782, 0.319381530):
            series = (series + coefficient) * t
        tail = series * density
        return self.xp.where(x > 0, 1 - tail, tail)


def _no_hedge(observations: np.ndarray, _: None) -> np.ndarray:
    return np.zeros(len(observations), np.int64)


def _delta(observations: np.ndarray, _: None) -> np.ndarray:
    return np.full(len(observations), len(SHARES) - 1)


def _band(observations: np.ndarray, risk_aversion: float) -> np.ndarray:
    """Trade to the edge of Whalley and Wilmott's (1997) band around the delta."""
    half_width = observations[:, _BAND] * risk_aversion ** (-1 / 3)
    return nearest(SHARES, 1 - half_width / np.abs(observations[:, _GAP]).clip(1e-12))


def _trades(observations: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return observations[:, _GAP], SHARES[actions] * observations[:, _GAP]
