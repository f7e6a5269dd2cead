"""The seen-class offset and the temperature."""

import numpy as np
import pytest
import torch

from gzsl.classifiers.linear import LinearHead
from gzsl.ensemble.calibration import FoldClassifier, find_best_offset, fit_calibration
from gzsl.metrics import accuracy

UNSEEN = torch.tensor([False, True, False, True, False])
IDENTITY = LinearHead(torch.eye(5), torch.zeros(5), UNSEEN)


def simulate_scores(seed, row_count=120, seen_bias=0.0):
    """Return scores with standard normal noise and 1.5 on the true class, and their labels."""
    rng = np.random.default_rng(seed)
    labels = np.r_[np.arange(5), rng.integers(5, size=row_count)]
    scores = rng.normal(size=(len(labels), 5)) + 1.5 * np.eye(5)[labels]
    scores += seen_bias * ~UNSEEN.numpy()
    return torch.tensor(scores, dtype=torch.float32), torch.tensor(labels)


def test_calibration_recovers_the_seen_bias_and_the_temperature():
    scores, labels = simulate_scores(0, 8000, seen_bias=3)
    offset, temperature = fit_calibration([FoldClassifier(IDENTITY, scores, labels)])
    assert offset == pytest.approx(-3.3, abs=0.3)
    assert temperature == pytest.approx(1 / 1.5, abs=0.07)


def test_offset_lies_midway_when_seen_and_unseen_margins_are_separable():
    margins = IDENTITY.margins(torch.eye(5) + 2 * ~UNSEEN, torch.arange(5))
    assert find_best_offset(margins) == pytest.approx(-2, abs=0.05)


def test_biased_folds_lower_the_leakage_free_h_by_at_most_one_point():
    classifier = FoldClassifier(IDENTITY, *simulate_scores(0, 4000))
    margins = classifier.margins()

    def fit_offset(seen_bias):
        biased_margins = IDENTITY.margins(*simulate_scores(1, 4000, seen_bias))
        return fit_calibration([classifier], [margins, *[biased_margins] * 4])[0]

    unadjusted_offset, _ = fit_calibration([classifier])
    assert unadjusted_offset - 0.25 < fit_offset(0.15) < unadjusted_offset - 0.03
    unadjusted_h = accuracy.compute_metrics(margins, unadjusted_offset)["H"]
    assert accuracy.compute_metrics(margins, fit_offset(5))["H"] >= unadjusted_h - 1
