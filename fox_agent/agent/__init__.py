"""The C51 agent: networks, collector, learner and the LightningModule."""
