"""Cases at the edges of tiles, blocks and launches. They run on the emulator and on a GPU."""

import numpy as np
import pytest
import torch

from fox_kernels.cuda.crosscheck import CHECKS, Lockstep
from fox_kernels.interface import Column
from fox_kernels.state import Counter, SamplerSettings

KEY_TILE, PAIR_TILE = 8192, 4096
# In tiles: both fused levels with and without their partners, then one and two passes a level.
TILES = [1, 2, 3, 4, 5, 7, 9, 33]


def any_floats(length):
    """Every kind of bit pattern, denormals and NaNs of both signs among them, and many ties."""
    random = np.random.default_rng(length)
    bits = random.integers(2**32, size=length // 2 + 1, dtype=np.uint32)
    return torch.from_numpy(random.choice(bits, length).view(np.float32))


class AcrossBlocks:
    @pytest.mark.parametrize("name", CHECKS)
    def test_the_doctors_checks_pass(self, backend, name):
        CHECKS[name](backend)

    @pytest.mark.parametrize("short_by", [0, 1, KEY_TILE - 1])
    @pytest.mark.parametrize("tiles", TILES)
    def test_keys_are_sorted_and_keep_their_bits(self, backend, tiles, short_by):
        keys = any_floats(tiles * KEY_TILE - short_by)
        found = backend.sort(keys.to(backend.device)).cpu().numpy()
        np.testing.assert_array_equal(found, np.sort(keys.numpy()))
        assert np.array_equal(np.sort(found.view(np.int32)), np.sort(keys.numpy().view(np.int32)))

    @pytest.mark.parametrize("short_by", [0, 1, PAIR_TILE - 1])
    @pytest.mark.parametrize("tiles", TILES)
    def test_pairs_are_sorted_stably(self, backend, tiles, short_by):
        keys = any_floats(tiles * PAIR_TILE - short_by)
        positions = torch.arange(len(keys), device=backend.device)
        found, order = backend.sort_by_key(keys.to(backend.device), positions)
        expected = np.argsort(keys.numpy(), kind="stable")
        assert np.array_equal(order.cpu(), expected)
        assert torch.equal(found.cpu().view(torch.int32), keys.view(torch.int32)[expected])

    def test_a_sort_reads_a_view_that_is_not_aligned_and_leaves_it_alone(self, backend):
        whole = torch.arange(20_001.0, device=backend.device).flip(0)
        assert backend.sort(whole[1:]).tolist() == list(range(20_000))
        assert backend.sort_by_key(whole[1:], whole[:-1])[1].tolist() == list(range(1, 20_001))
        assert whole.tolist() == list(range(20_000, -1, -1))

    @pytest.mark.parametrize("count", [1, 8, 9, 17])
    def test_any_number_of_columns_is_gathered(self, backend, count):
        sizes = [(16, 32, 4, 0, 3, 1, 8)[i % 7] for i in range(count)]
        offsets = np.cumsum([0, *sizes]).tolist()
        rows = torch.randint(256, (50, -(-offsets[-1] // 16) * 16), dtype=torch.uint8)
        columns = [Column(at, (n,), torch.uint8) for at, n in zip(offsets, sizes, strict=False)]
        ids = torch.randint(1_000, (300,))
        fields = backend.reader(rows.to(backend.device), columns)(ids.to(backend.device))
        assert torch.equal(torch.cat(fields, 1).cpu(), rows[ids % 50, : offsets[-1]])

    @pytest.mark.parametrize("seed", range(24))
    def test_random_calls_give_the_cpus_draws_weights_and_state(self, backend, seed):
        random = np.random.default_rng(seed)

        def pick(*choices):
            return choices[random.integers(len(choices))]

        def errors(count):
            values = random.lognormal(0, pick(0, 1, 6), count) * random.choice([-1, 1], count)
            values[random.random(count) < 0.02] = pick(np.nan, np.inf, 0)
            return torch.from_numpy(values).float()

        capacity = pick(17, 256, 1_025, 4_097, 70_000)
        settings = SamplerSettings(
            capacity,
            alpha=pick(0.0, 0.6, 1.0),
            beta_annealing_steps=pick(0, 20),
            max_priority=pick(5.0, 1e30),
            cooldown=pick(0, 1, 3, 50),
            window_share=pick(0.0, 0.3),
            by_rank=pick(False, False, True),
            normalize_by_buffer=pick(False, True),
        )
        both, top_share = Lockstep(backend, settings, seed), pick(0, 0.2, 1)
        both.call("add", min(capacity, 5_000), errors(min(capacity, 5_000)))
        for turn in range(8):
            size = pick(1, 32, 256, 257, 512, 513, 1_500)
            if turn % 3 == 0:
                both.call("rank", capacity if settings.by_rank else pick(capacity, capacity // 4))
            ids, _, _ = both.call("sample", size, int(top_share * size))
            count, head = min(pick(1, 256, 700), capacity), int(both.state.counters[Counter.HEAD])
            if pick(True, False):
                both.call("add", count, pick(None, errors(count)))
            else:
                both.call("add", count, None, True)
                both.call("release", torch.arange(head, head + count)[::2].contiguous())
            ids = torch.cat([ids, ids[: size // 4], torch.tensor([-1, 2**62, head + count])])
            both.call("update", ids, errors(len(ids)))
            both.call("step", 3)

    def test_a_large_batch_with_nearly_all_mass_on_a_few_items_has_no_repeats(self, backend):
        both = Lockstep(backend, SamplerSettings(3_000, alpha=1.0))
        both.call("add", 3_000, 1.01 ** torch.randperm(3_000).float())
        for _ in range(2):
            assert len(both.call("sample", 1_400, 0)[0].unique()) == 1_400

    def test_a_carried_batch_may_be_larger_than_the_next_ones_launch(self, backend):
        both = Lockstep(backend, SamplerSettings(3_000, mass_share=0.05))
        both.call("add", 3_000)
        batches = [both.call("sample", size, 0)[0] for size in (2_400, 600)]
        assert len(torch.cat(batches).unique()) == 3_000

    def test_the_last_of_a_thousand_rows_with_one_id_wins(self, backend):
        both = Lockstep(backend, SamplerSettings(100, min_priority=0.0))
        both.call("add", 100)
        both.call("update", torch.full((1_000,), 7), torch.arange(2_000.0, 1_000, -1))
        assert both.state.priority[7] == 1_001
