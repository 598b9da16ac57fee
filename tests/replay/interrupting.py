"""Raise KeyboardInterrupt at a chosen line of the library, as Ctrl-C can."""

import contextlib
import functools
import os
import sys

import fox_agent
import fox_kernels

_FOLDERS = tuple(os.path.dirname(package.__file__) for package in (fox_agent, fox_kernels))


def interrupted(call, line=None, again=None):
    """Runs `call` as far as its `line`-th line, and returns how many it ran.

    `again` is the number of function calls after that at which a second interruption comes.
    """
    lines = calls = 0

    def trace(frame, event, _):
        nonlocal lines
        if not frame.f_code.co_filename.startswith(_FOLDERS):
            return None
        lines += event in ("line", "return")
        if lines == line:
            if again is not None:
                sys.setprofile(profile)
            raise KeyboardInterrupt
        return trace

    def profile(frame, event, _):
        nonlocal calls
        if frame.f_code.co_filename.startswith(_FOLDERS) and event in ("call", "c_return"):
            calls += 1
            if calls > again:
                raise KeyboardInterrupt

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            call()
    finally:
        sys.setprofile(None)
        sys.settrace(before)
    return lines


def same(first, second):
    """Whether two nests of containers, tensors and plain values are equal."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(same(first[k], second[k]) for k in first)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(same, first, second))
    if hasattr(first, "tolist") and hasattr(second, "tolist"):
        return first.tolist() == second.tolist()
    return first == second


def check_all_or_nothing(make, calls, look, rng):
    """An interrupted call leaves a buffer like a twin that did not make it, or made it whole."""
    buffer, twin, scout, happened = make(), make(), make(), []
    for call in calls:
        lines = interrupted(functools.partial(call, scout))
        if not any(happened[-3:]):  # a first `add` is longer than the scout's, which has had one
            lines *= 3
        again = rng.integers(12) if rng.random() < 0.3 else None
        interrupted(functools.partial(call, buffer), rng.integers(1, lines + 1), again)
        seen = look(buffer)
        happened.append(not same(seen, look(twin)))
        if happened[-1]:
            call(twin)
            assert same(seen, look(twin))
    assert 0.2 < sum(happened) / len(happened) < 0.8
