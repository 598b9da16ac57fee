"""What `PrioritizedReplay` must do on every back end. Subclass beside a `backend` fixture."""

import io
import math
import warnings

import numpy as np
import pytest
import torch

from fox_agent.replay import PrioritizedReplay

OFF = {"cooldown": 0, "topk_fraction": 0}
AUTO = {"cooldown": "auto"}
FIXED = {"cooldown": 50}
SWEEPING_ON_PURPOSE = pytest.mark.filterwarnings("ignore:.*sweeping the buffer")


def filled(backend, count, priorities=None, capacity=None, **options):
    """A buffer whose field "x" is each item's id."""
    replay = PrioritizedReplay(capacity or count, backend=backend, **({"seed": 0} | options))
    replay.add(x=np.arange(count), priorities=priorities)
    return replay


def drawn(replay, size):
    batch = replay.sample(size)
    assert torch.equal(batch.data["x"], batch.indices)
    return batch.indices.tolist()


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def log_normal(count, sigma=1.5):
    return np.random.default_rng(0).lognormal(0, sigma, count).astype(np.float32)


@SWEEPING_ON_PURPOSE
class ReplayContract:
    @pytest.mark.parametrize("topk_fraction", [0, 0.2])
    def test_two_batches_of_32_from_100_are_disjoint(self, backend, topk_fraction):
        replay = filled(backend, 100, log_normal(100), topk_fraction=topk_fraction, **FIXED)
        assert len({*drawn(replay, 32), *drawn(replay, 32)}) == 64

    @pytest.mark.parametrize("topk_fraction", [0, 0.2])
    def test_50_batches_of_10_draw_all_500_and_the_next_repeats(self, backend, topk_fraction):
        replay = filled(backend, 500, log_normal(500, 4), topk_fraction=topk_fraction, **FIXED)
        seen = []
        for _ in range(50):
            seen += drawn(replay, 10)
            replay.update_priorities(seen[-10:], [1e6] * 10)
        assert sorted(seen) == list(range(500))
        assert replay.metrics()["cooling_share"] == 1
        assert len(set(drawn(replay, 10))) == 10
        assert replay.metrics()["fallbacks"] == 0

    def test_two_batches_of_32_from_40_fall_back_without_repeats(self, backend):
        replay = filled(backend, 40, log_normal(40), **FIXED)
        assert len(set(drawn(replay, 32))) == len(set(drawn(replay, 32))) == 32
        assert replay.metrics()["fallbacks"] == 1

    def test_clear_resets_the_window_and_its_counter(self, backend):
        replay = filled(backend, 30, cooldown=3)
        old = drawn(replay, 10) + drawn(replay, 10)
        replay.clear()
        assert (len(replay), replay.metrics()["cooling_share"]) == (0, 0)
        replay.update_priorities(old, [1.0] * 20)
        assert replay.metrics()["stale_updates"] == 20
        replay.add(x=np.arange(30, 60))
        assert sorted(i for _ in range(3) for i in drawn(replay, 10)) == list(range(30, 60))
        assert replay.metrics()["fallbacks"] == 0

    def test_cooldown_one_only_forbids_repeats_inside_a_batch(self, backend):
        replay = filled(backend, 50, [1e9] + [1] * 49, cooldown=1, topk_fraction=0)
        assert [drawn(replay, 8).count(0) for _ in range(3)] == [1, 1, 1]

    def test_a_window_can_end_once_a_share_is_drawn(self, backend):
        replay = filled(backend, 100, [1e9] + [1] * 99, window_share=0.3, topk_fraction=0, **FIXED)
        assert [0 in drawn(replay, 10) for _ in range(7)] == [1, 0, 0, 1, 0, 0, 1]

    @pytest.mark.parametrize("options", [{}, {"topk_fraction": 1}, {"strategy": "rank"}])
    @pytest.mark.parametrize("count", [16, 23, 900])
    def test_auto_keeps_consecutive_batches_disjoint(self, backend, count, options):
        replay, before = filled(backend, count, log_normal(count, 3), **AUTO, **options), []
        for turn in range(12):
            ids = drawn(replay, 8)
            assert len({*before, *ids}) == len(before) + 8
            replay.update_priorities(ids, [1e3 if turn % 5 < 2 else 1e-3] * 8)
            before = ids
        assert replay.metrics()["fallbacks"] == 0

    @pytest.mark.parametrize("topk_fraction", [0, 0.2])
    def test_auto_draws_a_dominating_item_in_every_other_batch(self, backend, topk_fraction):
        replay = filled(backend, 500, [1e12] + [1] * 499, topk_fraction=topk_fraction, **AUTO)
        assert [drawn(replay, 10).count(0) for _ in range(8)] == [1, 0] * 4

    @pytest.mark.parametrize(
        ("count", "window_share", "batches"),
        [(1_900, None, 10), (1_900, 0.25, 10), (1_900, 0.02, 4), (30_000, None, 50)],
    )
    def test_auto_ends_a_window_at_the_first_of_its_limits(
        self, backend, count, window_share, batches
    ):
        replay = filled(backend, count, window_share=window_share, **AUTO)
        assert len({item for _ in range(batches) for item in drawn(replay, 10)}) == 10 * batches
        assert replay.metrics()["cooling_share"] == 10 * batches / count
        for _ in range(2):  # the last batch sits out one more, and is then free
            drawn(replay, 10)
            assert replay.metrics()["cooling_share"] == 20 / count

    def test_auto_falls_back_if_two_batches_do_not_fit(self, backend):
        replay = filled(backend, 40, log_normal(40), **AUTO)
        assert [len(set(drawn(replay, 32))) for _ in range(3)] == [32] * 3
        assert replay.metrics()["fallbacks"] == 2

    @pytest.mark.parametrize(("error", "again"), [(500.0, True), (1.0, False)])
    def test_auto_takes_a_top_row_again_only_while_it_is_still_high(self, backend, error, again):
        replay = filled(backend, 100, np.arange(100, 200), alpha=0, **AUTO)
        assert drawn(replay, 5)[0] == 99
        replay.update_priorities([99], [error])
        drawn(replay, 5)
        assert (drawn(replay, 5)[0] == 99) == again

    def test_top_rows_are_the_highest_not_yet_drawn(self, backend):
        priorities = log_normal(300)
        replay, waiting = (
            filled(backend, 300, priorities, **FIXED),
            np.argsort(-priorities).tolist(),
        )
        for _ in range(5):
            batch = replay.sample(24)
            assert batch.indices[batch.top].tolist() == waiting[:4]
            waiting = [item for item in waiting if item not in batch.indices.tolist()]

    def test_the_ranking_changes_only_on_a_refresh(self, backend):
        replay = filled(backend, 50, np.arange(50), cooldown=0, refresh_interval=3)
        assert drawn(replay, 5)[0] == 49
        replay.update_priorities([7], [100.0])
        assert [drawn(replay, 5)[0] for _ in range(3)] == [49, 49, 7]
        replay.update_priorities([8], [200.0])
        replay.refresh()
        assert drawn(replay, 5)[0] == 8

    @pytest.mark.parametrize("normalize", ["batch", "buffer"])
    @pytest.mark.parametrize("strategy", ["proportional", "rank"])
    def test_frequencies_and_weights_follow_the_formulas(self, backend, strategy, normalize):
        errors = log_normal(40).astype(np.float64)
        options = {"strategy": strategy, "normalize": normalize, "min_priority": 0.01}
        replay = filled(backend, 40, errors, capacity=64, alpha=0.7, beta=0.5, **options, **OFF)
        ranks = 1 + np.argsort(np.argsort(-errors))
        mass = (errors + 0.01 if strategy == "proportional" else 1 / ranks) ** 0.7
        chance = mass / mass.sum()
        # Stratified draws miss an item's expected count by less than 2.
        assert np.abs(np.bincount(drawn(replay, 4000), minlength=40) - 4000 * chance).max() < 2

        batch = replay.sample(4)
        weights = (40 * chance) ** -0.5
        ours = weights[batch.indices.cpu().numpy()]
        largest = ours.max() if normalize == "batch" else weights.max()
        np.testing.assert_allclose(batch.weights.cpu(), ours / largest, rtol=1e-5)

    def test_nested_fields_come_back_nested_from_a_draw_from_get_and_after_a_load(self, backend):
        def fields(x):
            return {"obs": {"eye": {0: x[..., None] * 2, "left": x > 4}, "x": x}, "reward": -x}

        replay, loaded = (PrioritizedReplay(6, backend=backend, **OFF) for _ in range(2))
        replay.add(**fields(np.arange(8)))
        with pytest.raises(ValueError, match=r"obs\['eye'\]\[0\].*missing"):
            replay.add(obs={"x": [8]}, reward=[-8])
        loaded.load_state_dict(through_a_file(replay.state_dict()))
        ids = loaded.add(**fields(torch.tensor([8, 9])))
        batch = loaded.sample(6)
        torch.testing.assert_close(batch.data, fields(batch.indices))
        for wanted in (ids, ids[0], ids[:0], batch.indices.view(2, 3)):
            torch.testing.assert_close(loaded.get(wanted), fields(wanted))
        assert loaded.metrics()["samples"] == 6

    def test_get_refuses_an_id_that_is_not_stored(self, backend):
        replay = filled(backend, 6, capacity=4)
        for item in (-1, 1, 6):
            with pytest.raises(ValueError, match=f"No item with the id {item} "):
                replay.get([3, item])
        replay.clear()
        with pytest.raises(ValueError, match="No item with the id 3 "):
            replay.get([3])

    def test_alpha_zero_is_uniform(self, backend):
        replay = filled(backend, 20, log_normal(20, 5), alpha=0, **OFF)
        assert np.bincount(drawn(replay, 100)).tolist() == [5] * 20
        assert replay.sample(7).weights.tolist() == [1] * 7

    @pytest.mark.parametrize(
        "options", [FIXED, OFF, AUTO, {"cooldown": 0}, FIXED | {"normalize": "buffer"}]
    )
    @pytest.mark.parametrize("size", [1, 5, 32])
    def test_five_items_in_a_hundred_slots_give_sound_weights(self, backend, options, size):
        replay = filled(backend, 5, [0, 1e-8, 1, 5, 1e8], capacity=100, **options)
        for _ in range(3):
            batch = replay.sample(size)
            assert set(batch.indices.tolist()) <= set(range(5))
            assert batch.weights.shape == (size,)
            assert ((batch.weights > 0) & (batch.weights <= 1)).all()

    def test_an_update_for_an_overwritten_item_is_dropped_and_counted(self, backend):
        replay = filled(backend, 4)
        old = drawn(replay, 4)
        new = replay.add(x=np.arange(4, 8))
        replay.update_priorities(old, [9.0] * 4)
        assert replay.priorities(new).tolist() == [1] * 4
        assert (replay.metrics()["stale_updates"], replay.metrics()["updates"]) == (4, 0)

    def test_a_non_finite_error_keeps_the_priority_and_warns_once(self, backend):
        replay = filled(backend, 3, [2, 3, 4], min_priority=0)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                replay.update_priorities([0, 1, 2], [math.nan, -math.inf, -5])
            assert replay.metrics()["non_finite_updates"] == 4
        assert ["NaN or infinite" in str(warning.message) for warning in caught] == [True]
        assert replay.priorities([0, 1, 2]).tolist() == [2, 3, 5]

    def test_equal_errors_give_equal_priorities_whatever_the_weights(self, backend):
        replay = filled(backend, 100, log_normal(100), **OFF)
        batch = replay.sample(16)
        assert len(batch.weights.unique()) > 1
        replay.update_priorities(batch.indices, torch.full((16, 1), 0.5))
        assert len(replay.priorities(batch.indices).unique()) == 1

    def test_priorities_have_a_floor_and_a_cap(self, backend):
        replay = filled(backend, 3, [0, 1, 50], capacity=4, min_priority=0.25, max_priority=8)
        replay.add(x=[3])
        assert replay.priorities(range(4)).tolist() == [0.25, 1.25, 8, 8]

    def test_scaling_priorities_changes_their_units_and_no_draw(self, backend):
        plain, scaled = (filled(backend, 90, log_normal(90), 99, cooldown=2) for _ in range(2))
        for _ in range(5):
            scaled.scale_priorities(2.0**-10)
            ours, theirs = scaled.sample(16), plain.sample(16)
            assert torch.equal(ours.indices, theirs.indices)
            torch.testing.assert_close(ours.weights, theirs.weights)
        assert scaled.metrics()["priority_max"] == plain.metrics()["priority_max"] * 2.0**-50

    @pytest.mark.parametrize("options", [{"cooldown": 3}, {"strategy": "rank"}, OFF, AUTO])
    def test_a_wrapped_buffer_carries_on_after_a_load_as_if_never_saved(self, backend, options):
        def play(replay, first):
            replay.add(x=np.arange(first, first + 9))
            batch = replay.sample(8)
            replay.update_priorities(batch.indices, batch.indices % 7)
            replay.step(50_000)
            return batch.data["x"].tolist(), batch.weights.tolist(), len(replay), replay.metrics()

        original = filled(backend, 70, log_normal(70), capacity=50, **options)
        play(original, 70), play(original, 79)
        loaded = filled(backend, 11, capacity=50, seed=1, **options)
        loaded.load_state_dict(through_a_file(original.state_dict()))
        for first in range(88, 133, 9):
            assert play(loaded, first) == play(original, first)
