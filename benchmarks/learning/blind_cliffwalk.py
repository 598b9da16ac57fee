"""Do priorities pay? Blind Cliffwalk (Schaul et al. 2016), with a table and batches of 32.

In each of n states one action moves on and the other ends the episode, and only the last move on
pays. Replay holds the transitions of all 2 ** n action sequences, so one item holds the reward. A
run counts the updates until the table's mean squared error is below a threshold.

    python -m benchmarks.learning.blind_cliffwalk [--first-seed 100] [--seeds 25]

The results file is written only for the default seeds. "auto" was tuned on seeds from 100 up.
"""

import argparse
import json
import statistics
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fox_agent.replay import PrioritizedReplay

RESULTS = Path(__file__).parents[1] / "results" / "blind_cliffwalk.json"
SIZES, BATCH, SEEDS, MOST_UPDATES = (10, 13), 32, 25, 200_000

PAPER, AUTO = "The paper's method", "Auto with top-K"
METHODS: dict[str, dict[str, Any]] = {
    "Uniform": {"alpha": 0, "cooldown": 0, "topk_fraction": 0},
    PAPER: {"cooldown": 0, "topk_fraction": 0},
    "Window of 50 with top-K": {"cooldown": 50},
    "Auto": {"cooldown": "auto", "topk_fraction": 0},
    AUTO: {"cooldown": "auto"},
}


@dataclass(frozen=True)
class Learning:
    """How the table learns.

    Attributes:
        spread: The standard deviation of the table's first values.
        averaged: Each cell takes one step, by the mean error of its rows in the batch. Otherwise
            every row takes a step in turn, so an item that is drawn twice counts twice.
    """

    step: float = 0.25
    threshold: float = 1e-3
    spread: float = 0.1
    weighted: bool = False
    averaged: bool = False


VARIATIONS = {
    "Importance weights": Learning(weighted=True),
    "Step 0.1": Learning(step=0.1),
    "Step 0.5": Learning(step=0.5),
    "Threshold 1e-4": Learning(threshold=1e-4),
    "Rows averaged": Learning(averaged=True),
    "Rows averaged, importance weights": Learning(averaged=True, weighted=True),
    "Rows averaged, table starts at 0": Learning(averaged=True, spread=0),
    "Table starts at 0": Learning(spread=0),
    "Table starts at 0, importance weights": Learning(spread=0, weighted=True),
    "Table starts at 0, step 0.1": Learning(spread=0, step=0.1),
}


def updates_to_converge(states: int, seed: int, options: dict[str, Any], how: Learning) -> int:
    """Cell `2 * state + 1` of the table is the move on, and `2 * state` the fall."""
    rng, gamma, cells = np.random.default_rng(seed), 1 - 1 / states, np.arange(2 * states)
    reward = (cells == cells[-1]).astype(float)
    discount = gamma * (cells % 2) * (1 - reward)
    after = np.minimum(cells + 1, cells[-2]) // 2 * 2
    truth = cells % 2 * gamma ** (states - 1 - cells // 2)
    table = rng.normal(0, how.spread, len(cells))

    items = rng.permutation(np.repeat(cells, 2 ** (states - 1 - cells // 2)))
    replay = PrioritizedReplay(len(items), seed=seed, **options)
    replay.add(cell=items)
    outcomes = list(zip(reward.tolist(), discount.tolist(), after.tolist(), strict=True))

    for update in range(1, MOST_UPDATES):
        batch = replay.sample(BATCH)
        rows = batch.data["cell"].numpy()
        steps = how.step * (batch.weights.numpy() if how.weighted else np.ones(BATCH))
        values, errors = table.tolist(), []
        for cell, step in zip(rows.tolist(), steps.tolist(), strict=True):
            paid, kept, to = outcomes[cell]
            errors.append(paid + kept * max(values[to], values[to + 1]) - values[cell])
            if not how.averaged:
                values[cell] += step * errors[-1]
        table = np.array(values)
        if how.averaged:
            counts = np.bincount(rows, minlength=len(cells))
            table += np.bincount(rows, steps * errors, len(cells)) / np.maximum(counts, 1)
        replay.update_priorities(batch.indices, np.array(errors))
        if np.mean((table - truth) ** 2) < how.threshold:
            return update
    raise RuntimeError(f"{options} did not converge in {MOST_UPDATES:,} updates.")


def measure(methods: list[str], how: Learning, seeds: range) -> dict[str, dict[int, list[int]]]:
    return {
        name: {
            states: [updates_to_converge(states, seed, METHODS[name], how) for seed in seeds]
            for states in SIZES
        }
        for name in methods
    }


def against_the_paper(runs: dict[str, dict[int, list[int]]], name: str, count: int) -> list[str]:
    """For each size, the median over the first seeds, and its ratio to the paper's method."""
    cells = []
    for states in SIZES:
        ours, papers = (statistics.median(runs[each][states][:count]) for each in (name, PAPER))
        cells.append(f"{ours:,.0f} ({ours / papers:.2f}x)")
    return cells


def show(header: list[str], rows: list[list[str]]) -> None:
    rule = "|---|" + "---:|" * (len(header) - 1)
    first, *rest = (f"| {' | '.join(row)} |" for row in [header, *rows])
    print(first, rule, *rest, "", sep="\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=SEEDS)
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", ".*sweeping the buffer")  # which this is here to show

    runs, counts = measure(list(METHODS), Learning(), seeds), (min(5, len(seeds)), len(seeds))
    show(
        ["Method", *(f"{states} states, {count} seeds" for count in counts for states in SIZES)],
        [[name, *(c for n in counts for c in against_the_paper(runs, name, n))] for name in runs],
    )
    varied = {name: measure([PAPER, AUTO], how, seeds) for name, how in VARIATIONS.items()}
    show(
        ["Variation", *(f"{states} states" for states in SIZES)],
        [[name, *against_the_paper(each, AUTO, len(seeds))] for name, each in varied.items()],
    )
    if seeds == range(SEEDS):
        RESULTS.write_text(json.dumps({"methods": runs, "variations": varied}) + "\n")


if __name__ == "__main__":
    main()
