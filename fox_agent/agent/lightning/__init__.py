"""The LightningModule: its hooks, public methods and callbacks, and its use of the Trainer."""
