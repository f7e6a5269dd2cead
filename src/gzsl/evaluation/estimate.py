"""The estimate of the test metrics from seen classes only, with an interval for H.

An accuracy with mean m is drawn from a beta distribution of variance r·m·(1 − m). The *relative
variance* r is 1 / n for n independent images, and more where classes or folds differ.
"""

import numpy as np

from gzsl.datasets.schema import TEST, Classes, Images
from gzsl.ensemble.fold_scores import FoldScores
from gzsl.evaluation.cross_validation import CrossValidation
from gzsl.metrics.accuracy import (
    METRIC_NAMES,
    Metrics,
    compute_harmonic_mean,
    compute_metrics,
    round_metrics,
)

_DRAW_COUNT = 20_000
# The prior of one unseen class's relative variance, and its weight as a number of classes.
_PRIOR_RELATIVE_VARIANCE = 0.3
_PRIOR_CLASS_COUNT = 10


def estimate_test_metrics(
    model_scores: FoldScores, reference: CrossValidation, images: Images, classes: Classes
) -> Metrics:
    """Return the estimated metrics, and a 90% interval for the test H as H_low and H_high.

    `model_scores` are the evaluated model's scores on its fitting folds. `reference`, the Gaussian
    model's cross-validation, corrects their selection bias. `images` and `classes` give the size of
    the test set. All values are None if `reference` has no folds.
    """
    nested = reference.nested
    if not nested.fold_count:
        return dict.fromkeys((*METRIC_NAMES, "H_low", "H_high"))
    training_fraction = 1 - classes.withheld.sum() / (~classes.unseen).sum()
    fold_metrics = _correct_selection_bias(model_scores, reference)
    metrics = {
        name: _extrapolate_to_all_classes(value, training_fraction)
        for name, value in fold_metrics.items()
    }
    h = float(compute_harmonic_mean(np.array(metrics["U"]), np.array(metrics["S"])))

    test_labels = classes.index(images.label[images.split == TEST])
    seen_variance = _estimate_seen_variance(nested, int((~classes.unseen[test_labels]).sum()))
    unseen_variance = _estimate_unseen_variance(nested, int(classes.unseen.sum()))
    rng = np.random.default_rng(0)
    seen_draws = _draw_accuracies(metrics["S"], seen_variance, rng)
    # The interval would have no width at a U of 0 or 100, so it also spans the interval of U with
    # half a correct and half a wrong class added (Jeffreys' prior).
    class_count = len(nested.compute_unseen_class_accuracies())
    smoothed_u = (class_count * metrics["U"] + 50) / (class_count + 1)
    h_draws = [
        compute_harmonic_mean(_draw_accuracies(u, unseen_variance, rng), seen_draws)
        for u in (metrics["U"], smoothed_u)
    ]
    # More seen classes do not always help, so it spans the interval without extrapolation too.
    fold_u_draws = _draw_accuracies(fold_metrics["U"], unseen_variance, rng)
    fold_s_draws = _draw_accuracies(fold_metrics["S"], seen_variance, rng)
    h_draws.append(compute_harmonic_mean(fold_u_draws, fold_s_draws))
    limits = np.percentile(h_draws, [5, 95], axis=1)

    metrics["H"] = h
    metrics["zsl"] = max(metrics["zsl"], metrics["U"])
    interval = {"H_low": min(float(limits.min()), h), "H_high": max(float(limits.max()), h)}
    return round_metrics({**metrics, **interval})


def _correct_selection_bias(
    model_scores: FoldScores, reference: CrossValidation
) -> dict[str, float]:
    """Return the model's metrics plus the Gaussian model's nested minus its non-nested metrics.

    The correction is scaled down where the model is closer to 0 or 100 than the Gaussian model.
    """
    common_scores = model_scores.select_first_folds(reference.plain.fold.max() + 1)
    model_metrics = compute_metrics(common_scores.margins)
    plain_metrics = compute_metrics(reference.plain.margins)
    nested_metrics = compute_metrics(reference.nested.margins)
    corrected = {}
    for name in METRIC_NAMES:
        value = model_metrics[name] or 0.0
        plain = plain_metrics[name] or 0.0
        nested = nested_metrics[name] or 0.0
        scale = min(1, (101 - value) / (101 - plain), (value + 1) / (plain + 1))
        corrected[name] = float(np.clip(value + scale * (nested - plain), 0, 100))
    return corrected


def _extrapolate_to_all_classes(percent: float, training_fraction: float) -> float:
    """Divide the odds of `percent` by the fraction of the seen classes that a fold trains on."""
    return float(100 * percent / (percent + training_fraction * (100 - percent)))


def _estimate_unseen_variance(nested: FoldScores, unseen_count: int) -> float:
    """Return the relative variance of the test U about its estimate.

    The held-out classes are one sample of classes, and the `unseen_count` test classes another.
    """
    accuracies = nested.compute_unseen_class_accuracies()
    class_count = len(accuracies)
    sum_of_squares = class_count * accuracies.var() / _compute_bernoulli_variance(accuracies)
    prior_sum_of_squares = _PRIOR_CLASS_COUNT * _PRIOR_RELATIVE_VARIANCE
    degrees_of_freedom = class_count - 1 + _PRIOR_CLASS_COUNT
    class_variance = (sum_of_squares + prior_sum_of_squares) / degrees_of_freedom
    return float(class_variance * (1 / class_count + 1 / max(unseen_count, 1)))


def _estimate_seen_variance(nested: FoldScores, test_image_count: int) -> float:
    """Return the relative variance of the test S about its estimate.

    S varies between folds with their unseen classes and offset, and with the sample of images.
    """
    accuracies = nested.compute_seen_fold_accuracies()
    held_out_count = int((~nested.margins.unseen).sum())
    fold_variance = accuracies.var(ddof=1) / _compute_bernoulli_variance(accuracies)
    predictive_variance = fold_variance * (1 + 1 / len(accuracies))
    return float(
        predictive_variance + 1 / held_out_count + 1 / (test_image_count or held_out_count)
    )


def _compute_bernoulli_variance(accuracies: np.ndarray) -> float:
    """Return m·(1 − m), the maximum variance of accuracies with mean m, clipped to 1–99%."""
    mean = np.clip(accuracies.mean(), 0.01, 0.99)
    return float(mean * (1 - mean))


def _draw_accuracies(
    percent: float, relative_variance: float, rng: np.random.Generator
) -> np.ndarray:
    """Draw accuracies `(_DRAW_COUNT,)` in percent from a beta distribution with mean `percent`."""
    mean = np.clip(percent / 100, 0.01, 0.99)
    concentration = 1 / min(relative_variance, 0.9) - 1
    return 100 * rng.beta(concentration * mean, concentration * (1 - mean), _DRAW_COUNT)
