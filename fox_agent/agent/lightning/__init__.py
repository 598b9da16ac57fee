"""The LightningModule: its hooks, its public methods and its files."""
