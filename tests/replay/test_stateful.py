"""Any order of calls on the public class agrees with the naive model, interrupted or not."""

import copy
import functools
import operator
import zlib

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from fox_agent.replay import PrioritizedReplay
from fox_agent.replay.options import SamplingOptions
from tests.kernels.naive import NaiveSampler
from tests.replay.contract import SWEEPING_ON_PURPOSE, through_a_file
from tests.replay.interrupting import interrupted, same

pytestmark = SWEEPING_ON_PURPOSE

ERRORS = st.floats(-(2.0**20), 2.0**20, width=32)
OPTIONS = st.fixed_dictionaries(
    {
        "alpha": st.sampled_from([0, 0.6, 1]),
        "cooldown": st.sampled_from([0, 1, 3, 50, "auto"]),
        "topk_fraction": st.sampled_from([0, 0.3, 1]),
        "window_share": st.sampled_from([None, 0.5]),
        "strategy": st.sampled_from(["proportional", "rank"]),
        "normalize": st.sampled_from(["batch", "buffer"]),
        "refresh_interval": st.sampled_from([1, 4]),
        "beta_annealing_steps": st.just(10),
    }
)


class Machine(RuleBasedStateMachine):
    @initialize(capacity=st.sampled_from([1, 5, 33, 300]), options=OPTIONS)
    def start(self, capacity, options):
        self.capacity, self.keywords, self.options = capacity, options, SamplingOptions(**options)
        self.replay = self.made(PrioritizedReplay(capacity, seed=3, **options))
        self.model = NaiveSampler(self.options.for_kernels(capacity), seed=3)
        self.largest = self.since_refresh = self.interval = 0

    @rule(share=st.floats(0, 1), error=st.none() | ERRORS)
    def add(self, share, error):
        count = max(1, int(share * self.capacity))
        ids = self.model.head + np.arange(count)
        errors = None if error is None else np.float32(error * np.cos(ids))
        assert self.replay.add(x=3 * ids, priorities=errors).tolist() == ids.tolist()
        self.model.add(count, errors)

    @precondition(lambda self: self.model.drawable)
    @rule(size=st.integers(1, 12), repeats=st.integers(1, 4))
    def sample(self, size, repeats):
        top = self.options.top_rows(size)
        for _ in range(repeats):
            if top or self.options.strategy == "rank":
                if size > self.largest or self.since_refresh >= self.interval:
                    self.largest = max(size, self.largest)
                    self.rank()
                self.since_refresh += 1
            ids, weights, is_top = self.draw(size, top)
            batch = self.replay.sample(size)
            assert (batch.indices.tolist(), batch.top.tolist()) == (ids, is_top)
            assert batch.data["x"].tolist() == [3 * item for item in ids]
            np.testing.assert_allclose(batch.weights, weights, rtol=1e-4)
            self.replay.step()
            self.model.step(1)

    @rule(updates=st.lists(st.tuples(st.integers(0, 40), ERRORS), max_size=12))
    def update(self, updates):
        ids, errors = [self.model.head - age for age, _ in updates], [e for _, e in updates]
        self.replay.update_priorities(ids, errors)
        self.model.update(ids, errors)

    @rule()
    def refresh(self):
        self.replay.refresh()
        if self.largest:
            self.rank()

    @rule()
    def clear(self):
        self.replay.clear()
        self.model.clear()
        self.largest = 0

    @rule()
    def save_and_load(self):
        state = through_a_file(self.replay.state_dict())
        self.replay = self.made(PrioritizedReplay(self.capacity, seed=0, **self.keywords))
        self.replay.load_state_dict(state)

    @invariant()
    def the_same_items_have_the_same_priorities(self):
        ids = np.arange(max(0, self.model.head - self.capacity), self.model.head)
        assert len(self.replay) == self.model.drawable
        expected = self.model.priority[ids % self.capacity]
        np.testing.assert_array_equal(self.replay.priorities(ids), expected)
        assert self.replay.metrics()["stale_updates"] == self.model.counts["STALE"]
        assert self.replay.metrics()["fallbacks"] == self.model.counts["FALLBACKS"]

    def made(self, replay):
        return replay

    def draw(self, size, top):
        """The first window only calibrates the weights: it is neither returned nor counted."""
        model, counts = self.model, self.model.counts.copy()
        drawn = model.sample(size, top)
        if self.options.cooldown in (3, 50) and model.window.batches and not model.last:
            while not model.last:
                drawn = model.sample(size, top)
            model.counts = counts
        return drawn

    def rank(self):
        if self.options.cooldown == "auto":
            depth, self.interval = self.options.ranking_schedule(self.model.drawable, self.largest)
        else:
            depth = max(1, self.options.cooldown) * self.largest
            self.interval = self.options.refresh_interval
        self.model.rank(self.capacity if self.options.strategy == "rank" else depth)
        self.since_refresh = 0


class Interrupting:
    """Interrupts each change, and makes it anew only if it has left no trace."""

    def __init__(self, replay, rng):
        self.replay, self.rng = replay, rng

    def __len__(self):
        return len(self.replay)

    def __getattr__(self, name):
        reads = name in ("priorities", "metrics", "state_dict")
        return getattr(self.replay, name) if reads else functools.partial(self.change, name)

    def change(self, name, *args, **kwargs):
        call = operator.methodcaller(name, *args, **kwargs)
        before, twin, answers = self.replay.state_dict(), copy.deepcopy(self.replay), []
        lines = interrupted(lambda: answers.append(call(twin)))
        interrupted(lambda: call(self.replay), self.rng.integers(1, lines + 1))
        return call(self.replay) if same(self.replay.state_dict(), before) else answers[0]


class InterruptedMachine(Machine):
    def made(self, replay):
        seed = zlib.crc32(repr((self.capacity, self.keywords)).encode())
        return Interrupting(replay, np.random.default_rng(seed))


TestMachine = Machine.TestCase
TestMachine.settings = settings(
    max_examples=80, stateful_step_count=30, deadline=None, derandomize=True, database=None
)
TestInterrupted = InterruptedMachine.TestCase
TestInterrupted.settings = settings(TestMachine.settings, max_examples=15)
