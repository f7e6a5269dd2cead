"""The metrics of generalized zero-shot learning, in percent.

    U       the mean per-class accuracy on images of unseen classes, among all classes
    S       the same on images of seen classes
    H       the harmonic mean of U and S
    zsl     the mean per-class accuracy on images of unseen classes, among unseen classes only
    ausuc   the area under the curve of S against U, as an offset on the seen scores varies

An offset on the seen scores can only switch a prediction between the best seen and the best unseen
class. The four values per image in `SeenUnseenMargins` thus determine every metric at every offset.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

METRIC_NAMES = ("U", "S", "H", "zsl", "ausuc")
ACCURACY_NAMES = ("accuracy", "balanced_accuracy")
TEST_NAMES = (*ACCURACY_NAMES, *METRIC_NAMES)
Metrics = dict[str, float | None]


@dataclass(frozen=True)
class SeenUnseenMargins:
    """Each image's best seen class compared with its best unseen class. All fields are `(n,)`.

    A *group* is either the seen or the unseen classes. The field names are stored keys.
    """

    margin: np.ndarray  # the best seen score minus the best unseen score
    unseen: np.ndarray  # whether the true class is unseen
    hit: np.ndarray  # whether the true class has the highest score of its group
    weight: np.ndarray  # equal in total for every class of a group; sums to 1 in each group

    @classmethod
    def from_labels(
        cls, margin: np.ndarray, unseen: np.ndarray, hit: np.ndarray, labels: np.ndarray
    ) -> SeenUnseenMargins:
        """Build the margins with class-balanced weights. All arguments have shape `(n,)`."""
        return cls(margin.astype(np.float64), unseen, hit, compute_class_weights(labels, unseen))

    @classmethod
    def pool(cls, parts: Sequence[SeenUnseenMargins]) -> SeenUnseenMargins:
        """Concatenate the rows of `parts`, giving each part the same total weight."""
        return cls(
            margin=np.concatenate([part.margin for part in parts]),
            unseen=np.concatenate([part.unseen for part in parts]),
            hit=np.concatenate([part.hit for part in parts]),
            weight=np.concatenate([part.weight for part in parts]) / len(parts),
        )

    @property
    def right(self) -> np.ndarray:
        """The mask `(n,)` of the images that are classified correctly at offset 0."""
        predicts_seen = self.margin > 0
        return np.asarray(self.hit & (predicts_seen != self.unseen))


def compute_class_weights(labels: np.ndarray, unseen: np.ndarray) -> np.ndarray:
    """Return row weights `(n,)` that are equal in total for every class of a group.

    `labels` and the mask `unseen` are `(n,)`. The weights sum to 1 over the seen rows, and to 1
    over the unseen rows.
    """
    weights = np.zeros(len(labels))
    for group in (unseen, ~unseen):
        _, class_indices, sizes = np.unique(labels[group], return_inverse=True, return_counts=True)
        weights[group] = 1 / (sizes[class_indices] * len(sizes))
    return weights


def compute_harmonic_mean(u: np.ndarray, s: np.ndarray) -> np.ndarray:
    """Return H = 2·U·S / (U + S) elementwise, and 0 where both `u` and `s` are 0."""
    return np.asarray(2 * u * s / np.maximum(u + s, 1e-12))


def compute_seen_unseen_curve(
    margins: SeenUnseenMargins,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the offsets, U and S of the seen-unseen curve, ordered from U = 0 to S = 0.

    Each array has one more entry than there are distinct margins. The offsets decrease, and each
    lies midway between two offsets at which a prediction changes.
    """
    thresholds, threshold_indices = np.unique(margins.margin, return_inverse=True)
    contributions = 100 * margins.weight * margins.hit

    def accumulate_contributions(group: np.ndarray) -> np.ndarray:
        totals = np.bincount(threshold_indices, contributions * group, len(thresholds))
        return np.asarray(np.r_[0, totals.cumsum()])

    unseen_accuracy = accumulate_contributions(margins.unseen)
    seen_accuracy_loss = accumulate_contributions(~margins.unseen)
    seen_accuracy = seen_accuracy_loss[-1] - seen_accuracy_loss
    edges = np.r_[thresholds[0] - 1, thresholds, thresholds[-1] + 1]
    offsets = -(edges[:-1] + edges[1:]) / 2
    return offsets, unseen_accuracy, seen_accuracy


def compute_metrics(margins: SeenUnseenMargins, offset: float = 0.0) -> Metrics:
    """Return the metrics of `METRIC_NAMES`, with `offset` added to the seen scores.

    U and zsl are None without unseen images, S without seen images, and H and ausuc in both cases.
    """
    contributions = 100 * margins.weight * margins.hit
    predicts_seen = margins.margin + offset > 0
    unseen_accuracy = contributions[margins.unseen & ~predicts_seen].sum()
    seen_accuracy = contributions[~margins.unseen & predicts_seen].sum()
    has_unseen_images = margins.unseen.any()
    has_seen_images = not margins.unseen.all()

    metrics: Metrics = dict.fromkeys(METRIC_NAMES)
    if has_unseen_images:
        metrics["U"] = float(unseen_accuracy)
        metrics["zsl"] = float(contributions[margins.unseen].sum())
    if has_seen_images:
        metrics["S"] = float(seen_accuracy)
    if has_unseen_images and has_seen_images:
        metrics["H"] = float(compute_harmonic_mean(unseen_accuracy, seen_accuracy))
        metrics["ausuc"] = compute_ausuc(margins)
    return metrics


def compute_accuracy_weights(labels: np.ndarray) -> dict[str, np.ndarray]:
    """Return each image's weight `(n,)` in each of `ACCURACY_NAMES`. Each array sums to 1."""
    return {
        "accuracy": np.ones(len(labels)) / len(labels),
        "balanced_accuracy": compute_class_weights(labels, np.zeros(len(labels), bool)),
    }


def compute_accuracies(correct: np.ndarray, labels: np.ndarray) -> Metrics:
    """Return the percentage of `correct` images, and its mean over the classes in `labels`.

    Both arguments are `(n,)`. Both results are None if `labels` is empty.
    """
    if not len(labels):
        return dict.fromkeys(ACCURACY_NAMES)
    weights = compute_accuracy_weights(labels)
    return {name: float(100 * weight[correct].sum()) for name, weight in weights.items()}


def compute_chance_accuracies(labels: np.ndarray) -> Metrics:
    """Return the accuracies of always predicting the most frequent class in `labels`.

    No classifier that ignores the image has a higher expected value of either.
    """
    if not len(labels):
        return dict.fromkeys(ACCURACY_NAMES)
    return compute_accuracies(labels == np.bincount(labels).argmax(), labels)


def compute_ausuc(margins: SeenUnseenMargins) -> float:
    """Return the area under the seen-unseen curve, from 0 to 100."""
    _, unseen_accuracy, seen_accuracy = compute_seen_unseen_curve(margins)
    return float(np.trapezoid(seen_accuracy, unseen_accuracy) / 100)


def compute_best_h(margins: SeenUnseenMargins) -> float:
    """Return the maximum of H over all offsets."""
    _, unseen_accuracy, seen_accuracy = compute_seen_unseen_curve(margins)
    return float(compute_harmonic_mean(unseen_accuracy, seen_accuracy).max())


def compute_calibration_error(
    confidence: np.ndarray, correct: np.ndarray, weight: np.ndarray, bin_count: int = 15
) -> float:
    """Return the expected calibration error in percent, over `bin_count` equal-width bins.

    That is the weighted mean of |confidence − accuracy| over the bins. `confidence` (from 0 to 1),
    the mask `correct` and `weight` all have shape `(n,)`.
    """
    bin_indices = np.minimum((confidence * bin_count).astype(int), bin_count - 1)
    gaps = np.bincount(bin_indices, weight * (confidence - correct), bin_count)
    return float(100 * np.abs(gaps).sum() / weight.sum())


def round_metrics(metrics: Metrics) -> Metrics:
    """Round each metric to two decimals, leaving None unchanged."""
    return {name: None if value is None else round(value, 2) for name, value in metrics.items()}
