"""An agent and its Trainer refer to each other, so only the garbage collector frees them."""

import gc
import weakref

import pytest
from pytorch_lightning.callbacks import LambdaCallback

from fox_agent.errors import InvalidInputError
from fox_agent.replay import PrioritizedReplay, memory
from tests.agent.shop import Shop
from tests.agent.tiny import trained
from tests.trainers import quiet_trainer


@pytest.fixture(autouse=True)
def no_chance_collection():
    gc.disable()
    yield
    gc.enable()


def test_a_fit_frees_the_replay_of_agents_that_are_gone():
    replays = []
    for seed in range(3):
        replays.append(weakref.ref(trained(epochs=1, seed=seed, buffer_size=2_000_000).replay))
        assert [each() for each in replays[:-1]] == [None] * seed


def test_a_buffer_that_is_garbage_does_not_count_as_used_memory(monkeypatch):
    cycle = [PrioritizedReplay(8)]
    cycle.append(cycle)
    old = weakref.ref(cycle[0])
    monkeypatch.setattr(memory, "available_bytes", lambda device: 2**20 * (old() is None))
    with pytest.raises(MemoryError):
        PrioritizedReplay(8)
    del cycle
    assert PrioritizedReplay(8).capacity == 8


@pytest.mark.parametrize("env", ["CartPole-v1", Shop])
def test_a_dropped_replay_is_freed_at_once_and_the_agent_can_go_on(env):
    agent = trained(env, 1)
    replay, updates = weakref.ref(agent.replay), agent._training.updates
    agent.drop_replay()
    assert replay() is None
    quiet_trainer(max_epochs=2).fit(agent)
    assert agent._training.updates > updates


def test_it_cannot_be_dropped_during_a_fit():
    drop = LambdaCallback(on_train_epoch_end=lambda trainer, agent: agent.drop_replay())
    with pytest.raises(InvalidInputError, match="in the middle of a fit"):
        trained(epochs=1, callbacks=[drop])
