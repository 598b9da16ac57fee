"""The agent, for `pytorch_lightning`."""

from pytorch_lightning import LightningModule

from fox_agent.agent.lightning.module import C51Mixin


class C51(C51Mixin, LightningModule):
    """A C51 DQN that finds its own value range. Train it with `Trainer(max_epochs=25).fit(agent)`.

    It needs no dataloader, and attaches `AtomWarmStart`, `RobustPopArt` and `Curriculum` itself.
    """
