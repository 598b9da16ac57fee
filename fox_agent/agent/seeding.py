"""Every random stream of an agent comes from its one seed, `settings.seed`."""

import numpy as np


def derived_seed(seed: int | None, purpose: str, rank: int = 0) -> int:
    """Return an independent seed for each purpose and rank.

    Offsets would not do: Gymnasium seeds env i with `seed + i`, so nearby seeds would overlap.
    """
    assert seed is not None, "an agent draws its seed when it is made"
    entropy = np.random.SeedSequence([seed, rank, *purpose.encode()])
    return int(entropy.generate_state(1)[0] >> 1)
