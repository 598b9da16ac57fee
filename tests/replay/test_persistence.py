import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from fox_agent.replay import PrioritizedReplay
from fox_agent.replay.transitions import TransitionReplay
from fox_kernels.state import Counter
from tests.replay.contract import AUTO, OFF, SWEEPING_ON_PURPOSE, drawn, filled, log_normal
from tests.replay.damage import damaged
from tests.replay.full_disk import disk_of

FIXTURES = Path(__file__).parent / "fixtures"


def test_a_file_restores_items_and_options(tmp_path):
    replay = filled(None, 130, log_normal(130), capacity=100, alpha=0.9, cooldown=2)
    replay.sample(16)
    replay.save(tmp_path / "new" / "replay.pt")
    loaded = PrioritizedReplay.load(tmp_path / "new" / "replay.pt")
    loaded.save(tmp_path / "new" / "replay.pt")
    assert [drawn(loaded, 16) for _ in range(4)] == [drawn(replay, 16) for _ in range(4)]


def test_a_version_1_file_still_opens():
    """It holds ids 4 to 11, with priorities id + 1, and ids 10 and 11 have just been drawn."""
    replay = PrioritizedReplay.load(FIXTURES / "replay-v1.pt")
    assert (replay.capacity, len(replay), replay.beta) == (8, 8, pytest.approx(0.7))
    assert replay.priorities(range(3, 12)).tolist() == [0, *range(5, 13)]
    batch = replay.sample(6)
    assert batch.indices.tolist() == [9, 8, 7, 6, 5, 4]
    assert batch.data["obs"].tolist() == [[i, -i] for i in batch.indices.tolist()]
    assert torch.equal(batch.data["done"], batch.indices % 2 == 0)


@pytest.mark.parametrize("kind", [PrioritizedReplay, TransitionReplay])
def test_a_stored_buffer_keeps_its_fixed_window(kind, tmp_path):
    replay = kind(20, cooldown=50)
    replay.save(tmp_path / "replay.pt")
    for loaded in (kind.load(tmp_path / "replay.pt"), pickle.loads(pickle.dumps(replay))):
        assert loaded.state_dict()["options"]["cooldown"] == 50


def test_a_version_1_file_keeps_its_counts():
    saved = torch.load(FIXTURES / "replay-v1.pt", weights_only=True)["sampler"]["counters"]
    metrics = PrioritizedReplay.load(FIXTURES / "replay-v1.pt").metrics()
    names = ["samples", "updates", "stale_updates", "non_finite_updates", "fallbacks"]
    assert [metrics[name] for name in names] == saved[-5:].tolist()
    assert metrics["samples"] > 0


def test_a_version_2_file_still_opens():
    """It has cooldown="auto" and ids 0 to 7, and the four that dominate have just been drawn."""
    replay = PrioritizedReplay.load(FIXTURES / "replay-v2.pt")
    assert [sorted(drawn(replay, 4)) for _ in range(2)] == [[0, 2, 4, 6], [1, 3, 5, 7]]


@pytest.mark.parametrize(("saved", "own"), [(50, "auto"), ("auto", 50)])
def test_a_state_moves_between_a_fixed_window_and_an_automatic_one(saved, own):
    source, replay = filled(None, 20, cooldown=saved), PrioritizedReplay(20, cooldown=own)
    source.sample(7)
    replay.load_state_dict(source.state_dict())
    replay.load_state_dict(replay.state_dict())
    assert sorted(drawn(replay, 10) + drawn(replay, 10)) == list(range(20))


@pytest.mark.parametrize("slot", [-1, 3, 20])
def test_a_damaged_previous_batch_is_refused(slot):
    replay = filled(None, 20, **AUTO)
    replay.sample(2)
    state = replay.state_dict()
    state["sampler"]["previous"][:] = torch.tensor([3, slot])
    with pytest.raises(ValueError, match="previous"):
        replay.load_state_dict(state)


def test_a_version_1_state_of_the_agents_replay_still_loads():
    """It saw observations 0 to 5 with rewards of 1, so the 2-step window from 4 is still open."""
    replay = TransitionReplay(16, n_steps=2, gamma=0.5, alpha=0, **OFF)
    replay.load_state_dict(torch.load(FIXTURES / "transitions-v1.pt", weights_only=True))
    replay.add({"o": [5]}, [50], [1], {"o": [6]}, [False], [False])
    batch = replay.sample(5)
    assert batch.obs["o"].tolist() == [0, 1, 2, 3, 4]
    assert batch.next_obs["o"].tolist() == [2, 3, 4, 5, 6]
    assert batch.action.tolist() == [0, 10, 20, 30, 40]
    assert (batch.reward.tolist(), batch.discount.tolist()) == ([1.5] * 5, [0.25] * 5)


def test_a_version_3_file_still_opens():
    """Step t of 6 led from frames t + 1 to t + 4, each filled with its number, one frame on."""
    batch = TransitionReplay.load(FIXTURES / "transitions-v3.pt").sample_sequences(6, 2)
    assert batch.indices.tolist() == [[0, 1], [1, 2], [2, 3], [3, 4], [4, 5], [5, -1]]
    stacks = batch.next_obs["eye"]["stack"][:, 0, :, 3, 5]
    assert stacks.tolist() == [[*range(t, t + 4)] for t in range(2, 8)]


@SWEEPING_ON_PURPOSE
def test_a_version_3_pickle_still_opens():
    """Release 0.1.0 pickled one buffer of each kind, by module and class name.

    The first has priorities id + 1, and drew ids 2 and 4 next. The second saw observations 0 to 5.
    """
    replay, transitions = pickle.loads((FIXTURES / "pickled-v3.pkl").read_bytes())
    assert replay.priorities(range(6)).tolist() == [1, 2, 3, 4, 5, 6]
    assert drawn(replay, 2) == [2, 4]
    transitions.add([5], [50], [1], [6], [False], [False])
    batch = transitions.get(range(5))
    assert batch.next_obs.tolist() == [2, 3, 4, 5, 6]
    assert batch.action.tolist() == [0, 10, 20, 30, 40]
    assert (batch.reward.tolist(), batch.discount.tolist()) == ([1.5] * 5, [0.25] * 5)


def test_a_file_from_a_newer_release_says_to_upgrade(tmp_path):
    torch.save(filled(None, 5).state_dict() | {"version": 4}, tmp_path / "replay.pt")
    with pytest.raises(ValueError, match=r"format 4.*Upgrade"):
        PrioritizedReplay.load(tmp_path / "replay.pt")


def test_an_empty_state_empties_the_buffer():
    replay = filled(None, 10)
    replay.load_state_dict(PrioritizedReplay(10).state_dict())
    assert len(replay) == 0
    assert replay.add(other=[1.0]).tolist() == [0]


def test_a_state_dict_does_not_change_with_the_buffer():
    replay = filled(None, 4)
    state = replay.state_dict()
    replay.add(x=np.arange(4, 8))
    replay.load_state_dict(state)
    assert sorted(drawn(replay, 4)) == [0, 1, 2, 3]


def test_only_the_rows_in_use_are_saved(tmp_path):
    filled(None, 10, capacity=1_000_000).save(tmp_path / "replay.pt")
    assert (tmp_path / "replay.pt").stat().st_size < 10_000


def test_a_buffer_with_other_options_keeps_them():
    saved = filled(None, 3, [1, 4, 9], alpha=1, min_priority=0)
    saved.sample(2)
    replay = PrioritizedReplay(3, alpha=0.5, **OFF)
    replay.load_state_dict(saved.state_dict())
    assert np.bincount(drawn(replay, 6)).tolist() == [1, 2, 3]


@pytest.mark.parametrize("room", [0, 3_000, 100_000])
def test_a_full_disk_is_reported_and_leaves_the_old_file(tmp_path, room):
    filled(None, 5).save(tmp_path / "replay.pt")
    larger = filled(None, 9_000)
    with pytest.raises(OSError, match=r"too large.*unchanged.*replay\.pt"), disk_of(room):
        larger.save(tmp_path / "replay.pt")
    assert [path.name for path in tmp_path.iterdir()] == ["replay.pt"]
    assert len(PrioritizedReplay.load(tmp_path / "replay.pt")) == 5


def test_random_damage_is_refused_by_name_or_changes_no_answer(tmp_path):
    def answers(replay):
        return replay.priorities(range(130)), replay.sample(100), replay.metrics()

    replay, path = filled(None, 130, log_normal(130), capacity=100, **AUTO), tmp_path / "replay.pt"
    replay.sample(16)
    replay.save(path)
    expected, refusals = answers(replay), []
    for _ in damaged(path, 300):
        try:
            torch.testing.assert_close(answers(replay.load(path)), expected, rtol=0, atol=0)
        except ValueError as error:
            refusals.append(str(error))
    assert len(refusals) > 200
    assert all(str(path) in message for message in refusals)


def test_a_file_whose_cooldown_is_above_the_limit_still_opens(tmp_path):
    state = filled(None, 5).state_dict()
    state["options"]["cooldown"] = 2**62
    torch.save(state, tmp_path / "replay.pt")
    assert len(PrioritizedReplay.load(tmp_path / "replay.pt")) == 5


def test_other_files_are_refused(tmp_path):
    path = tmp_path / "replay.pt"
    with pytest.raises(FileNotFoundError):
        PrioritizedReplay.load(path)
    filled(None, 5).save(path)
    whole = path.read_bytes()
    for content in (*(whole[:end] for end in range(0, len(whole), 97)), b"text"):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="not a saved replay"):
            PrioritizedReplay.load(path)
    for content in ({"weights": torch.ones(2)}, {"needs pickle": np.ones(2)}):
        torch.save(content, path)
        with pytest.raises(ValueError, match=r"not (a|the) saved"):
            PrioritizedReplay.load(path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda s: s.update(version=4), "Upgrade"),
        (lambda s: s.update(capacity=41), "capacity of 41"),
        (lambda s: s.pop("sampler"), "damaged"),
        (lambda s: s.update(storage=None), "damaged"),
        (lambda s: s["storage"].update(rows=s["storage"]["rows"][1:]), "damaged"),
        (lambda s: s["sampler"]["ranking"].fill_(10**6), "ranking"),
        (lambda s: s["sampler"]["mass"].fill_(float("nan")), "mass"),
        (lambda s: s["sampler"]["cooling"].zero_(), "cooling"),
        (lambda s: s["sampler"]["counters"][Counter.DRAWABLE].add_(1), "priority"),
        (lambda s: s["sampler"].update(place=torch.zeros(3)), "place"),
    ],
)
def test_a_bad_state_is_refused_and_changes_nothing(damage, message):
    source, replay = filled(None, 90, capacity=40), filled(None, 7, capacity=40)
    source.sample(10)
    state = source.state_dict()
    damage(state)
    with pytest.raises(ValueError, match=message):
        replay.load_state_dict(state)
    assert sorted(drawn(replay, 7)) == list(range(7))
