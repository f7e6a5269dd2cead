"""Calibration: the seen-class offset and the softmax temperature, fitted on class folds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from gzsl.classifiers.gaussian import Gaussian
from gzsl.classifiers.linear import LinearHead, iter_row_slices
from gzsl.metrics.accuracy import (
    SeenUnseenMargins,
    compute_class_weights,
    compute_harmonic_mean,
    compute_metrics,
    compute_seen_unseen_curve,
)
from gzsl.model_selection.folds import Fold

_MAX_H_DECREASE = 1.0  # points of H that `adjust_offset` may cost on the classifier's folds
# The search bracket on each side of the scores' standard deviation, in natural logarithms.
_LOG_TEMPERATURE_RADIUS = 7
_OFFSET_GRID_SIZE = 512
_SMOOTHING_BANDWIDTH = 0.1  # in standard deviations of the margin
_EPSILON = 1e-9


@dataclass(frozen=True)
class FoldClassifier:
    """The head that was fitted on a fold, with the fold's held-out rows."""

    head: LinearHead
    embedded: Tensor  # (n, embedding width)
    labels: Tensor  # (n,)

    @classmethod
    def from_gaussian(cls, model: Gaussian, fold: Fold) -> FoldClassifier:
        """Return the cosine head of `model`, which was fitted on `fold.task`."""
        head = model.head(fold.task.descriptors, fold.task.unseen)
        return cls(head, model.embed(fold.features), fold.labels)

    def margins(self, offset: float = 0.0) -> SeenUnseenMargins:
        """Score the held-out rows, with `offset` added to the seen scores."""
        margins = self.head.margins(self.embedded, self.labels)
        return replace(margins, margin=margins.margin + offset)


def pool_margins(classifiers: Sequence[FoldClassifier]) -> SeenUnseenMargins:
    """Return the margins of all `classifiers` at offset 0, with equal weight for each fold."""
    return SeenUnseenMargins.pool([classifier.margins() for classifier in classifiers])


def fit_calibration(
    classifiers: Sequence[FoldClassifier], baseline_margins: Sequence[SeenUnseenMargins] = ()
) -> tuple[float, float]:
    """Return the offset and the temperature for `classifiers`, which has one entry per fold.

    `baseline_margins` are the Gaussian model's on the same folds, followed by any further folds.
    If there are further folds, they refine the offset through `adjust_offset`.
    """
    margins = pool_margins(classifiers)
    offset = find_best_offset(margins)
    if len(baseline_margins) > len(classifiers):
        offset = adjust_offset(
            offset,
            margins,
            same_fold_baseline=SeenUnseenMargins.pool(baseline_margins[: len(classifiers)]),
            all_fold_baseline=SeenUnseenMargins.pool(baseline_margins),
        )
    return offset, _fit_temperature(classifiers, offset)


def adjust_offset(
    offset: float,
    margins: SeenUnseenMargins,
    same_fold_baseline: SeenUnseenMargins,
    all_fold_baseline: SeenUnseenMargins,
) -> float:
    """Shift `offset` by the baseline's best offset on all folds minus that on the same folds.

    The few held-out classes of `margins` give a noisy offset, and all folds a more stable one.
    Fine-tuning can bias the other folds, so the shift is reduced until it lowers H on `margins` by
    at most `_MAX_H_DECREASE`.
    """
    scale = margins.margin.std() / max(same_fold_baseline.margin.std(), _EPSILON)
    baseline_shift = find_best_offset(all_fold_baseline) - find_best_offset(same_fold_baseline)
    shift = float(scale * baseline_shift)

    def compute_h(candidate: float) -> float:
        return compute_metrics(margins, candidate)["H"] or 0.0

    min_h = compute_h(offset) - _MAX_H_DECREASE
    candidates = (offset + fraction * shift for fraction in (1, 0.75, 0.5, 0.25, 0))
    return next(candidate for candidate in candidates if compute_h(candidate) >= min_h)


def find_best_offset(margins: SeenUnseenMargins) -> float:
    """Return the offset that maximizes H after Gaussian smoothing, which reduces its noise.

    If the maximum is a plateau, return its middle.
    """
    offsets, unseen_accuracy, seen_accuracy = compute_seen_unseen_curve(margins)
    std = max(float(margins.margin.std()), _EPSILON)
    grid = np.linspace(-margins.margin.max() - std, -margins.margin.min() + std, _OFFSET_GRID_SIZE)
    h = np.interp(grid, offsets[::-1], compute_harmonic_mean(unseen_accuracy, seen_accuracy)[::-1])
    kernel = np.exp(-0.5 * ((grid[:, None] - grid) / (_SMOOTHING_BANDWIDTH * std)) ** 2)
    smoothed_h = kernel @ h / kernel.sum(axis=1)
    peak_indices = np.flatnonzero(smoothed_h >= smoothed_h.max() - 1e-6)
    return float(grid[peak_indices[len(peak_indices) // 2]])


def _fit_temperature(classifiers: Sequence[FoldClassifier], offset: float) -> float:
    """Return the temperature at which the mean confidence equals the accuracy.

    Both means are class-balanced, and give equal weight to the seen and the unseen classes.
    """
    from scipy.optimize import brentq  # slow to import, and prediction does not need it

    weighted_scores = []
    accuracy = 0.0
    for classifier in classifiers:
        head = classifier.head.apply_calibration(offset, 1.0)
        # The rows are subsampled so that their scores fit in one chunk.
        stride = len(list(iter_row_slices(len(classifier.labels), len(head.bias))))
        scores = head(classifier.embedded[::stride])
        labels = classifier.labels[::stride]
        unseen = head.unseen[labels]
        weights = torch.from_numpy(compute_class_weights(labels.numpy(), unseen.numpy()))
        weights /= weights.sum() * len(classifiers)
        accuracy += float(weights[scores.argmax(1) == labels].sum())
        weighted_scores.append((scores, weights))
    # Laplace smoothing keeps the target confidence below 1 when the folds have no errors.
    row_count = sum(len(weights) for _, weights in weighted_scores)
    accuracy = (accuracy * row_count + 1) / (row_count + 2)

    @cache
    def compute_overconfidence(log_temperature: float) -> float:
        temperature = np.exp(log_temperature)
        confidence = sum(
            float(((scores / temperature).softmax(1).amax(1) * weights).sum())
            for scores, weights in weighted_scores
        )
        return confidence - accuracy

    first_scores, _ = weighted_scores[0]
    log_std = np.log(max(float(first_scores.std()), _EPSILON))
    low = log_std - _LOG_TEMPERATURE_RADIUS
    high = log_std + _LOG_TEMPERATURE_RADIUS
    if compute_overconfidence(high) >= 0:  # the accuracy is no better than chance
        return float(np.exp(high))
    if compute_overconfidence(low) <= 0:  # several classes tie for the highest score
        return float(np.exp(low))
    return float(np.exp(brentq(compute_overconfidence, low, high, xtol=1e-4)))
