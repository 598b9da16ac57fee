import csv
import datetime
from pathlib import Path

import numpy as np
import pytest
import torch
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from pytorch_lightning.cli import LightningCLI
from pytorch_lightning.loggers import CSVLogger, TensorBoardLogger
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fox_agent import C51
from fox_callbacks import AtomWarmStart, Curriculum, RobustPopArt
from tests.agent.tiny import SMALL, Counting, small_agent, trained
from tests.trainers import QUIET, quiet_trainer

THREE = (AtomWarmStart, RobustPopArt, Curriculum)


def attached(agent):
    return [callback for callback in agent.trainer.callbacks if isinstance(callback, THREE)]


def test_the_three_callbacks_attach_themselves_and_act_before_the_first_update():
    agent = small_agent(fused=False)
    learner, seen = agent._learner, []
    update = learner.update

    def watch(*arguments):
        seen.append([bool(learner.policy.support.placed), bool(learner.policy.normalizer.fitted)])
        return update(*arguments)

    learner.update = watch
    quiet_trainer(max_epochs=1).fit(agent)
    assert {type(callback) for callback in attached(agent)} == set(THREE)
    assert seen[0] == [True, True]
    assert learner.weighter.fraction == Curriculum().start


def test_with_the_callbacks_off_nothing_else_does_their_work():
    agent = trained(atom_warm_start=False, popart=False, curriculum=False, atom_learning_rate=0)
    assert attached(agent) == []
    np.testing.assert_allclose(
        agent.return_distribution(np.zeros(4)).atoms, np.linspace(-50, 50, 21)
    )
    assert agent._learner.weighter.fraction == 0.5


def test_sgd_moves_the_atoms_between_epochs():
    agent = trained(atom_warm_start=False, popart=False, atom_learning_rate=0.01)
    atoms = agent.return_distribution(np.zeros(4)).atoms
    assert (np.diff(atoms) > 0).all()
    assert np.abs(atoms - np.linspace(-50, 50, 21)).max() > 1e-3


def test_a_users_callback_replaces_the_default_of_its_type():
    class Mine(Curriculum):
        pass

    mine = Mine(start=0.875)
    agent = trained(callbacks=[mine])
    assert [c for c in attached(agent) if isinstance(c, Curriculum)] == [mine]
    assert agent._learner.weighter.fraction == 0.875


@pytest.mark.parametrize("every", [2, 50])
def test_the_metrics_reach_any_logger(tmp_path, every):
    loggers = [CSVLogger(tmp_path), TensorBoardLogger(tmp_path / "board")]
    quiet_trainer(max_epochs=2, logger=loggers, log_every_n_steps=every).fit(small_agent())
    with Path(loggers[0].log_dir, "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    wanted = "train/return val/return train/loss train/epsilon replay/beta replay/size popart/scale"
    assert {*wanted.split(), "atoms/min", "atoms/max"} <= set(rows[0])
    steps = [float(row["train/env_steps"]) for row in rows if not row["val/return"]]
    assert steps == ([40, 80, 120, 160] if every == 2 else [80, 160])
    assert [float(row["train/env_steps"]) for row in rows if row["val/return"]] == [80, 160]


def test_the_progress_bar_shows_steps_speed_and_return():
    agent = trained(Counting)
    shown = agent.trainer.progress_bar_metrics
    assert (shown["env_steps"], shown["return"]) == (160, 6)
    assert shown["steps/s"] > 0


def test_checkpointing_and_early_stopping_monitor_the_greedy_return(tmp_path):
    best = ModelCheckpoint(tmp_path, monitor="val/return", mode="max")
    stop = EarlyStopping("val/return", mode="max", patience=2)
    trainer = quiet_trainer(max_epochs=20, callbacks=[best, stop], enable_checkpointing=True)
    trainer.fit(small_agent(Counting))
    assert (trainer.current_epoch, best.best_model_score) == (3, 6)
    assert C51.load_from_checkpoint(best.best_model_path, env=Counting).env_steps == 80


def test_max_steps_and_saving_by_steps_and_by_time_count_trainer_steps(tmp_path):
    by_steps = ModelCheckpoint(tmp_path / "steps", "{step}", every_n_train_steps=3, save_top_k=-1)
    by_time = ModelCheckpoint(tmp_path / "time", train_time_interval=datetime.timedelta(0, 0, 1))
    agent = small_agent()
    quiet_trainer(max_steps=7, callbacks=[by_steps, by_time], enable_checkpointing=True).fit(agent)
    assert (agent.global_step, agent.env_steps) == (7, 7 * 5 * 4)
    assert sorted(path.stem for path in (tmp_path / "steps").iterdir()) == ["step=3", "step=6"]
    assert len(list((tmp_path / "time").iterdir())) == 1


@pytest.mark.parametrize("budget", [{"max_epochs": 5}, {"max_steps": 20}])
def test_the_schedules_span_the_trainers_budget(budget):
    agent = small_agent(
        exploration_fraction=1.0,
        epsilon_end=0.0,
        final_learning_rate_fraction=0.0,
        per_beta_annealing_steps=None,
    )
    trainer = quiet_trainer(**budget)
    trainer.fit(agent)
    assert trainer.callback_metrics["train/epsilon"] == pytest.approx(1 / 20)
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(
        agent.settings.learning_rate / 20
    )
    assert trainer.callback_metrics["replay/beta"] == pytest.approx(1.0)


def test_an_epoch_is_steps_per_epoch_even_if_rounds_do_not_divide_it():
    agent = trained(steps_per_epoch=52, learning_starts=20, updates_per_step=0.5)
    assert (agent.env_steps, agent._training.updates) == (104, (26 - 5) // 2)


@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_the_trainers_gradient_clipping_applies_to_every_update(algorithm):
    sizes = []

    def measure(optimizer, *_):
        gradients = torch.cat([p.grad.flatten() for p in optimizer.param_groups[0]["params"]])
        sizes.append(float(gradients.norm(2 if algorithm == "norm" else torch.inf)))

    clipping = {"gradient_clip_val": 1e-4, "gradient_clip_algorithm": algorithm}
    with register_optimizer_step_pre_hook(measure):
        quiet_trainer(max_epochs=1, **clipping).fit(small_agent())
    assert sizes == pytest.approx([1e-4] * 10, rel=1e-3)


def test_a_users_scheduler_takes_over_the_learning_rate():
    class Halving(C51):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    trainer = quiet_trainer(max_epochs=3)
    trainer.fit(Halving("CartPole-v1", **SMALL, learning_rate=0.008))
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.001)


def test_mixed_precision_runs_the_updates_in_bfloat16():
    agent, dtypes = small_agent(), set()
    agent._learner.target.last.register_forward_hook(lambda _, __, out: dtypes.add(out.dtype))
    quiet_trainer(max_epochs=1, precision="bf16-mixed").fit(agent)
    assert dtypes == {torch.bfloat16}


def test_validate_test_and_a_second_fit_work():
    agent = trained(Counting)
    assert quiet_trainer().validate(agent, verbose=False)[0]["val/return"] == 6
    assert quiet_trainer().test(agent, verbose=False)[0]["test/return"] == 6
    quiet_trainer(max_epochs=1).fit(agent)
    assert (agent.env_steps, agent._training.updates) == (240, 50)


def test_the_agent_serves_the_other_lightning_package_and_checkpoints_cross(tmp_path):
    lightning = pytest.importorskip("lightning.pytorch")
    from fox_agent.lightning import C51 as OtherC51

    agent, trainer = OtherC51("CartPole-v1", **SMALL), lightning.Trainer(max_epochs=2, **QUIET)
    trainer.fit(agent)
    trainer.save_checkpoint(tmp_path / "agent.ckpt")
    loaded = C51.load_from_checkpoint(tmp_path / "agent.ckpt")
    np.testing.assert_array_equal(loaded.q_values(np.ones(4)), trained().q_values(np.ones(4)))


def test_fast_dev_run_and_max_time_end_the_run():
    for options in ({"fast_dev_run": True}, {"max_time": {"microseconds": 1}}):
        agent = small_agent()
        quiet_trainer(**options).fit(agent)
        assert agent.env_steps == 20


def test_the_default_trainer_has_nothing_to_warn_of(tmp_path, recwarn):
    agent = C51("CartPole-v1", steps_per_epoch=80, learning_starts=40, eval_episodes=0)
    Trainer(max_epochs=1, accelerator="cpu", default_root_dir=tmp_path).fit(agent)
    assert [str(w.message) for w in recwarn if issubclass(w.category, UserWarning)] == []
    assert "num_atoms: 51" in (tmp_path / "lightning_logs/version_0/hparams.yaml").read_text()


def test_lightning_cli_takes_every_setting_from_flags(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = "fit --model.env=CartPole-v1 --model.steps_per_epoch=80 --model.hidden_sizes=[8]"
    flags += " --trainer.max_epochs=1 --trainer.accelerator=cpu --seed_everything=false"
    monkeypatch.setattr("sys.argv", ["train.py", *flags.split()])
    with pytest.warns(UserWarning, match="has learned nothing"):
        cli = LightningCLI(C51)
    loaded = C51.load_from_checkpoint(cli.trainer.checkpoint_callback.best_model_path)
    assert (loaded.env_steps, loaded.settings.hidden_sizes) == (80, (8,))
