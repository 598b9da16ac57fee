"""FoxMarketMaking-v0: quote a bid and an ask, in the model of Avellaneda and Stoikov (2008)."""

import functools
import math
from typing import Any

import numpy as np
from gymnasium import spaces

from fox_envs._arguments import integer, number
from fox_envs._desks.arrays import Array, Arrays, Streams
from fox_envs._desks.model import (
    MAX_STEPS,
    Model,
    Picture,
    Policy,
    Rule,
    State,
    nearest,
    one_of,
    positive,
)

# A quote's distance from the mid price, times `decay`. With no risk, the best is 1.
DEPTHS = np.arange(10) / 3
_MAX_INVENTORY = 1_000


class MarketMaking(Model):
    """A quote at depth d is filled with probability `arrivals * exp(-decay * d) * dt`.

    The mid price moves up or down by `volatility * sqrt(dt)`, and the inventory is marked at it.

    Args:
        max_inventory: A quote that could take the inventory beyond this is withdrawn.
        penalty: The reward is the profit, less this times `inventory**2 * dt`. The default is the
            paper's risk aversion of 0.1, times half the variance.
        adverse_selection: How far each fill moves the mid price against the quote.
        reward: "denoised" has the same best policy, and is easier to learn from. It is the mean of
            that reward over the step's fills and price move, less a constant.
    """

    observed = ("time_left", "inventory")
    unit = "units of price"
    is_solvable = True

    def __init__(
        self,
        arrays: Arrays,
        *,
        steps: int = 200,
        horizon: float = 1.0,
        volatility: float = 2.0,
        arrivals: float = 140.0,
        decay: float = 1.5,
        max_inventory: int = 20,
        penalty: float = 0.2,
        adverse_selection: float = 0.0,
        reward: str = "realised",
    ) -> None:
        super().__init__(arrays)
        self.action_space = spaces.MultiDiscrete([len(DEPTHS)] * 2)
        self.steps = integer("steps", steps, 1, MAX_STEPS)
        self.terms = {
            "steps": self.steps,
            "horizon": positive("horizon", horizon),
            "volatility": number("volatility", volatility, 0, 1e9),
            "arrivals": positive("arrivals", arrivals),
            "decay": positive("decay", decay),
            "max_inventory": integer("max_inventory", max_inventory, 1, _MAX_INVENTORY),
            "penalty": number("penalty", penalty, 0, 1e9),
            "adverse_selection": number("adverse_selection", adverse_selection, 0, 1e9),
            "reward": one_of("reward", reward, "realised", "denoised"),
        }
        self._dt, self._limit = horizon / self.steps, self.terms["max_inventory"]
        self.depths = DEPTHS / decay
        self._chances = (arrivals * self._dt * np.exp(-DEPTHS)).clip(max=1)
        gains = (self.depths - adverse_selection / 2) * self._chances
        self._baseline = 2 * float(gains.max())  # about the most that a step can earn
        self._tables = arrays(self.depths), arrays(self._chances)

    def start(self, random: Streams, windows: Array | None) -> State:
        return {"inventory": self.arrays.floats(random.counters * 0)}

    def step(
        self, state: State, time: Array, actions: Array, random: Streams
    ) -> tuple[State, Array, Array]:
        arrays, terms, held = self.arrays, self.terms, state["inventory"]
        (bid, ask), (buys, sells) = (
            (each[:, 0], each[:, 1])
            for each in (arrays.lookup(table, actions) for table in self._tables)
        )
        buys, sells = (
            buys * arrays.floats(held < self._limit),
            sells * arrays.floats(held > -self._limit),
        )
        draws = random.uniform(3)
        bought, sold = arrays.floats(draws[:, 0] < buys), arrays.floats(draws[:, 1] < sells)
        inventory = held + bought - sold
        noise = terms["volatility"] * math.sqrt(self._dt) * self.xp.sign(draws[:, 2] - 0.5)
        move = noise - terms["adverse_selection"] * (bought - sold)
        profit = bid * bought + ask * sold + inventory * move
        if terms["reward"] == "denoised":
            reward = self._expected(held, bid, ask, buys, sells) - self._baseline
        else:
            reward = profit - terms["penalty"] * self._dt * inventory**2
        return {"inventory": inventory}, profit, reward

    def observe(self, state: State, time: Array) -> list[Array]:
        return [1 - self.arrays.floats(time) / self.steps, state["inventory"] / self._limit]

    @property
    def rules(self) -> dict[str, Rule]:
        return {
            "symmetric": Rule(
                self._symmetric, "depth", 1 / self.terms["decay"], self.depths.tolist()
            ),
            "avellaneda_stoikov": Rule(
                self._skewed, "risk_aversion", 0.1, np.geomspace(1e-3, 10, 25).tolist()
            ),
        }

    @property
    def picture(self) -> Picture:
        return Picture("Inventory", "Ask's depth less the bid's", self._skews)

    def solve(self, policy: Policy | None) -> tuple[float, Policy]:
        held, count = np.arange(-self._limit, self._limit + 1.0)[:, None], len(DEPTHS)
        bids, asks = np.divmod(np.arange(count**2), count)
        buys = self._chances[bids] * (held < self._limit)
        sells = self._chances[asks] * (held > -self._limit)
        rewards = self._expected(held, self.depths[bids], self.depths[asks], buys, sells)
        values, table = np.zeros_like(held), np.zeros((self.steps, len(held)), np.int64)
        for time in reversed(range(self.steps)):
            up, down = np.roll(values, -1) - values, np.roll(values, 1) - values
            each = rewards + values + buys * (1 - sells) * up + sells * (1 - buys) * down
            table[time] = each.argmax(1)
            if policy is not None:
                states = np.c_[np.full(len(held), 1 - time / self.steps), held / self._limit]
                table[time] = self.checked_actions(policy, states) @ [count, 1]
            values = np.take_along_axis(each, table[time, :, None], 1)
        return float(values[self._limit, 0]), Rule(functools.partial(self._from, table)).policy()

    def _expected(self, held: Array, bid: Array, ask: Array, buys: Array, sells: Array) -> Array:
        """A step's mean reward, given each side's depth and chance of a fill."""
        change, squared_change = buys - sells, buys + sells - 2 * buys * sells
        squared_inventory = held**2 + 2 * held * change + squared_change
        return (
            bid * buys
            + ask * sells
            - self.terms["adverse_selection"] * (held * change + squared_change)
            - self.terms["penalty"] * self._dt * squared_inventory
        )

    def _symmetric(self, observations: np.ndarray, depth: float) -> np.ndarray:
        return nearest(self.depths, np.full((len(observations), 2), depth))

    def _skewed(self, observations: np.ndarray, risk_aversion: float) -> np.ndarray:
        """The paper's spread, around its reservation price."""
        left, held = observations[:, :1] * self.terms["horizon"], observations[:, 1:] * self._limit
        risk = risk_aversion * self.terms["volatility"] ** 2 * left
        half_spread = risk / 2 + math.log1p(risk_aversion / self.terms["decay"]) / risk_aversion
        return nearest(self.depths, half_spread + held * risk * [1, -1])

    def _from(self, table: np.ndarray, observations: np.ndarray, _: Any) -> np.ndarray:
        time, held = np.rint((observations * [-1, 1] + 1) * [self.steps, self._limit]).astype(int).T
        return np.column_stack(np.divmod(table[time.clip(max=self.steps - 1), held], len(DEPTHS)))

    def _skews(
        self, observations: np.ndarray, actions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        return np.rint(observations[:, 1] * self._limit), self.depths[actions] @ [-1, 1]
