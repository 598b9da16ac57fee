"""Train, test and predict: everything that the command line does, but parsing and printing."""
