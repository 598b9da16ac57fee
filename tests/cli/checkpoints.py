"""Compare the weights that two runs have saved."""

from pathlib import Path

import torch


def weights(folder, name="last.ckpt"):
    return torch.load(Path(folder) / "seed-0" / name, weights_only=True)["state_dict"]


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)
