"""Each callback beside what one would do without it, where it helps and where it does not.

    python -m benchmarks.learning.callbacks [RobustPopArt] [AtomWarmStart] [Curriculum]

The models and their settings are the examples'. Within a seed, all arms share the data and the
first weights. Seeds 0 to 4 rewrite the tables of docs/callbacks.md; other seeds only print.
"""

import argparse
import json
import logging
import re
import runpy
import statistics
import warnings
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import torch
from sklearn.datasets import load_diabetes, load_digits
from torch import Tensor

from fox_callbacks import Curriculum

ROOT = Path(__file__).parents[2]
RESULTS, PAGE = ROOT / "benchmarks/results/callbacks.json", ROOT / "docs/callbacks.md"
SEEDS = [0, 1, 2, 3, 4]

Data = tuple[Tensor, ...]  # inputs, targets, unseen inputs, and the truth about those
Errors = dict[str, dict[str, list[float]]]  # by task, arm and seed

popart, histogram, classifier = (
    SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / f"{name}.py")))
    for name in ("robust_popart_regression", "atom_warm_start_histogram", "curriculum_classifier")
)


def split(x: Tensor, y: Tensor) -> Data:
    train, test = torch.randperm(len(x)).tensor_split([len(x) * 3 // 4])
    return x[train], y[train], x[test], y[test]


def diabetes(epochs: int) -> Data:
    x, y, unseen, truth = split(*(torch.tensor(a).float() for a in load_diabetes(return_X_y=True)))
    mean, deviation = x.mean(0), x.std(0)
    return (x - mean) / deviation, y.expand(epochs, -1), (unseen - mean) / deviation, truth


def digits(mislabelled: bool) -> Data:
    pixels, labels = load_digits(return_X_y=True)
    x, y, unseen, truth = split(torch.tensor(pixels / 16).float(), torch.tensor(labels))
    return x, classifier.mislabel(y) if mislabelled else y, unseen, truth


def rmse(model: torch.nn.Module, x: Tensor, y: Tensor) -> float:
    return (model(x) - y).square().mean().sqrt().item()


def percent_off(model: torch.nn.Module, x: Tensor, y: Tensor) -> float:
    return 100 * popart.relative_error(model(x), y)


def percent_wrong(model: torch.nn.Module, x: Tensor, y: Tensor) -> float:
    return 100 * classifier.error_rate(model, x, y)


def median_and_iqr(y: Tensor) -> tuple[Tensor, Tensor]:
    return y.quantile(0.5), y.quantile(0.75) - y.quantile(0.25)


def even_bins(y: Tensor) -> Tensor:
    return torch.linspace(y.min(), y.max(), histogram.ATOMS)


TASKS: dict[str, dict[str, tuple[Callable[[], Data], Callable[..., float]]]] = {
    "RobustPopArt": {
        "diabetes, RMSE": (partial(diabetes, popart.EPOCHS), rmse),
        "1% outliers, % off": (partial(popart.make_data, growth=1), percent_off),
        "growing 100-fold, % off": (partial(popart.make_data, 100, outliers=0), percent_off),
        "growing 10,000-fold, % off": (partial(popart.make_data, 1e4, outliers=0), percent_off),
        "outliers and shrinking 100-fold (the example), % off": (popart.make_data, percent_off),
    },
    "AtomWarmStart": {
        "diabetes, RMSE": (partial(diabetes, histogram.EPOCHS), rmse),
        "very skewed, % off": (partial(histogram.make_data, growth=1, skew=3), percent_off),
        "skewed and growing 10-fold (the example), % off": (histogram.make_data, percent_off),
    },
    "Curriculum": {
        "digits, % wrong": (partial(digits, mislabelled=False), percent_wrong),
        "digits, 30% mislabelled, % wrong": (partial(digits, mislabelled=True), percent_wrong),
        "clusters, 30% mislabelled (the example), % wrong": (classifier.make_data, percent_wrong),
    },
}
ARMS: dict[str, dict[str, Callable[[Tensor, Tensor], torch.nn.Module]]] = {
    "RobustPopArt": {
        "Standardised once": lambda x, y: popart.train(x, y, (y[0].mean(), y[0].std())),
        "Median and IQR once": lambda x, y: popart.train(x, y, median_and_iqr(y[0])),
        "Standardised with hindsight": lambda x, y: popart.train(x, y, (y.mean(), y.std())),
        "`RobustPopArt`": popart.train,
    },
    "AtomWarmStart": {
        "Even bins once": lambda x, y: histogram.train(x, y, even_bins(y[0])),
        "Quantile bins once": lambda x, y: histogram.train(x, y, histogram.quantile_bins(y[0])),
        "Quantiles with hindsight": lambda x, y: histogram.train(x, y, histogram.quantile_bins(y)),
        "`AtomWarmStart`": histogram.train,
        "`grid_share=0`": partial(histogram.train, grid_share=0),
    },
    "Curriculum": {
        "No weighting": lambda x, y: classifier.train(x, y, []),
        "None, stopped at 5 epochs": lambda x, y: classifier.train(x, y, [], epochs=5),
        "`Curriculum()`": lambda x, y: classifier.train(x, y, [Curriculum()]),
        "`end=0.1` (the example)": lambda x, y: classifier.train(x, y, [classifier.curriculum()]),
        "`end=0`": lambda x, y: classifier.train(
            x, y, [Curriculum(2, ramp_epochs=2, start=0.5, end=0)]
        ),
    },
}


def measure(callback: str, seeds: list[int]) -> Errors:
    errors: Errors = {task: {arm: [] for arm in ARMS[callback]} for task in TASKS[callback]}
    for task, (make_data, error_of) in TASKS[callback].items():
        for seed in seeds:
            torch.manual_seed(seed)
            x, y, unseen, truth = make_data()
            for arm, train in ARMS[callback].items():
                torch.manual_seed(seed)
                errors[task][arm].append(error_of(train(x, y), unseen, truth))
    return errors


def table(errors: Errors) -> str:
    arms = list(next(iter(errors.values())))
    rows = [["Task", *arms]]
    for task, by_arm in errors.items():
        cells = [
            f"{statistics.median(e):.1f} ({min(e):.1f} to {max(e):.1f})" for e in by_arm.values()
        ]
        rows.append([task, *cells])
    head, *body = ("| " + " | ".join(row) + " |\n" for row in rows)
    return head + "|---" + "|---:" * len(arms) + "|\n" + "".join(body)


def publish(callback: str, errors: Errors) -> None:
    stored = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    versions = {name: version(name) for name in ("torch", "scikit-learn")}
    stored[callback] = {"versions": versions, "seeds": SEEDS, "errors": errors}
    RESULTS.write_text(json.dumps(stored, indent=1) + "\n")
    marked = rf"(<!-- benchmarks/learning/callbacks.py {callback} -->\n\n)(?:\|.*\n)*"
    page, found = re.subn(marked, lambda match: match[1] + table(errors), PAGE.read_text())
    if not found:
        raise SystemExit(
            f"{PAGE} has no line <!-- benchmarks/learning/callbacks.py {callback} -->."
        )
    PAGE.write_text(page)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("callbacks", nargs="*", default=list(TASKS), help=", ".join(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    arguments = parser.parse_args()
    if unknown := set(arguments.callbacks) - set(TASKS):
        parser.error(f"Choose from {', '.join(TASKS)}, not {', '.join(sorted(unknown))}.")
    torch.set_num_threads(1)
    for package in (
        "pytorch_lightning",
        "lightning.pytorch",
        "lightning_fabric",
        "lightning.fabric",
    ):
        logging.getLogger(f"{package}.utilities.rank_zero").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="pytorch_lightning")
    for callback in arguments.callbacks:
        errors = measure(callback, arguments.seeds)
        print(table(errors), flush=True)
        if arguments.seeds == SEEDS:
            publish(callback, errors)


if __name__ == "__main__":
    main()
