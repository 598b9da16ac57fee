"""The C51 agent: spaces, model, rollout, learning, and the LightningModule over them."""
