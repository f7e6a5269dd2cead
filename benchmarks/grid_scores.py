"""Scoring one task of the grid: the released model, its estimate, and the two peers."""

import warnings
from dataclasses import replace

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.preprocessing import normalize

from benchmarks.runs import Features, Result, problems, train
from gzsl.config.params import Params
from gzsl.datasets.schema import TEST, ZERO_SHOT
from gzsl.datasets.splits import MIN_SEEN_BY_NAME, make_release_split, make_split
from gzsl.evaluation.cross_validation import cross_validate
from gzsl.evaluation.estimate import estimate_test_metrics
from gzsl.metrics.accuracy import compute_harmonic_mean
from gzsl.model.release import get_released_classes

_PROBE_PENALTY = 0.01  # scikit-learn's alpha, on features of unit length


def score_task(task: Features, params: Params, with_estimate: bool = False) -> Result:
    """Return the balanced test accuracy of `gzsl`, `zero_shot` and `probe`, in percent.

    A task with unseen classes also gets its test `H`, and if `with_estimate` is set the values
    `estimate_H`, `estimate_H_low` and `estimate_H_high`, which are None where gzsl gives none.
    """
    is_test = task.images.split == TEST
    labels = task.classes.index(task.images.label)
    images, classes, drawn_unseen = make_split(
        task.images, task.classes, False, params.data, min_seen_classes=MIN_SEEN_BY_NAME
    )
    images = make_release_split(task.images, images, classes, drawn_unseen)
    classes = get_released_classes(classes, images)
    released = replace(task, images=images, classes=classes)
    fit_result = train(released, classes, params)
    test_features = fit_result.model.stack_features(task.by_encoder(is_test))
    predicted = fit_result.model.predict_top_k(test_features, 1)[0][:, 0]

    assert task.language is not None
    predictions = {
        "gzsl": predicted,
        "zero_shot": (task.language[is_test] @ classes.text[ZERO_SHOT].T).argmax(1),
        "probe": _predict_with_probe(task, labels, is_test),
    }
    test_labels = labels[is_test]
    result = {
        method: 100 * balanced_accuracy_score(test_labels, predicted_labels)
        for method, predicted_labels in predictions.items()
    }
    if classes.unseen.any():
        is_correct = predicted == test_labels
        recalls = 100 * np.bincount(test_labels, is_correct) / np.bincount(test_labels)
        unseen_accuracy = recalls[classes.unseen].mean()
        seen_accuracy = recalls[~classes.unseen].mean()
        result["H"] = float(compute_harmonic_mean(unseen_accuracy, seen_accuracy))
        if with_estimate:
            reference = cross_validate(
                problems(released, classes, params), params.hybrid.folds, tuned=False
            )
            estimate = estimate_test_metrics(fit_result.folds, reference, images, classes)
            result |= {f"estimate_{name}": estimate[name] for name in ("H", "H_low", "H_high")}
    return result


def _predict_with_probe(task: Features, labels: np.ndarray, is_test: np.ndarray) -> np.ndarray:
    """Fit class-balanced logistic regression on both encoders' concatenated unit features."""
    features = np.hstack([normalize(task.values), normalize(task.language)])
    # The optimum lies in the span of the training rows, where it is much cheaper to find.
    features = features @ np.linalg.qr(features[~is_test].T).Q
    probe = LogisticRegression(alpha=_PROBE_PENALTY, class_weight="balanced", max_iter=1000)
    # scikit-learn takes many classes of one row for a regression target, and warns.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        probe.fit(features[~is_test], labels[~is_test])
    return np.asarray(probe.predict(features[is_test]))
