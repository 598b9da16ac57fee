import copy
import functools
import pickle
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from fox_agent.errors import Refusal, SettingError
from fox_agent.replay import PrioritizedReplay, TransitionReplay
from fox_kernels.dispatch import backend_for
from tests.replay import contract
from tests.replay.contract import AUTO, FIXED, OFF, drawn, filled, log_normal

pytestmark = contract.SWEEPING_ON_PURPOSE


class TestOnTheCpu(contract.ReplayContract):
    @pytest.fixture
    def backend(self):
        return backend_for("cpu")


@pytest.mark.parametrize(
    ("items", "size", "options"),
    [
        (10_000, 128, {}),
        (10_000, 128, {"topk_fraction": 0}),
        (100_000, 256, {}),
        (100_000, 256, {"topk_fraction": 0}),
        (2_000, 128, {}),
        (2_000, 128, {"window_share": 0.25}),
        (2_000, 256, {"cooldown": 1}),
        (2_000, 128, {"cooldown": 0}),
        (10_000, 128, {"normalize": "buffer"}),
        (10_000, 128, {"strategy": "rank"}),
        (10_000, 128, {"refresh_interval": 7}),
        (10_000, 128, AUTO),
        (10_000, 128, AUTO | {"topk_fraction": 0}),
        (10_000, 128, AUTO | {"strategy": "rank"}),
        (100_000, 256, AUTO),
        (2_000, 128, AUTO | {"window_share": 0.25}),
        (10_000, 32, AUTO | {"normalize": "buffer"}),
    ],
)
def test_the_weighted_mean_is_within_three_percent_at_beta_one(items, size, options):
    errors = log_normal(items)
    replay = filled(None, items, errors, beta=1, **FIXED | options)
    batches = [replay.sample(size) for _ in range(1_000)]
    weights = torch.cat([batch.weights for batch in batches]).numpy()
    values = errors[torch.cat([batch.indices for batch in batches]).numpy()]
    assert np.average(values, weights=weights) == pytest.approx(errors.mean(), rel=0.03)


def test_the_very_first_window_is_unbiased_too():
    errors = log_normal(10_000)
    replay = filled(None, 10_000, errors, beta=1, **FIXED)
    batches = [replay.sample(128) for _ in range(50)]
    weighted = sum(batch.weights.numpy() @ errors[batch.indices] for batch in batches)
    mean = weighted / sum(float(batch.weights.sum()) for batch in batches)
    assert mean == pytest.approx(errors.mean(), rel=0.03)
    assert (replay.metrics()["samples"], replay.metrics()["fallbacks"]) == (6_400, 0)


def transitions(count, priorities, **options):
    replay = TransitionReplay(count, num_envs=count // 4, seed=0, **options)
    zeros = np.zeros(count // 4)
    for _ in range(4):
        replay.add(zeros, zeros, zeros, zeros, zeros == 0, zeros != 0)
    replay.update_priorities(np.arange(count), priorities)
    assert len(replay) == count
    return replay


@pytest.mark.parametrize("make", [functools.partial(filled, None), transitions])
@pytest.mark.parametrize(("options", "share"), [({}, 0.2), (FIXED, 0.01)])
def test_by_default_the_window_leaves_high_priorities_their_share(make, options, share):
    """With 100 dominating items in every other batch of 256, their share is 100 / 512."""
    replay = make(8_000, np.where(np.arange(8_000) % 80 == 0, 1e4, 0.1), **options)
    ids = torch.cat([replay.sample(256).indices for _ in range(186)])
    assert float((ids % 80 == 0).float().mean()) == pytest.approx(share, abs=0.01)


def sweep_warnings(replay, batches, added=0, every=1):
    with warnings.catch_warnings(record=True, action="always") as caught:
        for turn in range(batches):
            if turn % every == 0:
                replay.add(x=np.arange(added))
            replay.sample(32)
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize(("capacity", "added"), [(2_046, 0), (2_046, 4), (1_000_000, 0)])
def test_a_window_that_sweeps_the_buffer_is_reported_once(capacity, added):
    (message,) = sweep_warnings(filled(None, 2_046, capacity=capacity, **FIXED), 300, added)
    assert "1,600 of the 2,046" in message
    assert 'cooldown="auto"' in message


@pytest.mark.parametrize(("added", "every"), [(1, 1), (256, 64)])
def test_a_large_buffer_that_has_begun_to_fill_is_not_reported(added, every):
    assert not sweep_warnings(filled(None, 32, capacity=100_000, **FIXED), 600, added, every)


@pytest.mark.parametrize(
    "options",
    [AUTO, OFF, {"cooldown": 10}, {"window_share": 0.25}, {"alpha": 0, "topk_fraction": 0}],
)
def test_a_window_that_costs_priorities_little_is_not_reported(options):
    assert not sweep_warnings(filled(None, 1_000, **FIXED | options), 150)


def test_single_draws_follow_the_priorities():
    replay = filled(None, 4, [1, 2, 3, 4], alpha=1, **OFF)
    counts = np.bincount([drawn(replay, 1)[0] for _ in range(5_000)])
    np.testing.assert_allclose(counts / 5_000, [0.1, 0.2, 0.3, 0.4], atol=0.025)


def test_weights_multiply_per_item_losses_without_broadcasting():
    replay = filled(None, 2, [1e30, 0], alpha=1, beta=1, normalize="buffer", **OFF)
    heavy = replay.sample(1).weights
    replay.update_priorities([0], [0.0])
    weights = torch.cat([heavy, replay.sample(1).weights])
    assert weights.tolist() == pytest.approx([0, 1])
    assert float((weights * torch.tensor([1.0, 0.0])).mean()) == pytest.approx(0)


def test_beta_moves_linearly_and_stops():
    replay = PrioritizedReplay(4, beta=0.4, beta_max=0.8, beta_annealing_steps=4)
    betas = []
    for _ in range(6):
        betas.append(replay.beta)
        replay.step()
    assert betas == pytest.approx([0.4, 0.5, 0.6, 0.7, 0.8, 0.8])
    assert PrioritizedReplay(4, beta_annealing_steps=0).beta == 1


def test_metrics_describe_the_buffer():
    replay = filled(None, 4, [1, 2, 3, 6], capacity=10, min_priority=0)
    batch = replay.sample(2)
    replay.update_priorities([0, 99], [1.0, 1.0])
    effective = float(batch.weights.sum() ** 2 / (batch.weights**2).sum())
    assert replay.metrics() == pytest.approx(
        {"size": 4, "utilization": 0.4, "beta": 0.4}
        | {"priority_min": 1, "priority_mean": 3, "priority_max": 6}
        | {"samples": 2, "updates": 1, "stale_updates": 1, "non_finite_updates": 0}
        | {"fallbacks": 0, "cooling_share": 0.5, "effective_sample_size": effective}
    )
    assert PrioritizedReplay(4).metrics()["priority_mean"] == 0


def test_the_seed_decides_the_draws():
    first, same, other = (drawn(filled(None, 999, seed=seed), 32) for seed in (1, 1, 2))
    assert first == same != other
    assert drawn(filled(None, 999, seed=None), 32) != drawn(filled(None, 999, seed=None), 32)


def test_the_share_of_top_rows_is_not_lost_to_rounding():
    assert int(filled(None, 200, topk_fraction=0.29).sample(100).top.sum()) == 29


def test_a_larger_batch_than_before_still_gets_its_top_rows():
    replay = filled(None, 5_000, log_normal(5_000), cooldown=1)
    replay.sample(5)
    assert int(replay.sample(500).top.sum()) == 100


@pytest.mark.parametrize(("items", "batches"), [(50, 10), (400, 20), (5_000, 50)])
def test_auto_ranks_anew_once_a_quarter_of_the_items_has_been_drawn(items, batches):
    replay = filled(None, items, np.arange(items), alpha=0, **AUTO)
    replay.sample(5)
    replay.update_priorities([0, 1, 2, 3], [1e6] * 4)
    tops = [drawn(replay, 5)[0] for _ in range(batches)]
    assert [top < 4 for top in tops].index(True) == batches - 1


def test_before_replay_refreshes_the_ranking_in_place_of_a_sample():
    replay = filled(None, 50, np.arange(50), cooldown=0, refresh_interval=3)
    replay.sample(5)
    replay.update_priorities([7], [100.0])
    for _ in range(3):
        replay.before_replay()
    assert drawn(replay, 5)[0] == 7


def test_adding_more_than_the_capacity_keeps_the_newest():
    replay = PrioritizedReplay(4, min_priority=0)
    assert replay.add(x=np.arange(11), priorities=np.arange(11)).tolist() == list(range(11))
    assert sorted(drawn(replay, 4)) == [7, 8, 9, 10]
    assert replay.priorities([6, 7, 10, 11]).tolist() == [0, 7, 10, 0]


def test_errors_may_be_strided_double_or_need_gradients():
    replay = filled(None, 4, min_priority=0)
    errors = torch.arange(1.0, 9.0, requires_grad=True)
    replay.update_priorities(torch.arange(4), errors[::2])
    assert replay.priorities(range(4)).tolist() == [1, 3, 5, 7]
    replay.update_priorities(np.arange(4, dtype=np.int32)[::-1], errors[:4].double())
    replay.update_priorities([], [])
    assert replay.priorities(range(4)).tolist() == [4, 3, 2, 1]


def test_threads_can_add_sample_and_update_at_once():
    replay = PrioritizedReplay(500, seed=0)
    replay.add(x=np.zeros((64, 40)), y=np.zeros(64))

    def work(worker):
        ids = []
        for turn in range(300):
            value = 1000.0 * worker + turn
            ids += replay.add(x=np.full((3, 40), value), y=np.full(3, value)).tolist()
            batch = replay.sample(16 + worker)
            assert (batch.data["x"] == batch.data["y"][:, None]).all()
            assert len(batch.indices.unique()) == 16 + worker
            replay.update_priorities(batch.indices, batch.data["y"])
        return ids

    with ThreadPoolExecutor(4) as pool:
        ids = [item for result in pool.map(work, range(4)) for item in result]
    assert sorted(ids) == list(range(64, 64 + 3_600))
    metrics = replay.metrics()
    assert metrics["updates"] + metrics["stale_updates"] == metrics["samples"] == 300 * 70
    PrioritizedReplay(500).load_state_dict(replay.state_dict())  # which checks its consistency


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("cooldown", [50, "auto"])
def test_a_copy_is_independent(duplicate, cooldown):
    replay = filled(None, 100, log_normal(100), alpha=0.9, cooldown=cooldown)
    replay.sample(16)
    twin = duplicate(replay)
    expected = drawn(replay, 16)
    replay.clear()
    del replay
    assert drawn(twin, 16) == expected


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"capacity": 0}, ValueError),
        ({"capacity": 2.5}, ValueError),
        ({"capacity": "10"}, TypeError),
        ({"alpha": -1}, ValueError),
        ({"alpha": float("nan")}, ValueError),
        ({"beta": 1.5}, ValueError),
        ({"beta_max": 0.2}, ValueError),
        ({"beta_annealing_steps": -1}, ValueError),
        ({"min_priority": -1}, ValueError),
        ({"max_priority": 0}, ValueError),
        ({"cooldown": True}, TypeError),
        ({"cooldown": "automatic"}, TypeError),
        ({"window_share": 0}, ValueError),
        ({"topk_fraction": 1.1}, ValueError),
        ({"refresh_interval": 0}, ValueError),
        ({"strategy": "ranked"}, ValueError),
        ({"normalize": None}, ValueError),
        ({"seed": -1}, ValueError),
    ],
)
def test_a_bad_option_is_named(options, error):
    with pytest.raises(error, match=next(iter(options))) as caught:
        PrioritizedReplay(**({"capacity": 10} | options))
    assert isinstance(caught.value, SettingError)


def test_an_infinite_cap_is_no_cap():
    replay = filled(None, 1, [2.0**90], max_priority=float("inf"))
    assert replay.priorities([0]).tolist() == [2.0**90]


def test_a_buffer_that_cannot_fit_is_refused_with_an_error_that_crosses_processes():
    with pytest.raises(MemoryError, match="Lower the capacity") as caught:
        PrioritizedReplay(10**15)
    copied = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(copied, Refusal)
    assert str(copied) == str(caught.value)


def test_a_buffer_alone_gives_no_advice_about_a_trainer():
    with pytest.warns(UserWarning, match="^Replay stays on the host. There are replay kernels"):
        PrioritizedReplay(4, device="meta")


def test_sampling_an_empty_buffer_is_refused():
    with pytest.raises(ValueError, match="empty"):
        PrioritizedReplay(10).sample(1)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda r: r.sample(0), ValueError, "batch_size"),
        (lambda r: r.add(), ValueError, "at least one field"),
        (lambda r: r.add(x=[1]), ValueError, r"\['v'\] are missing"),
        (lambda r: r.add(x=[1], v=[[0, 0]], z=[1]), ValueError, r"\['z'\] are unknown"),
        (lambda r: r.add(x=[1], v=[[0, 0, 0]]), ValueError, r"'v' has shape \(1, 3\)"),
        (lambda r: r.add(x=[1], v=[[0]]), ValueError, r"must have \(1, 2\)"),
        (lambda r: r.add(x=[1, 2], v=[[0, 0]]), ValueError, r"must have \(2, 2\)"),
        (lambda r: r.add(x=1, v=[0, 0]), ValueError, "leading dimension"),
        (lambda r: r.add(x=[1.5], v=[[0, 0]]), TypeError, "cannot hold"),
        (lambda r: r.add(x=[1], v=["ab"]), TypeError, "numbers"),
        (lambda r: r.add(x=[1], v=[[0, 0]], priorities=[1, 2]), ValueError, "2 priorities"),
        (lambda r: r.update_priorities([0, 1], [1.0]), ValueError, "one error for each"),
        (lambda r: r.update_priorities([0.5], [1.0]), TypeError, "integer ids"),
        (lambda r: r.step(-1), ValueError, "n must"),
        (lambda r: r.scale_priorities(0), ValueError, "factor"),
    ],
)
def test_a_bad_call_is_explained_and_changes_nothing(call, error, message):
    replay = PrioritizedReplay(4, seed=0)
    replay.add(x=np.arange(4), v=np.ones((4, 2)))
    before = replay.state_dict()
    with pytest.raises(error, match=message) as caught:
        call(replay)
    assert isinstance(caught.value, Refusal)
    after = replay.state_dict()
    torch.testing.assert_close(after["sampler"], before["sampler"], rtol=0, atol=0)
    assert torch.equal(after["storage"]["rows"], before["storage"]["rows"])


def test_a_refused_first_add_does_not_fix_the_fields():
    replay = PrioritizedReplay(4)
    with pytest.raises(ValueError, match="shape"):
        replay.add(a=[1, 2], b=[1])
    replay.add(x=[0])
    assert drawn(replay, 1) == [0]


def test_importing_replay_loads_no_framework():
    code = "import sys, fox_agent.replay; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, check=True, text=True
    )
    frameworks = {"pytorch_lightning", "lightning", "stable_baselines3", "gymnasium"}
    assert not frameworks & set(loaded.stdout.split())


def test_a_buffer_that_began_in_inference_mode_works_outside_it():
    with torch.inference_mode():
        replay = PrioritizedReplay(8, seed=0)
        replay.add(x=torch.arange(8.0))
    replay.load_state_dict(replay.state_dict())
    assert sorted(replay.sample(8).data["x"].tolist()) == list(range(8))
