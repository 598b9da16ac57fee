"""Run under torchrun. Trains, resumes from the middle, and saves what each process ended with."""

import os
import sys
from pathlib import Path

import torch
from pytorch_lightning.callbacks import ModelCheckpoint

from fox_agent import C51
from tests.agent.shop import Shop
from tests.agent.tiny import REGIME, small_agent
from tests.trainers import quiet_trainer

folder = Path(sys.argv[1])


def fit(agent, epochs, ckpt_path=None, **options):
    trainer = quiet_trainer(max_epochs=epochs, strategy="ddp", devices=1, num_nodes=2, **options)
    trainer.fit(agent, ckpt_path=ckpt_path)
    weights = {name: value for name, value in agent.state_dict().items() if "extra" not in name}
    return {
        "weights": weights,
        "env_steps": agent.env_steps,
        "capacity": agent.replay.capacity,
        "sample": agent.replay.sample(16).obs["part0"],
    }


results = {}
for name, settings in {"fused": {}, "plain": {"fused": False, "seed": None}}.items():
    settings |= {"num_envs": 2}
    keep = ModelCheckpoint(folder / name, "{epoch}", save_top_k=-1)
    results[name] = fit(
        small_agent(REGIME, **settings), 4, callbacks=[keep], enable_checkpointing=True
    )
    middle = folder / name / "epoch=1.ckpt"
    results[f"{name}, resumed"] = fit(small_agent(REGIME, **settings), 4, middle)
shop = C51(Shop, seed=0, steps_per_epoch=640, batch_size=64, hidden_sizes=(16,))
quiet_trainer(max_epochs=3, strategy="ddp", devices=1, num_nodes=2).fit(shop)
results["shop"] = {"weights": dict(shop.named_parameters())}
pole = C51("CartPole-v1", seed=0, eval_episodes=0, steps_per_epoch=3_000)
results["pole"] = fit(pole, 4) | {"return": float(pole.evaluate(episodes=10).mean())}
torch.save(results, folder / f"rank{os.environ['RANK']}.pt")
