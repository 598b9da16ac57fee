"""Experiments, Stable-Baselines3, replay and the callbacks, on a second device."""

import json
import pickle
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from stable_baselines3 import DQN, SAC

from fox_agent.agent.distributed import ProcessGroup
from fox_agent.experiment import train
from fox_agent.experiment.devices import claimed_device
from fox_agent.replay import PrioritizedReplay
from fox_agent.sb3 import PrioritizedReplayBuffer, PrioritizedReplayCallback
from fox_callbacks import AtomWarmStart, Curriculum, LossWeighter, Normalizer, RobustPopArt, Support
from tests.emulator.machine import second_device
from tests.experiment.conftest import OLD_BARS, SHORT_HISTORY, blank_charts, hourly_bars  # noqa: F401
from tests.gpu.whole_fit import fit
from tests.trainers import quiet_trainer

RUN = {"epochs": 2, "steps_per_epoch": 32, "batch_size": 16, "hidden_sizes": [16], "num_atoms": 11}
RUN |= {"jobs": 1, "progress": False, "out": "run"}


@OLD_BARS
@SHORT_HISTORY
def test_a_run_on_prices_trains_tests_explains_and_predicts(device):
    bars = hourly_bars()[:200]
    run = train(bars, accelerator=device, **RUN)
    assert json.loads((run.path / "seed-0/training.json").read_text())["device"] == f"{device}:0"
    assert run.predict(bars)["target_position"] in (-1, 0, 1)
    assert len(run.explain().columns)


def test_a_run_on_an_env_trains_and_is_extended(device):
    budget = {"learning_starts": 16, "eval_episodes": 1, "buffer_size": 500, "num_envs": 4}
    run = train("CartPole-v1", accelerator=device, **RUN, **budget)
    run = train(resume=run.path, epochs=3, progress=False)
    training = json.loads((run.path / "seed-0/training.json").read_text())
    assert (training["device"], training["epochs"]) == (f"{device}:0", 3)


def test_jobs_take_one_gpu_each_and_share_only_when_all_are_taken(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    large = SimpleNamespace(settings=SimpleNamespace(counterfactual=False), fusable=lambda _: False)
    with second_device("cuda", count=2), ExitStack() as jobs:
        with claimed_device(large) as first:
            second = jobs.enter_context(claimed_device(large))
        claims = [first, second, *(jobs.enter_context(claimed_device(large)) for _ in range(3))]
    assert [each["devices"] for each in claims] == [[0], [1], [0], [0], [1]]


def test_under_nccl_objects_are_gathered_through_the_host():
    with mock.patch.multiple(
        dist,
        get_backend=lambda _: "nccl",
        get_world_size=lambda: 2,
        group=SimpleNamespace(WORLD=object()),
        new_group=(made := mock.Mock(side_effect=lambda backend: backend)),
        all_gather_object=(gather := mock.Mock()),
    ):
        for _ in range(2):
            ProcessGroup(0, 2).gather({"replay": torch.ones(9)})
    assert ([call.args[2] for call in gather.call_args_list], made.call_count) == (["gloo"] * 2, 1)


@pytest.mark.filterwarnings("ignore:Replay stays on the host")
@pytest.mark.parametrize("kernels", [True, False])
def test_saving_a_checkpoint_uploads_nothing(kernels, tmp_path):
    def save(trainer, agent):
        before = mode.uploaded
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        uploads.append((mode.uploaded - before, len(agent.replay) > 0))

    uploads, callback = [], pl.callbacks.LambdaCallback(on_train_end=save)
    with second_device("cuda", kernels=kernels) as mode:
        fit("cuda", 6, trainer={"callbacks": [callback]})
    assert uploads == [(0, True)]


@pytest.mark.parametrize(("kind", "env"), [(DQN, "CartPole-v1"), (SAC, "Pendulum-v1")])
def test_stable_baselines3_learns_saves_and_loads(device, kind, env):
    options = {
        "buffer_size": 200,
        "learning_starts": 20,
        "batch_size": 8,
        "replay_buffer_kwargs": {"n_steps": 2},
    }
    options |= {"replay_buffer_class": PrioritizedReplayBuffer, "policy_kwargs": {"net_arch": [8]}}
    model = kind("MlpPolicy", env, device=f"{device}:0", **options)
    model.learn(32, callback=PrioritizedReplayCallback()).save_replay_buffer("replay")
    model.load_replay_buffer("replay")
    assert model.replay_buffer.metrics()["updates"] == 8 * model._n_updates > 0
    assert model.replay_buffer.sample(4).observations.device.type == device


def test_a_buffer_takes_the_devices_tensors_and_moves_through_a_file(device):
    replay = PrioritizedReplay(64, device=device, seed=0)
    replay.add(obs=torch.rand(40, 3, device=device), done=[False] * 40)
    replay.update_priorities(replay.sample(8).indices, torch.rand(8, device=device))
    replay.save("replay.pt")
    copies = PrioritizedReplay.load("replay.pt"), pickle.loads(pickle.dumps(replay))
    expected = replay.sample(8).data["obs"].tolist()
    assert [each.sample(8).data["obs"].tolist() for each in copies] == [expected] * 2


class Regressor(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.weighter, self.normalizer = (
            torch.nn.Linear(2, 1),
            LossWeighter(),
            Normalizer(),
        )
        self.support = Support(5, normalizer=self.normalizer)
        self.normalizer.preserve(self.layer)

    def training_step(self, batch):
        x, y = batch
        self.normalizer.observe(y)
        self.support.observe(y)
        errors = self.layer(x)[:, 0] - self.normalizer(y)
        return (errors.square() * self.weighter(errors.detach())).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def test_the_callbacks_give_a_module_the_same_state_as_on_the_host(device):
    def trained(accelerator):
        torch.manual_seed(0)
        module, batches = Regressor(), [(torch.rand(16, 2), 50 + 9 * torch.randn(16))] * 2
        callbacks = [RobustPopArt(), AtomWarmStart(), Curriculum(1)]
        trainer = quiet_trainer(accelerator=accelerator, max_epochs=3, callbacks=callbacks)
        trainer.fit(module, torch.utils.data.DataLoader(batches, batch_size=None))
        return module.state_dict()

    torch.testing.assert_close(trained(device), trained("cpu"))
