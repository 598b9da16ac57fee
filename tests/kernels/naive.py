"""The back-end interface in slow, plain float64: no tree, no stamps, no vectors."""

import math
from collections import Counter as Tally

import numpy as np

from fox_kernels.state import LARGEST, LOOKAHEAD, SMALLEST

GOLDEN, MASK = 0x9E3779B97F4A7C15, 2**64 - 1


def mix(z):
    z &= MASK
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 & MASK
    z = (z ^ z >> 27) * 0x94D049BB133111EB & MASK
    return z ^ z >> 31


def uniform(seed, batch, turn, j):
    key = mix(mix(seed) + GOLDEN * (batch + 1))
    return (mix(key + GOLDEN * ((turn << 32) + j + 1)) >> 11) * 2.0**-53


def stored(value):
    return float(np.float32(min(max(value, SMALLEST), LARGEST)))


def project(atoms, targets, probs):
    """Each atom's share is a hat function of the target."""
    out = np.zeros((len(targets), *atoms.shape))
    for branch, support in enumerate(atoms.astype(np.float64)):
        for atom, hat in enumerate(np.eye(len(support))):
            shares = np.interp(targets[:, branch].astype(np.float64), support, hat)
            out[:, branch, atom] = (shares * probs[:, branch]).sum(axis=1)
    return out


class Window:
    def __init__(self):
        self.slots = set()
        self.batches = self.scanned = 0
        self.draw_rate, self.min_prob = 0.0, math.inf


class NaiveSampler:
    def __init__(self, settings, seed):
        self.settings, self.seed = settings, seed
        self.priority, self.mass = np.zeros(settings.capacity), np.zeros(settings.capacity)
        self.head = self.batches = self.steps = 0
        self.clear()

    def clear(self):
        self.priority[:] = self.mass[:] = 0
        self.window, self.last = Window(), None
        self.ranking, self.place = [], {}
        self.previous = set()
        self.cursor = self.frontier = self.added = 0
        self.counts = Tally()

    @property
    def drawable(self):
        return int(np.count_nonzero(self.priority))

    def live(self):
        live = self.mass.copy()
        live[list(self.window.slots)] = 0
        return live

    def add(self, count, errors=None, held=False):
        default = self._default()
        for j in range(count):
            slot = self.head % self.settings.capacity
            self.head += 1
            self.window.slots.discard(slot)
            self.previous.discard(slot)
            self.place.pop(slot, None)
            if held:
                self.priority[slot] = self.mass[slot] = 0
            elif errors is not None and math.isfinite(errors[j]):
                self._assign_masses(slot, self._priority_of(errors[j]))
            else:
                self.counts["NON_FINITE"] += errors is not None
                self._assign_masses(slot, default)

    def release(self, ids):
        default = self._default()
        for item in ids:
            self._assign_masses(item % self.settings.capacity, default)

    def update(self, ids, errors):
        capacity = self.settings.capacity
        for item, error in zip(ids, errors, strict=True):
            slot = item % capacity
            if not max(0, self.head - capacity) <= item < self.head or not self.priority[slot]:
                self.counts["STALE"] += item != -1
            elif not math.isfinite(error):
                self.counts["NON_FINITE"] += 1
            else:
                self.counts["UPDATES"] += 1
                self.priority[slot] = self._priority_of(error)
                if not self.settings.by_rank:
                    self.mass[slot] = stored(self.priority[slot] ** self.settings.alpha)

    def rank(self, count):
        order = np.argsort(-self.priority, kind="stable")
        self.ranking = order[: min(count, self.drawable)].tolist()
        self.place = {slot: i for i, slot in enumerate(self.ranking)}
        self.cursor = self.frontier = self.added = 0
        if self.settings.by_rank:
            for slot, i in self.place.items():
                self.mass[slot] = stored((i + 1.0) ** -self.settings.alpha)

    def step(self, count):
        self.steps += count

    def sample(self, size, top):
        cooldown, items = self.settings.cooldown, self.drawable
        by_mass = self.settings.mass_share > 0
        if by_mass:
            self._update_window_by_mass(size)
        elif cooldown:
            share, cooling = self.settings.window_share, len(self.window.slots)
            due = self.window.batches >= cooldown or (share > 0 and cooling >= share * items)
            short = items - cooling < size
            self.counts["FALLBACKS"] += (short and not due) or items < size
            if (due or short) and self.window.batches:
                self._close()

        lowest = self.mass[self.mass > 0].min()
        if items < size or not (cooldown or top):
            slots, taken = self._draw(size, 0), 0
            probs = self.mass[slots]
            reference = lowest if self.settings.normalize_by_buffer else probs.min()
        else:
            slots = self._take_top(top)
            taken = len(slots)
            self._fill(slots, size)
            prob = (self._prob_by_mass if by_mass else self._prob_in_window)(size, top)
            probs = [prob(self.mass[s], self.place.get(s, math.inf)) for s in slots[taken:]]
            probs, self.previous = np.array([1.0] * taken + probs), set(slots)
            self.window.min_prob = min(self.window.min_prob, probs.min())
            has_previous = cooldown > 1 and self.last and not by_mass
            reference = (self.last if has_previous else self.window).min_prob
            if self.settings.normalize_by_buffer:
                reference = min(1.0, prob(lowest, math.inf))
            self.window.batches += 1
            if not cooldown:
                self._close()

        weights = np.minimum(1, reference / probs) ** self.settings.beta_at(self.steps)
        self.batches += 1
        self.counts["SAMPLES"] += size
        ids = [self.head - 1 - (self.head - 1 - slot) % self.settings.capacity for slot in slots]
        return ids, np.maximum(weights, SMALLEST), [i < taken for i in range(size)]

    def _default(self):
        settings = self.settings
        first = min(max(1, settings.min_priority), settings.max_priority)
        return self.priority.max() or stored(first)

    def _priority_of(self, error):
        settings = self.settings
        return stored(min(abs(float(error)) + settings.min_priority, settings.max_priority))

    def _assign_masses(self, slot, priority):
        self.added += 1
        self.priority[slot] = priority
        base = 1 / self.added if self.settings.by_rank else priority
        self.mass[slot] = stored(base**self.settings.alpha)

    def _close(self):
        self.window, self.last, self.cursor = Window(), self.window, 0

    def _update_window_by_mass(self, size):
        settings, items, window = self.settings, self.drawable, self.window
        fits = items - len(self.previous) >= size
        self.counts["FALLBACKS"] += not fits
        over = window.batches > 1 and (
            window.batches >= settings.cooldown
            or 0 < settings.window_share * items <= len(window.slots)
            or items - len(window.slots) < size
            or self.live().sum() <= (1 - settings.mass_share) * self.mass.sum()
        )
        if over or window.batches == 1:
            if over or not fits:
                self._close()
            self.window.slots = self.previous if fits else set()
            self.previous, self.cursor = set(), 0
        self.window.draw_rate, self.window.min_prob = 0.0, math.inf

    def _take_top(self, top):
        slots, unseen = [], self.ranking[self.frontier :]
        enough = top and len(unseen) >= top + len(self.window.slots)
        threshold = self.priority[unseen[:LOOKAHEAD]].max() if enough else 0
        while len(slots) < top and self.cursor < len(self.ranking):
            slot = self.ranking[self.cursor]
            fallen = self.cursor < self.frontier and self.priority[slot] <= threshold
            self.cursor += 1
            if slot in self.place and slot not in self.window.slots and not fallen:
                slots.append(slot)
        if self.settings.mass_share:
            self.frontier = max(self.frontier, self.cursor)
        if top:
            self.window.scanned = self.cursor
        self.window.slots.update(slots)
        return slots

    def _draw(self, count, turn):
        live = self.live()
        filled = np.flatnonzero(live)
        ends = np.cumsum(live[filled])
        strata = [(j + uniform(self.seed, self.batches, turn, j)) / count for j in range(count)]
        found = np.searchsorted(ends, np.array(strata) * ends[-1], side="right")
        return filled[np.minimum(found, len(filled) - 1)].tolist()

    def _fill(self, slots, size):
        turn = 0
        while missing := size - len(slots):
            self.window.draw_rate += missing * self.mass.sum() / self.live().sum()
            drawn = self._draw(missing, turn)
            if self.settings.cooldown:
                drawn = sorted(set(drawn))
                self.window.slots.update(drawn)
            slots += drawn
            turn += 1

    def _prob_in_window(self, size, top):
        settings, items = self.settings, self.drawable
        if settings.cooldown <= 1:
            batches, draw_rate, scanned = settings.cooldown, self.window.draw_rate, 0
        elif self.last:
            batches, draw_rate, scanned = self.last.batches, self.last.draw_rate, self.last.scanned
        else:
            batches = min(settings.cooldown, items // size)
            if settings.window_share:
                batches = min(batches, math.ceil(settings.window_share * items / size))
            draw_rate = -items * math.log(1 - min(batches * size / items, 0.999))
            scanned = top * batches
        rate = (draw_rate or 1) / self.mass.sum()

        def prob(mass, place):
            if place < scanned:
                return 1.0
            if batches == 0:
                return max(rate * mass, SMALLEST)
            if rate * mass >= batches:
                return 1.0
            return max(-math.expm1(batches * math.log1p(-rate * mass / batches)), SMALLEST)

        return prob

    def _prob_by_mass(self, size, top):
        settings, items, done = self.settings, self.drawable, self.window.batches + 1
        if self.last:
            batches = self.last.batches
        else:
            limits = [settings.cooldown, items // size, (settings.window_share or 1) * items / size]
            drawn = max(1 - self.live().sum() / self.mass.sum(), SMALLEST)
            batches = math.ceil(min(settings.mass_share * done / drawn, *limits))
        batches = max(batches, done, 2) if items >= 2 * size else 1
        rate = (self.window.draw_rate or 1) / self.mass.sum()

        def prob(mass, place):
            hit = found = min(1.0, rate * mass)
            if batches > 1 and hit < 1:
                carried = hit * (1 - hit) ** (batches - 2) / (1 + hit)
                hits = [hit * (1 - carried)] + [hit] * (batches - 1)
                found = -math.expm1(sum(math.log1p(-each) for each in hits))
            ahead = self.cursor <= place < len(self.ranking)
            if ahead and (place - self.cursor) * (1 - found) < top * (batches - done):
                return 1.0
            return max(found, SMALLEST)

        return prob
