"""Steps of several envs whose observations are stacks of frames."""

import numpy as np

FRAME = (12, 12)


def stacked_steps(count, envs=3, padding="zero", axis=0, planes=1, ends=0.15, frame=FRAME):
    """(obs, next_obs, terminated, truncated), with 4 frames of `planes` planes along an axis.

    With the padding "none", an episode starts with four frames that are all new.
    """
    rng = np.random.default_rng(0)

    def draw():
        return rng.integers(0, 256, (planes, *frame), np.uint8)

    def start():
        first = draw()
        pad = {"zero": lambda: 0 * first, "repeat": lambda: first, "none": draw}[padding]
        return [pad(), pad(), pad(), first]

    def joined(stacks):
        return np.stack([np.moveaxis(np.concatenate(stack), 0, axis) for stack in stacks])

    stacks = [start() for _ in range(envs)]
    for _ in range(count):
        after = [[*stack[1:], stack[-1] if rng.random() < 0.1 else draw()] for stack in stacks]
        terminated, truncated = rng.random((2, envs)) < ends / 2
        yield joined(stacks), joined(after), terminated, truncated
        ended = terminated | truncated
        stacks = [start() if end else stack for stack, end in zip(after, ended, strict=True)]
