import threading

import numpy as np
import pytest
import torch
from gymnasium import spaces
from pytorch_lightning.callbacks import (
    GradientAccumulationScheduler,
    LambdaCallback,
    SpikeDetection,
    WeightAveraging,
)
from pytorch_lightning.tuner import Tuner
from torch import nn

from fox_agent import C51
from tests.agent.tiny import SMALL, Counting, Cue, small_agent, trained
from tests.trainers import quiet_trainer


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("CartPol-v1", "Unknown env id 'CartPol-v1'.*CartPole"),
        ("nowhere:Thing-v0", "Unknown env id.*nowhere"),
        ("Pendulum-v1", "continuous.*DiscretizeAction"),
        (lambda: Cue(spaces.Text(5)), "cannot read Text"),
        (lambda: None, "must return a Gymnasium Env"),
        (3, "not a int"),
    ],
)
def test_an_env_that_cannot_be_served_is_refused_at_once(env, message):
    with pytest.raises((ValueError, TypeError), match=message):
        C51(env)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gamma": 1.5}, "gamma must be a number that is at least 0 and at most 1, not 1.5"),
        ({"learning_rate": 0}, "learning_rate must be .* above 0"),
        ({"learning_rate": float("nan")}, "learning_rate"),
        ({"batch_size": 2.5}, "batch_size must be a whole number"),
        ({"num_atoms": 1}, "num_atoms .* at least 2"),
        ({"hidden_sizes": 64}, "hidden_sizes must be a list"),
        ({"hidden_sizes": [64, 0]}, "hidden_sizes .* at least 1"),
        ({"head": "scaler"}, "'categorical' or 'scalar'"),
        ({"use_per": "no"}, "use_per must be True or False"),
        ({"per_beta_start": 0.9, "per_beta_max": 0.5}, "must not exceed per_beta_max"),
        ({"batch_size": 64, "buffer_size": 10}, "must not exceed buffer_size"),
        ({"head": "scalar", "cvar": 0.1}, "needs a return distribution"),
        ({"learning_rte": 0.1}, "no setting 'learning_rte'. Did you mean 'learning_rate'"),
        ({"v_max": 10}, "needs no value range"),
        ({"eval_env": "Acrobot-v1"}, "eval_env has other spaces"),
        ({"encoder": nn.Flatten(0)}, r"\(batch, features\)"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        C51("CartPole-v1", **settings)


@pytest.mark.parametrize(("value", "name"), [(np.nan, "NaN"), (np.inf, "inf"), (1e38, r"1e\+38")])
def test_a_reward_that_is_not_finite_stops_the_run(value, name):
    with pytest.raises(ValueError, match=f"Env 0 returned a reward of {name}"):
        trained(lambda: Cue(pay=lambda *_: value), eval_episodes=0)


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize(("value", "name"), [(np.nan, "NaN"), (-np.inf, "an infinite")])
def test_an_observation_that_is_not_finite_is_named_and_the_envs_are_closed(value, name):
    made = []

    class Broken(Counting):
        def step(self, action):
            made.append(self)
            return np.float32([value]), *super().step(action)[1:]

    with pytest.raises(ValueError, match=f"observation holds {name}"):
        trained(Broken, eval_episodes=0)
    assert [env.closed for env in made] == [True] * 4


@pytest.mark.parametrize(
    ("env", "obs", "message"),
    [
        ("CartPole-v1", [1, 2, 3], r"shape \(3,\), but the agent expects \(4,\)"),
        ("CartPole-v1", [0, 0, np.nan, 0], r"NaN at index \(2,\)"),
        ("CartPole-v1", "left", "must hold numbers"),
        ("FrozenLake-v1", 16, "outside its discrete space"),
        ("Blackjack-v1", (1, 2), "tuple of 3 parts"),
    ],
)
def test_predict_refuses_a_wrong_observation(env, obs, message):
    with pytest.raises(ValueError, match=message):
        small_agent(env).predict(obs)


def test_the_scalar_head_says_that_it_has_no_distribution():
    with pytest.raises(ValueError, match='head="categorical"'):
        small_agent(head="scalar").return_distribution(np.zeros(4))


@pytest.mark.parametrize("options", [{"precision": "64-true"}, {"accumulate_grad_batches": 2}])
def test_a_trainer_option_that_cannot_work_is_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        quiet_trainer(max_epochs=1, **options).fit(small_agent())


def test_an_env_that_cannot_be_copied_trains_without_validation_and_says_so():
    env = Counting()
    env.lock = threading.Lock()
    with pytest.warns(UserWarning, match="no validation.*eval_env"):
        assert trained(env, num_envs=None).env_steps == 160


@pytest.mark.parametrize(
    "callback", [WeightAveraging(), SpikeDetection(), GradientAccumulationScheduler({1: 2})]
)
def test_a_callback_that_cannot_work_is_refused(callback):
    with pytest.raises(ValueError, match=f"cannot train under {type(callback).__name__}"):
        trained(callbacks=[callback])


def test_a_data_loader_and_a_compiled_agent_are_refused():
    with pytest.raises(ValueError, match="no data loader"):
        quiet_trainer(max_epochs=1).fit(small_agent(), torch.utils.data.DataLoader(range(3)))
    with pytest.raises(ValueError, match=r"torch\.compile cannot trace"):
        quiet_trainer(max_epochs=1).fit(torch.compile(small_agent()))


def test_torchscript_is_refused_with_the_alternative():
    with pytest.raises(ValueError, match=r"agent\.export"):
        small_agent().to_torchscript()


def test_a_run_that_ends_within_the_warm_up_says_so():
    with pytest.warns(UserWarning, match="learned nothing.*after 80 env steps"):
        trained(epochs=1, learning_starts=500)


def test_observations_that_would_be_misread_are_refused():
    pair = spaces.Tuple([spaces.Discrete(4)] * 2)
    agent = small_agent(lambda: Cue(pair))
    assert agent.predict([0, 1]) == agent.predict(([0, 2], [1, 3]))[0]
    with pytest.raises(ValueError, match="not a list of observations"):
        agent.predict([(0, 1), (2, 3)])
    agent = small_agent(lambda: Cue(spaces.Box(0, 255, (6, 6), np.uint8)))
    with pytest.raises(ValueError, match="whole numbers from 0 to 255"):
        agent.predict(np.full((6, 6), 0.5))


@pytest.mark.parametrize("method", ["lr_find", "scale_batch_size"])
def test_the_tuner_is_refused_before_it_changes_anything(method, tmp_path):
    agent = small_agent()
    before = dict(agent.hparams)
    with pytest.raises(ValueError, match="cannot be tuned by Lightning's Tuner"):
        getattr(Tuner(quiet_trainer(max_epochs=1, default_root_dir=tmp_path)), method)(agent)
    assert (dict(agent.hparams), agent.env_steps) == (before, 0)


def test_an_edit_of_hparams_is_refused_before_a_fit_and_during_one():
    agent = small_agent()
    agent.hparams.learning_rate = 0.5
    with pytest.raises(ValueError, match=r"hparams\.learning_rate was changed to 0\.5"):
        quiet_trainer(max_epochs=1).fit(agent)
    edit = LambdaCallback(on_train_epoch_end=lambda _, agent: agent.hparams.update(gamma=0.5))
    with pytest.raises(ValueError, match=r"hparams\.gamma was changed"):
        trained(callbacks=[edit])


def test_a_subclass_may_record_its_own_arguments_in_hparams():
    class Doubled(C51):
        def __init__(self, env, batch_size, **settings):
            super().__init__(env, batch_size=2 * batch_size, **settings)
            self.save_hyperparameters()

    agent = Doubled("CartPole-v1", **SMALL | {"seed": None, "hidden_sizes": [8]})
    quiet_trainer(max_epochs=1).fit(agent)
    assert (agent.hparams.batch_size, agent.settings.batch_size, agent.env_steps) == (16, 32, 80)


def test_an_attribute_or_a_hook_that_training_would_ignore_is_named():
    agent = small_agent()
    agent.learning_rate = 0.5
    with pytest.warns(UserWarning, match=r"attribute learning_rate=0\.5 is not a setting"):
        quiet_trainer(max_steps=3).fit(agent)
    with pytest.warns(UserWarning, match="on_before_optimizer_step does not see C51's updates"):
        trained(epochs=1, callbacks=[LambdaCallback(on_before_optimizer_step=lambda *_: None)])


@pytest.mark.filterwarnings("ignore:`LightningModule.configure_optimizers` returned `None`")
def test_an_optimisation_that_the_agent_cannot_make_is_refused():
    manual, searching, idle = small_agent(), small_agent(), small_agent()
    idle.configure_optimizers = lambda: None
    manual.automatic_optimization = False
    searching.configure_optimizers = lambda: torch.optim.LBFGS(searching.network.parameters())
    causes = {"automatic_optimization": manual, "LBFGS": searching, "one optimiser": idle}
    for cause, agent in (causes | {"float32": small_agent().double()}).items():
        with pytest.raises(ValueError, match=cause):
            quiet_trainer(max_epochs=1).fit(agent)


@pytest.mark.parametrize("method", ["validate", "test"])
def test_a_data_loader_for_evaluation_is_refused(method):
    with pytest.raises(ValueError, match="no data loader"):
        getattr(quiet_trainer(), method)(small_agent(), torch.utils.data.DataLoader(range(3)))


def test_a_second_trainer_cannot_take_an_agent_in_the_middle_of_its_fit():
    nested = LambdaCallback(on_train_epoch_end=lambda _, agent: quiet_trainer().validate(agent))
    with pytest.raises(ValueError, match="middle of a fit"):
        trained(callbacks=[nested])
