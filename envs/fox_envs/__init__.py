"""Gymnasium trading envs with conservative fills, and a price-file loader. Needs no torch.

Importing this package registers FoxTrading-v0, FoxBracketTrading-v0, FoxPortfolio-v0, FoxRegime-v0,
FoxHedging-v0, FoxMarketMaking-v0 and FoxExecution-v0.
"""

import gymnasium as gym

from fox_envs._desks.envs import (
    ExecutionEnv,
    ExecutionVectorEnv,
    HedgingEnv,
    HedgingVectorEnv,
    MarketMakingEnv,
    MarketMakingVectorEnv,
)
from fox_envs._envs.portfolio import PortfolioEnv, PortfolioVectorEnv
from fox_envs._envs.regime import RegimeEnv, RegimeVectorEnv
from fox_envs._envs.trading import (
    BracketTradingEnv,
    BracketTradingVectorEnv,
    TradingEnv,
    TradingVectorEnv,
    latest_observation,
    run_actions,
)
from fox_envs._errors import BarsError, BarsWarning, LeakWarning, Note, Option, Refusal
from fox_envs._features import Features
from fox_envs._features.cross_section import with_standing
from fox_envs._features.peers import with_peers
from fox_envs._leaks import suspected_leak
from fox_envs._ledger.backtest import Ledger, PortfolioLedger
from fox_envs._prices.assets import load_assets
from fox_envs._prices.load import demo_bars, load_bars
from fox_envs._prices.times.timeline import Timeline

__all__ = [
    "BarsError",
    "BarsWarning",
    "BracketTradingEnv",
    "BracketTradingVectorEnv",
    "ExecutionEnv",
    "ExecutionVectorEnv",
    "Features",
    "HedgingEnv",
    "HedgingVectorEnv",
    "LeakWarning",
    "Ledger",
    "MarketMakingEnv",
    "MarketMakingVectorEnv",
    "Note",
    "Option",
    "PortfolioEnv",
    "PortfolioLedger",
    "PortfolioVectorEnv",
    "Refusal",
    "RegimeEnv",
    "RegimeVectorEnv",
    "Timeline",
    "TradingEnv",
    "TradingVectorEnv",
    "demo_bars",
    "latest_observation",
    "load_assets",
    "load_bars",
    "run_actions",
    "suspected_leak",
    "with_peers",
    "with_standing",
]

for _name in (
    "Trading",
    "BracketTrading",
    "Portfolio",
    "Regime",
    "Hedging",
    "MarketMaking",
    "Execution",
):
    gym.register(
        f"Fox{_name}-v0",
        entry_point=f"fox_envs:{_name}Env",
        vector_entry_point=f"fox_envs:{_name}VectorEnv",
    )
