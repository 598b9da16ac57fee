"""An inference-only agent, which starts quickly: it imports neither Lightning nor Gymnasium."""

import os
from typing import Any

from fox_agent.agent.checkpoint import format as stored
from fox_agent.agent.counterfactual.policy import ForecastPolicy
from fox_agent.agent.model.network import LocalGenerator
from fox_agent.agent.model.policy import Policy
from fox_agent.agent.model.queries import QueryMixin
from fox_agent.agent.settings import C51Settings
from fox_agent.agent.spaces.layout import Layout
from fox_agent.agent.variant import Variant


class StoredAgent(QueryMixin):
    """Predicts as `C51.load_from_checkpoint(path, **overrides)` would, on the CPU.

    An agent with a custom encoder, head or `forward` is refused, as it needs that code.
    """

    def __init__(self, path: str | os.PathLike[str], **overrides: Any) -> None:
        with stored.errors_naming(path):
            self._load(stored.read(path), overrides)

    def _load(self, checkpoint: dict[str, Any], overrides: dict[str, Any]) -> None:
        part = stored.agent_part(checkpoint)
        self.settings = C51Settings.from_keywords(part["settings"] | overrides)
        stored.check_settings(part["settings"], self.settings)
        stored.check_encoder(part, has_custom=False)
        stored.check_weights(checkpoint["state_dict"])
        with LocalGenerator(0):  # the weights are about to be replaced
            self._loaded = build_policy(part, self.settings)
        stored.check_model(part, stored.describe_model(self._loaded, overrides_forward=False))
        weights = {
            key.removeprefix(stored.POLICY_PREFIX): value
            for key, value in checkpoint["state_dict"].items()
            if key.startswith(stored.POLICY_PREFIX)
        }
        fresh = self._loaded.state_dict()
        # only training uses them
        pools = {key: fresh[key] for key in fresh if key.endswith(stored.POOL_SUFFIX)}
        with stored.translating_load_errors():
            self._loaded.load_state_dict(weights | pools)

    @property
    def layout(self) -> Layout:
        return self._loaded.layout

    @property
    def _policy(self) -> Policy:
        return self._loaded


def build_policy(part: dict[str, Any], settings: C51Settings) -> Policy:
    """Build the untrained policy that the agent's part of a checkpoint describes."""
    layout, variant = Layout.from_plain(part["layout"]), Variant.from_plain(part["model"])
    return (Policy if variant.levels is None else ForecastPolicy)(layout, settings, variant)
