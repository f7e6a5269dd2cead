"""The Bayesian bootstrap: intervals for metrics, and win probabilities for model selection.

Every function uses fixed seeds, so its result depends on its arguments only.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from gzsl.metrics.accuracy import (
    SeenUnseenMargins,
    compute_accuracy_weights,
    compute_class_weights,
    compute_harmonic_mean,
    compute_metrics,
)

_SELECTION_DRAWS = 100
_MIN_INTERVAL_DRAWS = 100
_MAX_INTERVAL_DRAWS = 1000
# The limit on rows × draws. Many images give a narrow interval, for which fewer draws suffice.
_MAX_TOTAL_WEIGHTS = 2**25
_JEFFREYS_PSEUDOCOUNT = 0.5
_DISAGREEMENT_PSEUDOCOUNT = 1.0
_TIE_TOLERANCE = 1e-9

Intervals = dict[str, list[float]]  # [low, high] by metric name


def compute_metric_intervals(margins: SeenUnseenMargins) -> Intervals:
    """Return 95% intervals for the metrics on further images of the same classes.

    Images are reweighted independently of their class, since the few images of one class often all
    agree. The seen and the unseen group each get half a pseudo-image that is always correct and
    half of one that is always wrong (Jeffreys' prior). Metrics that are None are omitted.
    """
    if not len(margins.margin):
        return {}
    groups = np.unique(margins.unseen)
    prior_unseen = np.repeat(groups, 2)
    finite_margins = margins.margin[np.isfinite(margins.margin)]
    extreme_margin = np.abs(finite_margins).max(initial=0) + 1
    prior_weights = [
        _compute_typical_weight(margins.weight[margins.unseen == group]) for group in prior_unseen
    ]
    padded = SeenUnseenMargins(
        margin=np.r_[margins.margin, np.where(prior_unseen, -extreme_margin, extreme_margin)],
        unseen=np.r_[margins.unseen, prior_unseen],
        hit=np.r_[margins.hit, np.tile([True, False], len(groups))],
        weight=np.r_[margins.weight, prior_weights],
    )
    draws = [
        compute_metrics(replace(padded, weight=_normalize_by_group(weights, padded.unseen)))
        for weights in _draw_weights(padded.weight, len(prior_unseen), _JEFFREYS_PSEUDOCOUNT)
    ]
    return {
        name: _compute_percentile_interval(
            np.array([observed, *(draw[name] or 0 for draw in draws)])
        )
        for name, observed in compute_metrics(margins).items()
        if observed is not None
    }


def compute_accuracy_intervals(correct: np.ndarray, labels: np.ndarray) -> Intervals:
    """Return 95% intervals for `accuracy` and `balanced_accuracy`, with Jeffreys' prior.

    The mask `correct` and `labels` have shape `(n,)`. The result is empty if n is 0.
    """
    if not len(labels):
        return {}
    prior = np.array([[True, False]])
    intervals = {}
    for name, weights in compute_accuracy_weights(labels).items():
        (accuracies,) = _draw_accuracies(correct[None], weights, prior, _JEFFREYS_PSEUDOCOUNT)
        intervals[name] = _compute_percentile_interval(accuracies)
    return intervals


def compute_difference_intervals(
    correct: np.ndarray, reference_correct: np.ndarray, labels: np.ndarray, unseen: np.ndarray
) -> Intervals:
    """Return paired 95% intervals for a classifier's accuracies and H minus a reference's.

    All arguments have shape `(n,)`. H is omitted unless there are both seen and unseen images.
    The prior is one image on which only the classifier is correct and one on which only the
    reference is, so that a few disagreements in one direction do not exclude 0.
    """
    if not len(labels):
        return {}
    paired_correct = np.stack([correct, reference_correct])
    prior = np.eye(2, dtype=bool)

    def draw_paired_accuracies(weights: np.ndarray, seed: int = 0) -> np.ndarray:
        return _draw_accuracies(paired_correct, weights, prior, _DISAGREEMENT_PSEUDOCOUNT, seed)

    draws = {
        name: draw_paired_accuracies(weights)
        for name, weights in compute_accuracy_weights(labels).items()
    }
    if unseen.any() and not unseen.all():
        class_weights = compute_class_weights(labels, unseen)
        draws["H"] = compute_harmonic_mean(
            draw_paired_accuracies(class_weights * unseen, seed=1),
            draw_paired_accuracies(class_weights * ~unseen, seed=2),
        )
    return {name: _compute_percentile_interval(pair[0] - pair[1]) for name, pair in draws.items()}


def compute_win_probabilities(
    candidates: Sequence[SeenUnseenMargins],
    labels: np.ndarray,
    metric: Callable[[SeenUnseenMargins], float],
    bonuses: Sequence[float] | None = None,
) -> np.ndarray:
    """Return each candidate's probability `(candidates,)` of having the highest `metric`.

    All `candidates` were scored on the same rows, whose classes are `labels` `(n,)`. `bonuses` are
    added to the candidates' metrics, and tied candidates split a win. An average of the candidates
    under these probabilities follows clear evidence, and interpolates where the evidence is weak.

    Unlike the intervals, this bootstrap reweights classes as well as images, and has no prior.
    """
    rng = np.random.default_rng(0)
    unseen = candidates[0].unseen
    win_counts = np.zeros(len(candidates))
    for _ in range(_SELECTION_DRAWS):
        image_factors = rng.exponential(size=len(labels))
        # A class can be seen in one fold and unseen in another, and gets a factor for each role.
        class_factors = rng.exponential(size=(labels.max() + 1, 2))
        factors = image_factors * class_factors[labels, unseen.astype(int)]
        weights = _normalize_by_group(candidates[0].weight * factors, unseen)
        scores = np.array([metric(replace(margins, weight=weights)) for margins in candidates])
        scores += bonuses or 0
        is_winner = scores >= scores.max() - _TIE_TOLERANCE
        win_counts += is_winner / is_winner.sum()
    return win_counts / _SELECTION_DRAWS


def _draw_weights(
    weights: np.ndarray, prior_size: int, pseudocount: float, seed: int = 0
) -> Iterator[np.ndarray]:
    """Yield `weights` `(n,)` times unnormalized Dirichlet factors, once for each draw.

    The last `prior_size` rows are pseudo-images, which each count as `pseudocount` images.
    """
    rng = np.random.default_rng(seed)
    counts = np.r_[np.ones(len(weights) - prior_size), np.full(prior_size, pseudocount)]
    draw_count = _MAX_TOTAL_WEIGHTS // len(weights)
    for _ in range(np.clip(draw_count, _MIN_INTERVAL_DRAWS, _MAX_INTERVAL_DRAWS)):
        yield weights * rng.gamma(counts)


def _draw_accuracies(
    correct: np.ndarray, weights: np.ndarray, prior: np.ndarray, pseudocount: float, seed: int = 0
) -> np.ndarray:
    """Return weighted accuracies `(classifiers, 1 + draws)`: observed, then for each draw.

    `correct` is `(classifiers, n)`, and `weights` `(n,)` sum to 1. Each column of `prior`
    `(classifiers, k)` is a pseudo-image of typical weight that counts as `pseudocount` images.
    """
    prior_size = prior.shape[1]
    padded_correct = 100.0 * np.hstack([correct, prior])
    padded_weights = np.r_[weights, np.full(prior_size, _compute_typical_weight(weights))]
    accuracies = [100 * (correct * weights).sum(1) / weights.sum()]
    for drawn_weights in _draw_weights(padded_weights, prior_size, pseudocount, seed):
        accuracies.append((padded_correct * drawn_weights).sum(1) / drawn_weights.sum())
    return np.stack(accuracies, axis=1)


def _compute_typical_weight(weights: np.ndarray) -> float:
    """Return Σw², the reciprocal of the effective sample size of `weights` that sum to 1."""
    return float(np.square(weights).sum())


def _normalize_by_group(weights: np.ndarray, unseen: np.ndarray) -> np.ndarray:
    """Scale `weights` to sum to 1 over the `unseen` rows, and to 1 over the other rows."""
    return np.asarray(weights / np.where(unseen, weights[unseen].sum(), weights[~unseen].sum()))


def _compute_percentile_interval(values: np.ndarray) -> list[float]:
    """Return the central 95% of the draws `values[1:]`, extended to contain `values[0]`."""
    low, high = np.percentile(values[1:], [2.5, 97.5])
    return [float(min(low, values[0])), float(max(high, values[0]))]
