"""What every back end must do. Subclass each as `Test...` beside a `backend` fixture."""

import functools
import math

import numpy as np
import pytest
import torch

from fox_kernels import loss
from fox_kernels.cuda.crosscheck import check_loss
from fox_kernels.interface import Column
from fox_kernels.state import PADDING, UNRANKED, Counter, Gauge, SamplerSettings, SamplerState
from tests.kernels import naive

SPECIALS = [0.0, -0.0, math.inf, -math.inf, math.nan, -math.nan, 1.0, 1.0, -1.0, 3e38, 1e-42]


def put(backend, values, dtype=torch.float32):
    return torch.as_tensor(np.asarray(values), dtype=dtype).to(backend.device).contiguous()


def awkward_floats(length):
    rng = np.random.default_rng(length)
    values = np.round(rng.normal(0, 20, length), 1).astype(np.float32)
    return np.where(rng.random(length) < 0.2, rng.choice(np.float32(SPECIALS), length), values)


class SortContract:
    @pytest.mark.parametrize("length", [1, 2, 3, 33, 1000, 4097, 20_000])
    def test_sort_orders_infinities_zeros_and_nans(self, backend, length):
        values = awkward_floats(length)
        given = put(backend, values)
        ordered = backend.sort(given).cpu().numpy()
        numbers = values[~np.isnan(values)].tolist()
        expected = np.float32(sorted(numbers, key=lambda x: (x, math.copysign(1, x))))
        assert ordered[: len(numbers)].tobytes() == expected.tobytes()
        assert np.isnan(ordered[len(numbers) :]).sum() == length - len(numbers)
        assert given.cpu().numpy().tobytes() == values.tobytes()

    @pytest.mark.parametrize("length", [1, 2, 3, 33, 1000, 4097, 20_000])
    @pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
    def test_sort_by_key_is_stable(self, backend, length, dtype):
        keys = awkward_floats(length)
        ordered, order = backend.sort_by_key(put(backend, keys), put(backend, range(length), dtype))
        plain = keys.tolist()
        expected = sorted(
            range(length), key=lambda i: (1, 0) if np.isnan(keys[i]) else (0, plain[i])
        )
        assert order.dtype == dtype
        assert order.tolist() == expected
        np.testing.assert_array_equal(ordered.cpu(), keys[expected])


class ProjectContract:
    @staticmethod
    def project(backend, *arrays):
        return backend.project(*(put(backend, array) for array in arrays)).cpu().numpy()

    @pytest.mark.parametrize("shape", [(1, 1, 2, 1), (7, 3, 51, 51), (70, 2, 11, 300)])
    def test_it_matches_hat_functions_on_an_uneven_support(self, backend, shape):
        rows, branches, count, samples = shape
        rng = np.random.default_rng(0)
        atoms = np.cumsum(rng.lognormal(0, 2, (branches, count)), axis=1).astype(np.float32)
        targets = rng.uniform(-5, atoms.max() + 5, (rows, branches, samples)).astype(np.float32)
        probs = rng.dirichlet(np.ones(samples), (rows, branches)).astype(np.float32)
        expected = naive.project(atoms, targets, probs)
        np.testing.assert_allclose(
            self.project(backend, atoms, targets, probs), expected, atol=2e-6
        )

    @pytest.mark.parametrize(
        ("reward", "mean"), [(0, 0), (0.1, 0.1), (100, 10), (-100, -10), (math.inf, 10)]
    )
    def test_a_terminal_reward_keeps_its_mass_and_its_mean_unless_clamped(
        self, backend, reward, mean
    ):
        atoms = np.linspace(-10, 10, 51)[None]
        out = self.project(backend, atoms, np.full((2, 1, 51), reward), np.full((2, 1, 51), 1 / 51))
        np.testing.assert_allclose(out.sum(-1), 1, atol=1e-5)
        np.testing.assert_allclose((out * atoms).sum(-1), mean, atol=1e-4)

    def test_a_target_at_the_top_lands_on_the_last_atom(self, backend):
        atoms = np.linspace(0, 53, 51, dtype=np.float32)[None]
        out = self.project(backend, atoms, [[[53.0]], [[0.0]]], np.ones((2, 1, 1)))
        np.testing.assert_array_equal(out[:, 0], np.eye(51)[[50, 0]])

    def test_atoms_one_float_apart_are_told_apart(self, backend):
        atoms = (np.float32(1e6).view(np.int32) + np.arange(5, dtype=np.int32)).view(np.float32)
        out = self.project(backend, atoms[None], atoms[:, None, None], np.ones((5, 1, 1)))
        np.testing.assert_array_equal(out[:, 0], np.eye(5))

    def test_a_nan_target_shows_in_its_own_row_only(self, backend):
        out = self.project(backend, [[0, 1, 2]], [[[math.nan]], [[0.5]]], np.ones((2, 1, 1)))
        assert np.isnan(out[0]).any()
        np.testing.assert_array_equal(out[1, 0], [0.5, 0.5, 0])


class LossContract:
    def test_a_row_worked_by_hand(self, backend):
        """The second action is best next, and puts all on the atom 2, so the target is 0.5."""
        tensor = functools.partial(torch.tensor, device=backend.device)
        units = tensor(0.0), tensor(2.0), 1.0
        head = loss.HeadSpec(tensor([[0.0, 1, 2]]), tensor([2]), False, 1.0, *units, tensor(0.5))
        following = tensor([[[[99.0, 0, 0], [0, 0, 99]]]])
        outputs = loss.Outputs(0 * following, following, following)
        outcome = tensor([-1.0]), tensor([0.5]), tensor([3.0]), tensor([False])
        found = backend.categorical_loss(
            head, outputs, loss.Rows(tensor([[0]]), None, None, *outcome)
        )
        assert float(found.loss) == pytest.approx(3 * math.log(3))
        assert found.gradient.flatten().tolist() == pytest.approx([-0.5, -0.5, 1, 0, 0, 0])
        assert found.points.flatten().tolist() == [-0.5, 0, 0.5]
        assert (float(found.td_errors), float(found.surprises)) == pytest.approx((0.5, 1))
        outputs.target[0, 0, 1, 0] = math.nan
        found = backend.categorical_loss(
            head, outputs, loss.Rows(tensor([[0]]), None, None, *outcome)
        )
        assert found.loss.isnan()

    @pytest.mark.parametrize(
        ("count", "sizes", "n_atoms", "options"),
        [
            (1, (1,), 2, {}),
            (2, (2, 5, 1), 32, {"with_thresholds": False, "masked": False}),
            (7, (3,), 101, {"dueling": False, "fraction": 0.9}),
            (300, (2,), 5, {"fraction": 0.0, "with_thresholds": False}),
            (8, (4, 4), 51, {"fraction": 0.5, "masked": False}),
        ],
    )
    def test_it_equals_its_definition(self, backend, count, sizes, n_atoms, options):
        check_loss(backend, count, sizes, n_atoms, **options)


class ReaderContract:
    @pytest.mark.parametrize("count", [1, 5, 700])
    def test_it_gathers_every_column_of_rows_modulo_the_capacity(self, backend, count):
        rng = np.random.default_rng(count)
        rows = rng.integers(0, 256, (37, 1052), np.uint8)
        columns = [
            Column(0, (16, 16), torch.float32),
            Column(1024, (), torch.float32),
            Column(1028, (), torch.int64),
            Column(1036, (3,), torch.bfloat16),
            Column(1042, (7,), torch.uint8),
            Column(1049, (), torch.int8),
            Column(1050, (0,), torch.float32),
        ]
        ids = rng.integers(0, 2**40, count)
        read = backend.reader(put(backend, rows, torch.uint8), columns)
        tensors = read(put(backend, ids, torch.int64))
        read(put(backend, ids + 1, torch.int64))  # must not write to the earlier result
        for column, tensor in zip(columns, tensors, strict=True):
            assert (tensor.shape, tensor.dtype) == ((count, *column.shape), column.dtype)
            if column.nbytes:
                expected = rows[ids % 37, column.offset : column.offset + column.nbytes]
                assert (
                    tensor.cpu().view(-1).view(torch.uint8).numpy().tobytes() == expected.tobytes()
                )

    @pytest.mark.parametrize("size", [31, 32, 33, 65, 256, 257])
    def test_a_column_is_read_to_its_last_byte(self, backend, size):
        rows = np.random.default_rng(0).integers(1, 256, (50, 264), np.uint8)
        read = backend.reader(put(backend, rows, torch.uint8), [Column(4, (size,), torch.uint8)])
        (found,) = read(put(backend, np.arange(50)[::-1].copy(), torch.int64))
        assert np.array_equal(found.cpu().numpy(), rows[::-1, 4 : 4 + size])

    def test_a_chain_ends_at_a_gap_of_0_or_before_a_slot_without_priority(self, backend):
        gaps = np.int32([[9, 2], [9, 0], [9, 1], [9, 3], [9, 1], [9, -1]])
        rows = put(backend, gaps.view(np.uint8), torch.uint8)
        priority = put(backend, np.float32([1, 1, 1, 1, 1, 0]), torch.float32)
        starts = put(backend, np.array([6, 1, 4, 5]), torch.int64)
        ids, real = backend.follow(rows, 4, priority, starts, 4)
        assert ids.tolist() == [[6, 8, 9, 12], [1] * 4, [4] * 4, [5] * 4]
        assert real.tolist() == [[True] * 4] + [[True, False, False, False]] * 3

    @pytest.mark.parametrize("size", [3, 20, 4_096])
    def test_frames_come_from_their_blocks_and_are_zeros_without_one(self, backend, size):
        frames = np.random.default_rng(0).integers(1, 256, (2, 3, size), np.uint8)
        first, third = (put(backend, block, torch.uint8) for block in frames)
        table = put(backend, np.array([first.data_ptr(), 0, third.data_ptr()]), torch.int64)
        numbers = put(backend, np.array([[8, 0, 7], [-1, 4, 9]]), torch.int32)
        expected = [frames[1, 2], frames[0, 0], frames[1, 1], *np.zeros((3, size))]
        np.testing.assert_array_equal(backend.frames(table, 3, size, numbers).cpu(), expected)
        assert backend.frames(table, 3, size, numbers[:0]).shape == (0, size)


class Pair:
    """A back end's sampler and the naive one, given the same calls and compared after each."""

    def __init__(self, backend, capacity, seed=0, **settings):
        self.backend, self.settings = backend, SamplerSettings(capacity, **settings)
        self.by_mass = self.settings.mass_share > 0
        self.state = SamplerState.empty(capacity, seed, backend.device, self.by_mass)
        self.sampler = backend.sampler(self.settings, self.state)
        self.naive = naive.NaiveSampler(self.settings, seed)

    def add(self, count, errors=None, held=False):
        self.sampler.add(count, None if errors is None else put(self.backend, errors), held)
        self.naive.add(count, None if errors is None else np.float32(errors), held)
        self.compare()

    def release(self, ids):
        self.sampler.release(put(self.backend, ids, torch.int64))
        self.naive.release(ids)
        self.compare()

    def update(self, ids, errors):
        self.sampler.update(put(self.backend, ids, torch.int64), put(self.backend, errors))
        self.naive.update(ids, np.float32(errors))
        self.compare()

    def rank(self, count):
        self.sampler.rank(count)
        self.naive.rank(count)
        self.compare()

    def step(self, count):
        self.sampler.step(count)
        self.naive.step(count)

    def sample(self, size, top=0):
        ids, weights, is_top = self.sampler.sample(size, top)
        assert (ids.dtype, weights.dtype, is_top.dtype) == (torch.int64, torch.float32, torch.bool)
        expected_ids, expected, expected_top = self.naive.sample(size, top)
        assert ids.tolist() == expected_ids
        assert is_top.tolist() == expected_top
        np.testing.assert_allclose(weights.cpu(), expected, rtol=1e-4)
        effective = float(self.state.gauges[Gauge.EFFECTIVE_SIZE])
        assert effective == pytest.approx(expected.sum() ** 2 / (expected**2).sum(), rel=1e-4)
        self.compare()
        return expected_ids

    def rebind(self):
        """Carry on with a sampler that has seen nothing but the state."""
        saved = self.state
        self.state = SamplerState.empty(
            self.settings.capacity, 0, self.backend.device, self.by_mass
        )
        self.sampler = self.backend.sampler(self.settings, self.state)
        for name, tensor in self.state.tensors().items():
            tensor.copy_(getattr(saved, name))
        self.sampler.rebuild()
        self.compare()

    def compare(self):
        model, capacity = self.naive, self.settings.capacity
        state = {name: tensor.cpu().numpy() for name, tensor in self.state.tensors().items()}
        np.testing.assert_array_equal(state["priority"][:capacity], model.priority)
        np.testing.assert_allclose(state["mass"][:capacity], model.mass, rtol=1e-5)
        model.mass[:] = state["mass"][:capacity]  # so that rounding cannot move a later draw
        totals = [model.mass.sum(), model.live().sum()]
        np.testing.assert_allclose(self.sampler.totals().cpu(), totals, rtol=1e-12)

        counters = {counter.name: state["counters"][counter] for counter in Counter}
        expected = {name: model.counts[name] for name in list(counters)[Counter.SAMPLES :]}
        expected |= {"HEAD": model.head, "DRAWABLE": model.drawable, "ADDED": model.added}
        expected |= {"COOLING": len(model.window.slots), "RANKED": len(model.ranking)}
        expected |= {"FRONTIER": model.frontier}
        assert {name: counters[name] for name in expected} == expected

        words = np.where(state["cooling"] >> 16 == counters["WINDOW"], state["cooling"], 0)
        assert set(np.flatnonzero(words[:, None] >> np.arange(16) & 1)) == model.window.slots
        assert state["ranking"][: counters["RANKED"]].tolist() == model.ranking
        ranked = np.flatnonzero(state["place"] != UNRANKED)
        assert dict(zip(ranked, state["place"][ranked], strict=True)) == model.place


PLAIN = {"cooldown": 0, "alpha": 1.0, "min_priority": 0.0}
MODES = {
    "plain": ({"cooldown": 0}, 0),
    "plain, by buffer": ({"cooldown": 0, "normalize_by_buffer": True}, 0),
    "top-K only": ({"cooldown": 0}, 0.25),
    "no repeats": ({"cooldown": 1, "max_priority": 5.0}, 0.25),
    "window": ({"cooldown": 3}, 0),
    "window, top-K": ({"cooldown": 3}, 0.25),
    "window, by buffer": ({"cooldown": 3, "normalize_by_buffer": True, "alpha": 1.0}, 0.25),
    "share": ({"window_share": 0.3}, 0.25),
    "all top": ({"cooldown": 2, "alpha": 0.0}, 1),
    "rank": ({"cooldown": 3, "by_rank": True}, 0.25),
    "mass": ({"mass_share": 0.05}, 0.25),
    "mass, by buffer": ({"mass_share": 0.7, "normalize_by_buffer": True, "cooldown": 4}, 0),
    "mass, share, rank": ({"mass_share": 0.9, "window_share": 0.5, "by_rank": True}, 0.25),
}


class SamplerContract:
    @pytest.mark.parametrize("mode", MODES)
    @pytest.mark.parametrize(("capacity", "size"), [(3, 2), (45, 8), (4500, 600)])
    def test_any_sequence_of_calls_matches_the_naive_model(self, backend, mode, capacity, size):
        settings, share = MODES[mode]
        rng = np.random.default_rng(capacity)
        pair = Pair(backend, capacity, seed=2**62 + 5, beta_annealing_steps=20, **settings)
        pair.add(size // 2, rng.lognormal(0, 2, size // 2))  # fewer than a batch
        for turn in range(12):
            if turn % 5 == 0:
                pair.rank(capacity if pair.settings.by_rank else min(capacity, size + turn))
            ids = pair.sample(size, int(share * size))
            ids += rng.integers(-2, pair.naive.head + 2, size // 2).tolist()
            errors = rng.lognormal(0, 2, len(ids)) * rng.choice([-1, 1], len(ids))
            pair.update(ids, np.where(rng.random(len(ids)) < 0.05, np.nan, errors))
            pair.step(3)

            count = int(rng.integers(1, capacity // 2 + 1))
            errors = np.where(rng.random(count) < 0.05, np.inf, rng.lognormal(0, 2, count))
            pair.add(count, errors if turn % 3 == 0 else None, held=turn % 3 == 2)
            if turn % 3 == 2:
                pair.release((pair.naive.head - 1 - rng.permutation(count)[::2]).tolist())
            if turn == 6:
                pair.rebind()

    @pytest.mark.parametrize("mass_share", [0.05, 0.5])
    def test_windows_by_mass_match_the_naive_model_as_batches_change_size(
        self, backend, mass_share
    ):
        rng = np.random.default_rng(0)
        pair = Pair(backend, 2_000, mass_share=mass_share)
        pair.add(2_000, rng.lognormal(0, 1, 2_000))
        pair.rank(1_500)
        for size in (*[20] * 12, 1_100, 600, 520, 20, 1_990, 20, 2_001, 20, 20):
            ids = pair.sample(size, size // 5)
            pair.update(ids, rng.lognormal(1, 1, size))
            pair.add(7, held=size == 600)

    def test_a_huge_priority_leaves_no_trace_in_the_total(self, backend):
        pair = Pair(backend, 300, **PLAIN)
        pair.add(4, [0.001] * 4)
        pair.update([3], [1e8])
        pair.update([3], [0.001])
        assert float(pair.sampler.totals()[0]) == pytest.approx(0.004, rel=1e-6)

    @pytest.mark.parametrize("bits", [0, 2**64 - 1])
    @pytest.mark.parametrize("cooldown", [0, 1])
    def test_draws_at_zero_and_at_the_total_find_a_filled_slot(self, backend, bits, cooldown):
        # The seed makes the first draw's uniform 0, or the last one's so near 1 that it rounds up.
        size = 3 if cooldown else 32
        row = 0 if bits == 0 else size - 1
        seed, batch = _seed_that_draws(bits, row)
        pair = Pair(backend, 8, seed=seed, **(PLAIN | {"cooldown": cooldown}))
        pair.state.counters[Counter.BATCHES] = pair.naive.batches = batch
        assert naive.uniform(seed, batch, 0, row) == (bits >> 11) * 2.0**-53
        pair.add(2, held=True)
        pair.add(3, [0.1, 0.1, 0.1])
        assert pair.sample(size)[row] == (2 if bits == 0 else 4)

    def test_each_stratum_of_unit_mass_draws_once(self, backend):
        pair = Pair(backend, 3, **PLAIN)
        pair.add(3, [10, 5, 2])
        assert np.bincount(pair.sample(17)).tolist() == [10, 5, 2]

    @pytest.mark.parametrize("capacity", [1, 3, 33, 256, 257, 1025])
    def test_every_item_can_be_drawn(self, backend, capacity):
        pair = Pair(backend, capacity, **PLAIN)
        pair.add(capacity)
        assert pair.sample(capacity) == list(range(capacity))

    def test_a_new_item_gets_the_highest_priority_now_and_its_power_once(self, backend):
        pair = Pair(backend, 300, alpha=0.5, min_priority=0.0)
        pair.add(2, [1e6, 16])
        pair.update([0], [0.1])
        pair.add(1)
        assert float(pair.state.priority[2]) == 16
        assert float(pair.state.mass[2]) == pytest.approx(4)

    def test_the_last_finite_error_of_a_repeated_id_wins(self, backend):
        pair = Pair(backend, 10, **PLAIN)
        pair.add(10)
        pair.update([3] * 2000 + [3], [*range(2000, 0, -1), math.nan])
        assert float(pair.state.priority[3]) == 1

    def test_ids_far_out_of_range_are_stale(self, backend):
        pair = Pair(backend, 10)
        pair.add(10)
        pair.update([-2, 10, 2**32, 2**63 - 1, -(2**63)], [5] * 5)
        assert int(pair.state.counters[Counter.STALE]) == 5

    def test_a_sequences_padding_is_neither_updated_nor_stale(self, backend):
        pair = Pair(backend, 10)
        pair.add(10)
        pair.update([3, PADDING, PADDING], [5] * 3)
        assert [int(pair.state.counters[each]) for each in (Counter.UPDATES, Counter.STALE)] == [
            1,
            0,
        ]

    def test_a_batch_is_distinct_even_if_each_item_dwarfs_the_next(self, backend):
        pair = Pair(backend, 40, **(PLAIN | {"cooldown": 1}))
        pair.add(40, np.logspace(-36, 36, 40))
        assert sorted(pair.sample(40)) == list(range(40))

    @pytest.mark.parametrize("count", [1, 17, 300, 9000])
    def test_the_ranking_breaks_ties_by_slot(self, backend, count):
        pair = Pair(backend, 9000)
        pair.add(8000, np.random.default_rng(0).integers(0, 40, 8000))
        pair.rank(count)
        assert int(pair.state.counters[Counter.RANKED]) == min(count, 8000)


def _unmix(z):
    for shift, factor in ((31, 0x94D049BB133111EB), (27, 0xBF58476D1CE4E5B9), (30, 1)):
        z = (z ^ z >> shift ^ z >> 2 * shift) * pow(factor, -1, 2**64) & naive.MASK
    return z


def _seed_that_draws(bits, row):
    """A seed and a batch for which the given row's random bits are `bits`."""
    key = (_unmix(bits) - naive.GOLDEN * (row + 1)) & naive.MASK
    seeds = (_unmix((_unmix(key) - naive.GOLDEN * (b + 1)) & naive.MASK) for b in range(64))
    return next((seed, batch) for batch, seed in enumerate(seeds) if seed < 2**63)
