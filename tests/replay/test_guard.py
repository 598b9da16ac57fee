import functools
import multiprocessing
import signal
import threading
import warnings
from operator import methodcaller

import numpy as np
import pytest
import torch

from fox_agent.replay import PrioritizedReplay
from fox_agent.replay.transitions import TransitionReplay
from fox_kernels.cuda import driver
from tests.emulator.gpu import emulated_gpu
from tests.replay.contract import AUTO, OFF, SWEEPING_ON_PURPOSE, drawn, filled, log_normal
from tests.replay.interrupting import check_all_or_nothing

pytestmark = SWEEPING_ON_PURPOSE

OPTIONS = [AUTO, {"cooldown": 3, "strategy": "rank", "refresh_interval": 2}]


def sample_if_any(size, replay):
    return len(replay) and replay.sample(size)


def calls(make, add, rng, count=250):
    """Every kind of change, with `add` the most often."""
    other = make()
    for _ in range(9):
        add()(other)
    kinds = [
        *[add] * 6,
        *[lambda: functools.partial(sample_if_any, int(rng.integers(1, 9)))] * 3,
        lambda: methodcaller("update_priorities", np.arange(400), rng.random(400)),
        lambda: methodcaller("scale_priorities", 2.0),
        lambda: methodcaller(rng.choice(["step", "refresh", "before_replay", "clear"])),
        lambda: methodcaller("load_state_dict", other.state_dict()),
    ]
    if isinstance(other, TransitionReplay):
        kinds.append(lambda: methodcaller("cut"))
    return [kinds[rng.integers(len(kinds))]() for _ in range(count)]


def look(replay):
    state = len(replay), replay.state_dict()
    return (
        state,
        replay._sampler.head,
        replay._sampler.kernels.totals(),
        getattr(replay, "_drawable", None),
    )


@pytest.mark.parametrize("options", OPTIONS)
def test_an_interrupted_call_happens_or_does_not(options):
    def make():
        return PrioritizedReplay(20, seed=0, **options)

    def add():
        x = rng.random(rng.choice([1, 7, 45]))
        return methodcaller("add", x=x, y=-x, priorities=x if rng.random() < 0.5 else None)

    rng = np.random.default_rng(0)
    check_all_or_nothing(make, calls(make, add, rng), look, rng)


@pytest.mark.parametrize("options", OPTIONS)
def test_so_does_one_on_transitions(options):
    def make():
        return TransitionReplay(30, num_envs=3, n_steps=3, seed=0, **options)

    def add():
        obs, action, reward, after = rng.random((4, 3))
        ended, cut, idle, explored = rng.random((4, 3)) < 0.15
        step = {"o": obs}, action, reward, {"o": after}, ended, cut, ~idle, explored
        return methodcaller("add", *step)

    rng = np.random.default_rng(0)
    check_all_or_nothing(make, calls(make, add, rng), look, rng)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer's signal")
def test_priorities_stay_with_their_rows_after_real_signals():
    replay, ones = PrioritizedReplay(500, seed=0, **OFF), np.ones(64, int)
    replay.add(x=ones), replay.sample(1)

    def add_until_interrupted():
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.002)
        while True:
            replay.add(x=ones)

    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        for _ in range(40):
            with pytest.raises(KeyboardInterrupt):
                add_until_interrupted()
    finally:
        signal.signal(signal.SIGVTALRM, before)
    ids = replay.add(x=np.full(64, 7), priorities=np.full(64, 1e20))
    batch = replay.sample(64)
    assert set(batch.data["x"].tolist()) == {7}
    assert set(batch.indices.tolist()) <= set(ids.tolist())


@pytest.mark.parametrize(
    ("kernel", "call"),
    [
        ("add", methodcaller("add", x=np.arange(1_500, 2_100))),
        ("update", methodcaller("update_priorities", np.arange(600), np.ones(600))),
        ("sample_draw", methodcaller("sample", 600)),
        ("sample_keep", methodcaller("sample", 600)),
    ],
)
def test_a_gpu_is_left_sound_between_two_launches(kernel, call, monkeypatch):
    def launch(file, name, *rest):
        gpu.launch(file, name, *rest)
        if name == kernel:
            patch.undo()
            raise KeyboardInterrupt

    with emulated_gpu() as gpu:
        replay = filled(gpu.backend, 1_500, log_normal(1_500), **AUTO)
        with monkeypatch.context() as patch:
            patch.setattr(driver, "launch", launch)
            with pytest.raises(KeyboardInterrupt):
                call(replay)
        twin = PrioritizedReplay(1_500, **AUTO)
        twin.load_state_dict(replay.state_dict())  # which checks its consistency
        torch.testing.assert_close(replay._sampler.kernels.totals(), twin._sampler.kernels.totals())
        assert drawn(replay, 20) == drawn(twin, 20)


def in_a_fork(work):
    context = multiprocessing.get_context("fork")
    answers = context.SimpleQueue()
    child = context.Process(target=lambda: answers.put(work()), daemon=True)
    child.start()
    child.join(20)
    hung = child.is_alive()
    child.kill()
    assert (hung, child.exitcode) == (False, 0)
    return answers.get()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_beside_a_sampling_thread_neither_hangs_nor_loses_rows_in_silence():
    def sample():
        while not stop.is_set():
            replay.sample(2_000)

    def add():
        with warnings.catch_warnings(record=True, action="always") as caught:
            replay.add(x=[5_000]), replay.add(x=[5_001])
            drawn(replay, 2_000)
        return [str(warning.message) for warning in caught]

    replay, stop = filled(None, 5_000, **AUTO), threading.Event()
    replay.sample(2_000)
    thread = threading.Thread(target=sample)
    thread.start()
    try:
        for _ in range(4):
            (message,) = in_a_fork(add)
            assert "never reach the parent" in message
    finally:
        stop.set()
        thread.join()
    with warnings.catch_warnings(action="error"):
        assert replay.add(x=[5_000]).tolist() == [5_000]
