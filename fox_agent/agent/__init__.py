"""The C51 agent: its model, rollouts and two algorithms, and the LightningModule over them."""
