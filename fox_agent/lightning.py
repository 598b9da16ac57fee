"""The agent, for users of `lightning.pytorch`. Checkpoints pass between the two classes."""

from lightning.pytorch import LightningModule

from fox_agent.agent.lightning.module import C51Mixin

__all__ = ["C51"]


class C51(C51Mixin, LightningModule):  # type: ignore[misc]
    """`fox_agent.C51` as a `lightning.pytorch.LightningModule`."""
