"""How often does `compare` tell two equal agents apart, and does its interval cover the truth?

python -m benchmarks.learning.false_claims [--jobs 2] [--fresh]
"""

import numpy as np

from benchmarks.shared import harness
from fox_agent.evaluation import aggregates

TRIALS = 1_000
SHAPES = {
    "normal": lambda random, size: random.normal(size=size),
    "skewed": lambda random, size: random.lognormal(size=size),
    "two modes, 50% fail": lambda random, size: random.normal(random.random(size) > 0.5, 0.05),
    "two modes, 30% fail": lambda random, size: random.normal(random.random(size) > 0.3, 0.05),
}
DESIGNS = ((1, 3), (1, 5), (1, 10), (5, 5))  # envs and seeds


def run(job: harness.Run) -> harness.Run:
    random, draw = np.random.default_rng(0), SHAPES[job["shape"]]
    truth = aggregates.iqm(draw(random, (1, 2_000_000)))
    scores = draw(random, (TRIALS, 2, job["envs"], job["seeds"]))
    pairs = [aggregates.compare_pairs({"a": a, "b": b}, 0.95)[0] for a, b in scores]
    claims = [pair["verdict"] != aggregates.UNDECIDED for pair in pairs]
    low, high = np.transpose([aggregates.iqm_interval(first, 0.95) for first, _ in scores])
    covered = None if np.isnan(low).all() else np.mean((low <= truth) & (truth <= high))
    return job | {"claimed": np.mean(claims), "covered": covered}


def main() -> None:
    jobs = [{"shape": shape, "envs": e, "seeds": s} for shape in SHAPES for e, s in DESIGNS]
    results = harness.complete("false_claims", jobs, run, harness.parser(__doc__).parse_args())

    def cell(shape: str, envs: int, seeds: int) -> str:
        (found,) = harness.matching(results, shape=shape, envs=envs, seeds=seeds)
        covered = "withheld" if found["covered"] is None else f"{found['covered']:.1%}"
        return f"{found['claimed']:.1%}, {covered}"

    header = [f"{seeds} seeds" + f" on {envs} envs" * (envs > 1) for envs, seeds in DESIGNS]
    rows = [[shape, *(cell(shape, *design) for design in DESIGNS)] for shape in SHAPES]
    harness.publish("false-claims", ["Scores", *header], rows, "compare.md")


if __name__ == "__main__":
    main()
