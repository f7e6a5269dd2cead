"""The difference in H between two settings, paired on the images that both were scored on."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gzsl.io.parquet import read_parquet
from gzsl.metrics.accuracy import compute_class_weights, compute_harmonic_mean
from gzsl.report.experiments import PREDICTIONS, Experiment

_BOOTSTRAP_DRAW_COUNT = 1000


@dataclass(frozen=True)
class Difference:
    """A difference in H, in percentage points, with its 95% interval."""

    value: float
    low: float
    high: float

    def shift_to(self, value: float) -> Difference:
        """Return `value` with this interval shifted by the same amount, within [-100, 100]."""
        low = value - max(self.value - self.low, 0)
        high = value + max(self.high - self.value, 0)
        return Difference(value, max(low, -100), min(high, 100))


class _Outcomes(NamedTuple):
    """The columns of a predictions or folds file, each `(rows,)`."""

    labels: np.ndarray
    unseen: np.ndarray
    correct: np.ndarray


def compute_paired_difference(
    runs: Sequence[Experiment], reference_runs: Sequence[Experiment], file: str
) -> Difference | None:
    """Return the mean H of `runs` minus that of `reference_runs`; `file` is PREDICTIONS or FOLDS.

    The interval is a Bayesian bootstrap over seeds and images. For FOLDS it is also over classes,
    since held-out classes are only a sample in place of the unseen ones. Return None if the two
    sets of splits differ, or if a file is missing or has different rows.
    """
    splits = {run.split for run in runs}
    if not splits or splits != {run.split for run in reference_runs}:
        return None
    rng = np.random.default_rng(0)
    h_sums = np.zeros((1 + _BOOTSTRAP_DRAW_COUNT, 2))
    for split in sorted(splits):
        paths, reference_paths = (
            [run.files.get(file, Path()) for run in group if run.split == split]
            for group in (runs, reference_runs)
        )
        if not all(path.is_file() for path in paths + reference_paths):
            return None
        outcomes = [_read_outcomes(path) for path in paths + reference_paths]
        # A run with a tuned backbone has only the first fold.
        row_count = min(len(outcome.labels) for outcome in outcomes)
        labels = outcomes[0].labels[:row_count]
        unseen = outcomes[0].unseen[:row_count]
        has_same_rows = all((outcome.labels[:row_count] == labels).all() for outcome in outcomes)
        if len(set(unseen)) < 2 or not has_same_rows:
            return None
        correct = np.stack([outcome.correct[:row_count] for outcome in outcomes]).astype(float)
        mean_h = _bootstrap_mean_h(correct, len(paths), labels, unseen, file != PREDICTIONS, rng)
        h_sums += mean_h * [len(paths), len(reference_paths)]
    value, *draws = h_sums[:, 0] / len(runs) - h_sums[:, 1] / len(reference_runs)
    return Difference(float(value), *np.percentile(draws, [2.5, 97.5]).tolist())


def _read_outcomes(path: Path) -> _Outcomes:
    table = read_parquet(path)[0]
    correct = table["right"] if "right" in table else table["label"] == table["predicted"]
    return _Outcomes(table["label"], table["unseen"], correct)


def _bootstrap_mean_h(
    correct: np.ndarray,
    first_count: int,
    labels: np.ndarray,
    unseen: np.ndarray,
    resample_classes: bool,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return the mean H of each setting, `(1 + draws, 2)`: observed, then for each bootstrap draw.

    `correct` is `(runs, rows)`, and its first `first_count` runs belong to the first setting.
    """
    classes = 2 * np.unique(labels, return_inverse=True)[1] + unseen
    base_weights = compute_class_weights(classes, unseen)
    settings = (slice(first_count), slice(first_count, None))

    def compute_mean_h(row_weights: np.ndarray, run_weights: np.ndarray) -> list[float]:
        unseen_accuracy, seen_accuracy = (
            correct @ (row_weights * mask) / (row_weights @ mask) for mask in (unseen, ~unseen)
        )
        h = 100 * compute_harmonic_mean(unseen_accuracy, seen_accuracy)
        return [float(np.average(h[runs], weights=run_weights[runs])) for runs in settings]

    means = [compute_mean_h(base_weights, np.ones(len(correct)))]
    for _ in range(_BOOTSTRAP_DRAW_COUNT):
        row_weights = base_weights * rng.exponential(size=len(base_weights))
        if resample_classes:
            row_weights *= rng.exponential(size=classes.max() + 1)[classes]
        means.append(compute_mean_h(row_weights, rng.exponential(size=len(correct))))
    return np.array(means)
