"""The interface of a back end. Its docstrings are the specification behind the contract tests.

Callers check arguments, so a back end gets contiguous tensors of the stated dtype on its own
device, without gradients and, unless stated, not empty. No call reads device memory back to the
host, and the launches of `update`, `sample` and `step` depend only on the arguments' shapes.
Upper-case names are entries of `state.counters` and `state.gauges`, and `state.py` defines
the terms. Arithmetic is in float64 unless stated; masses and weights have a relative tolerance
of 1e-5.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fox_kernels.loss import HeadSpec, Outputs, Result, Rows
from fox_kernels.state import SamplerSettings, SamplerState


class BackendUnavailableError(RuntimeError):
    """The device has no working back end. The one-line message says what to install."""


class Column(NamedTuple):
    """One field of a packed row: its first byte, and the shape and dtype of one item."""

    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Sampler(Protocol):
    """Kernels bound to one state, whose tensors only ever change in place.

    It owns trees derived from that state, of at most 3 bytes per slot with any scratch. A parent
    is always recomputed from its children. Terms:

    - The priority of an error e is `float32(clamp(min(|e| + min_priority, max_priority)))`, and
      its mass `float32(clamp(priority ** alpha))`. Both clamps are to [SMALLEST, LARGEST].
    - The default priority is the highest stored when the call begins, or
      `clamp(min(max(1, min_priority), max_priority))` if there is none.
    - With `by_rank`, the mass that `add` or `release` gives its j-th item (from 0) is instead
      `clamp((ADDED + j + 1) ** -alpha)`, and `update` leaves masses alone.
    - An id is current if `max(0, HEAD - capacity) <= id < HEAD`. Its slot is `id % capacity`.
    - The live mass of a slot is 0 while it is cooling, and its mass otherwise.
    """

    def add(self, count: int, errors: Tensor | None = None, held: bool = False) -> None:
        """Start `count <= capacity` items in the slots from HEAD on, and advance HEAD.

        Each slot stops cooling and its place becomes UNRANKED. If `held`, its priority and mass
        are 0. Otherwise its priority is that of its entry in `errors` (float32), or the default
        if there are none or the entry is not finite (which adds to NON_FINITE), and ADDED then
        grows by `count`. DRAWABLE and COOLING are kept up to date.
        """

    def release(self, ids: Tensor) -> None:
        """Give held items the default priority. `ids` (int64) are distinct, current and held.

        DRAWABLE and ADDED grow by their number.
        """

    def update(self, ids: Tensor, errors: Tensor) -> int:
        """Set priorities from `errors` (float32), for `ids` (int64) of any value.

        An entry adds to STALE if its id is not current or its slot's priority is 0, else to
        NON_FINITE if its error is, else to UPDATES. Only the last kind takes effect, and of those
        with the same id, the last. A cooling slot stays cooling. An entry whose id is PADDING
        adds to nothing.

        Returns how many were non-finite if that is known without waiting, and 0 otherwise.
        """

    def sample(self, size: int, top: int) -> tuple[Tensor, Tensor, Tensor]:
        """Draw `size` rows, up to `top <= size` of them from the ranking. Needs DRAWABLE > 0.

        Returns new tensors: current ids (int64), weights (float32), and which rows came from the
        ranking (bool). With N = DRAWABLE and T the total mass:

        1. Window, if `cooldown > 0`. It is due if `WINDOW_BATCHES >= cooldown`, or if
           `window_share > 0` and `COOLING >= window_share * N`. It is short if
           `N - COOLING < size`. FALLBACKS grows by 1 if it is short and not due, or if `N < size`.
           If it is due or short, and WINDOW_BATCHES > 0, it closes: LAST_BATCHES, LAST_SCANNED,
           LAST_DRAW_RATE and LAST_MIN_PROB take the values of WINDOW_BATCHES, SCANNED, DRAW_RATE
           and MIN_PROB, and those four become 0. Closing also frees every slot: CURSOR and COOLING
           become 0, and WINDOW grows by 1.
        2. The batch is plain if `N < size`, or if `cooldown == 0` and `top == 0`. A plain batch is
           round 0 of step 4 with repeats kept and nothing cooled. Each row's probability is its
           mass. Go to step 6.
        3. Top rows. Scan `ranking[CURSOR:RANKED]` for the first `top` positions i whose slot has
           `place == i` and is not cooling. They are the first rows, in that order, and start
           cooling. CURSOR and SCANNED become one past the last of them, or RANKED if too few were
           found. If `top == 0`, neither changes.
        4. Draws, in rounds r = 0, 1, ... until the batch is full. With m rows missing and L the
           total live mass, DRAW_RATE grows by `m * T / L`, and draw j < m takes the slot whose
           interval `[before, before + live mass)` holds `(j + uniform(r, j)) / m * L`. Rounding
           must never yield a slot without live mass: take the nearest that has some. If
           `cooldown == 0`, every draw is kept and none cools. Otherwise a draw that equals the one
           before it is dropped (slots never fall within a round), and the rest are appended in
           order and start cooling. Each round keeps at least one; two or three rounds are usual.
        5. Inclusion probabilities. A top row's is 1. For another, with `x = P * mass / T`:
           - `cooldown == 0`: x, with P = DRAW_RATE.
           - `cooldown == 1`: `min(1, x)`, with P = DRAW_RATE.
           - Otherwise 1 if `place < R`, since the scan would have reached it anyway, and else
             `1 - (1 - min(1, x / W)) ** W`. This is `1 - exp(-x)` for draws that are stratified
             within each of W batches. W, P and R are LAST_BATCHES, LAST_DRAW_RATE and LAST_SCANNED.
             If LAST_BATCHES is 0 they are estimated: `W = min(cooldown, N // size)`, and at most
             `ceil(window_share * N / size)` if that is on; `R = top * W`;
             `P = -N * log(1 - min(W * size / N, 0.999))`. Probabilities are at least SMALLEST, and
             a P of 0 (a window of top rows only) counts as 1.
        6. Weights are `max(SMALLEST, min(1, reference / probability) ** beta)`, with beta from
           `settings.beta_at(STEPS)`. Unless the batch is plain, MIN_PROB first becomes the smallest
           probability of this window's batches. The reference is:
           - with `normalize_by_buffer`, the probability of an unranked slot with the smallest mass
             above 0 in the buffer (at most 1 unless the batch is plain);
           - else, for a plain batch, its smallest probability;
           - else LAST_MIN_PROB if `cooldown > 1` and LAST_BATCHES > 0, and MIN_PROB otherwise.
        7. EFFECTIVE_SIZE is set, BATCHES grows by 1 and SAMPLES by `size`. Unless the batch is
           plain, WINDOW_BATCHES grows by 1, and if `cooldown == 0` the window closes as in step 1.

        With `mass_share > 0`, a window ends by mass and consecutive batches are disjoint. These
        steps then differ:

        1. The carried slots are those of `previous` that are cooling. The batch fits if N less
           their number is at least `size`, and FALLBACKS grows by 1 if it does not. The window is
           over if `WINDOW_BATCHES > 1` and it is due, or short, or the total live mass is at most
           `(1 - mass_share) * T`. If it is over or `WINDOW_BATCHES == 1`, every slot is freed,
           PREVIOUS becomes 0, and the carried slots start cooling again if the batch fits. The
           window closes with that if it is over or the batch does not fit. So one window's last
           batch is excluded from the next one's first, and from no other. DRAW_RATE and MIN_PROB
           always become 0.
        3. A position before FRONTIER is passed over unless its slot's priority is now above the
           threshold: the highest priority now in `ranking[FRONTIER:RANKED][:LOOKAHEAD]`, or 0 if
           `RANKED - FRONTIER < top + COOLING`. FRONTIER then rises to CURSOR. Short windows would
           otherwise take the same rows until the next ranking, long after they were learned.
        5. With B = WINDOW_BATCHES + 1, W is 1 if `N < 2 * size`, and else the largest of 2, B and
           LAST_BATCHES. If that is 0, `ceil(mass_share * B / (1 - L / T))` is used, with L the live
           mass left, up to the estimate above. One batch hits a live slot with the probability
           `q = min(1, x)`, where P = DRAW_RATE. A row's probability c is q if W is 1, and otherwise
           `1 - (1 - q) ** (W - 1) * (1 - q + q * b)`, where `b = q * (1 - q) ** (W - 2) / (1 + q)`
           is about its probability of being carried. It is 1 instead if the scan would still
           reach it: `CURSOR <= place < RANKED` and `(place - CURSOR) * (1 - c) < top * (W - B)`.
        6. LAST_MIN_PROB is not used, so MIN_PROB, the batch's own smallest probability, takes its
           place.
        7. Unless the batch is plain, its slots become `previous`, and PREVIOUS becomes `size`.

        Random numbers, in wrapping uint64 arithmetic with G = 0x9E3779B97F4A7C15:

            mix(z):  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9
                     z = (z ^ z >> 27) * 0x94D049BB133111EB
                     return z ^ z >> 31
            key = mix(mix(SEED) + G * (BATCHES + 1))
            uniform(r, j) = (mix(key + G * ((r << 32) + j + 1)) >> 11) * 2 ** -53
        """

    def rank(self, count: int) -> None:
        """Rank the `count <= capacity` highest priorities; equal ones by rising slot.

        RANKED becomes `min(count, DRAWABLE)`, and CURSOR, FRONTIER and ADDED 0. `ranking` and
        `place` are set for those slots, and every other place is UNRANKED. With `by_rank`, `count`
        is the capacity and each ranked slot's mass becomes `clamp((place + 1) ** -alpha)`. It may
        take O(capacity), and is never captured in a graph.
        """

    def step(self, count: int) -> None:
        """Add `count` to STEPS."""

    def rebuild(self) -> None:
        """Recompute the trees, after the caller has written to the state. O(capacity)."""

    def totals(self) -> Tensor:
        """Return the trees' total mass and total live mass, float64 (2,), for tests."""


class Backend(Protocol):
    """The kernels for one device."""

    name: str
    device: torch.device

    def sort(self, values: Tensor) -> Tensor:
        """Return an ascending copy of a float32 vector: -0.0 before 0.0, and every NaN last."""

    def sort_by_key(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return both vectors by ascending float32 key, NaN last. `values` has any dtype.

        The sort is stable: ties keep their order. -0.0 ties with 0.0, and a NaN with any other.
        """

    def project(self, atoms: Tensor, targets: Tensor, probs: Tensor) -> Tensor:
        """Split each `probs[b, d, m]` between the two `atoms[d]` around `targets[b, d, m]`.

        All float32: atoms (D, N >= 2), strictly increasing; targets and probs (B, D, M), in any
        order; the result (B, D, N). A target is clamped to the support and split linearly, which
        keeps the mean. A NaN target makes its row hold a NaN, and never an index out of range.
        """

    def categorical_loss(self, head: HeadSpec, outputs: Outputs, rows: Rows) -> Result:
        """Return the result of `fox_kernels.loss.categorical_loss`, up to float32 rounding."""

    def sampler(self, settings: SamplerSettings, state: SamplerState) -> Sampler:
        """Bind to an empty state. After filling the state by other means, call `rebuild`."""

    def reader(self, rows: Tensor, columns: Sequence[Column]) -> Callable[[Tensor], list[Tensor]]:
        """Bind a gather to `rows`, uint8 (capacity, width), where the width is a multiple of 4.

        The result maps B ids (int64, not negative) to one new contiguous (B, *shape) tensor per
        column, read from rows `id % capacity`. A column whose size is a multiple of 4 bytes starts
        on one; no other alignment is promised. A column may have no bytes, and B may be 0.
        """

    def follow(
        self, rows: Tensor, offset: int, priority: Tensor, ids: Tensor, length: int
    ) -> tuple[Tensor, Tensor]:
        """Return the (B, length) chains of ids that start at `ids`, and a mask of real steps.

        `rows` are as for `reader`, each with an int32 gap at `offset`, a multiple of 4. After id
        i comes `i + gap`, if the gap and that slot's `priority` (float32) are both above 0.
        Otherwise the chain has ended, and repeats i in steps that are not real.
        """

    def frames(self, blocks: Tensor, per_block: int, size: int, numbers: Tensor) -> Tensor:
        """Return the frames with these `numbers` (int32, any shape), as uint8 (count, size).

        `blocks` (int64) holds the addresses of uint8 (per_block, size) tensors, and frame n is row
        `n % per_block` of block `n // per_block`. It is zeros if there is no such block, or if the
        block's address is 0. There may be no numbers.
        """
