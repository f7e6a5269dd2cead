"""The metrics and their bootstrap intervals."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import beta
from sklearn.metrics import accuracy_score, balanced_accuracy_score, recall_score

from gzsl.classifiers.linear import LinearHead
from gzsl.metrics import accuracy
from gzsl.metrics.bootstrap import (
    compute_accuracy_intervals,
    compute_difference_intervals,
    compute_metric_intervals,
)

UNSEEN = torch.tensor([False, True, False, True, False])
IDENTITY = LinearHead(torch.eye(5), torch.zeros(5), UNSEEN)


def simulate_scores(seed, row_count=120, seen_bias=0.0):
    """Return scores with standard normal noise and 1.5 on the true class, and their labels."""
    rng = np.random.default_rng(seed)
    labels = np.r_[np.arange(5), rng.integers(5, size=row_count)]
    scores = rng.normal(size=(len(labels), 5)) + 1.5 * np.eye(5)[labels]
    scores += seen_bias * ~UNSEEN.numpy()
    return torch.tensor(scores, dtype=torch.float32), torch.tensor(labels)


def test_worked_example():
    scores = [[3, 1, 0, 0, 0], [1, 2, 0, 0, 0], [0, 0, 4, 1, 0], [0, 5, 0, 1, 1], [3, 0, 0, 1, 0]]
    margins = IDENTITY.margins(torch.tensor(scores).float(), torch.tensor([0, 0, 2, 1, 3]))
    # Margins: -4 (unseen), -1 (seen), 2 (seen), 2 (unseen), 3 (seen); each group's best is correct.
    area = 0.5 * 1 + 0.5 * (0.75 + 0.5) / 2
    expected = {"U": 50, "S": 75, "H": 60, "zsl": 100, "ausuc": 100 * area}
    assert accuracy.compute_metrics(margins) == pytest.approx(expected)


@given(st.integers(0, 1000), st.floats(-2, 2))
def test_accuracies_agree_with_scikit_learn(seed, offset):
    scores, labels = simulate_scores(seed)
    actual = accuracy.compute_metrics(IDENTITY.margins(scores, labels), offset)
    labels = labels.numpy()
    predicted = (scores + offset * ~UNSEEN).argmax(1).numpy()
    u, s = (
        recall_score(labels, predicted, labels=group, average="macro")
        for group in ([1, 3], [0, 2, 4])
    )
    predicted_unseen = scores.masked_fill(~UNSEEN, -99).argmax(1).numpy()
    zsl = recall_score(labels, predicted_unseen, labels=[1, 3], average="macro")
    expected = [100 * u, 100 * s, 200 * u * s / (u + s), 100 * zsl]
    assert [actual[name] for name in ("U", "S", "H", "zsl")] == pytest.approx(expected)


def test_area_and_best_h_agree_with_a_sweep():
    margins = IDENTITY.margins(*simulate_scores(0))
    sweep = [accuracy.compute_metrics(margins, offset) for offset in np.linspace(8, -8, 2001)]
    u, s, h = (np.array([point[name] for point in sweep]) for name in "USH")
    assert accuracy.compute_ausuc(margins) == pytest.approx(np.trapezoid(s, u) / 100, abs=0.05)
    assert accuracy.compute_best_h(margins) == pytest.approx(h.max(), abs=0.3)


def test_metrics_that_need_unseen_images_are_none_without_them():
    actual = accuracy.compute_metrics(IDENTITY.margins(torch.eye(5)[[0, 2]], torch.tensor([0, 4])))
    assert actual == {"U": None, "S": 50, "H": None, "zsl": None, "ausuc": None}


def test_calibration_error_worked_example():
    confidence = np.array([0.9, 0.9, 0.5, 0.5])
    correct = np.array([1, 0, 1, 0])
    assert accuracy.compute_calibration_error(confidence, correct, np.ones(4)) == pytest.approx(20)


def test_intervals_match_the_binomial_formula():
    scores, labels = simulate_scores(0, 2000)
    margins = IDENTITY.margins(scores, labels)
    low, high = compute_metric_intervals(margins)["S"]
    p = accuracy.compute_metrics(margins)["S"] / 100
    assert low < 100 * p < high
    assert high - low == pytest.approx(392 * (p * (1 - p) / (~margins.unseen).sum()) ** 0.5, 0.2)


@pytest.mark.parametrize("correct_count", [65, 75, 0])
def test_intervals_are_jeffreys_also_where_whole_classes_agree(correct_count):
    labels = np.arange(75) // 5
    hit = np.arange(75) < correct_count
    margins = accuracy.SeenUnseenMargins.from_labels(
        np.full(75, np.inf), np.zeros(75, bool), hit, labels
    )
    expected = 100 * beta.ppf([0.025, 0.975], correct_count + 0.5, 75 - correct_count + 0.5)
    assert compute_metric_intervals(margins) == {"S": pytest.approx(expected, abs=1)}


@pytest.mark.filterwarnings("ignore::UserWarning:sklearn")
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 5)), min_size=1, max_size=60))
def test_plain_and_balanced_accuracy_agree_with_scikit_learn(pairs):
    labels, predicted = np.array(pairs).T
    expected = {
        "accuracy": 100 * accuracy_score(labels, predicted),
        "balanced_accuracy": 100 * balanced_accuracy_score(labels, predicted),
    }
    assert accuracy.compute_accuracies(predicted == labels, labels) == pytest.approx(expected)


@given(st.lists(st.integers(0, 4), min_size=1, max_size=60), st.integers(0, 5))
def test_no_constant_prediction_beats_chance(labels, prediction):
    labels = np.array(labels)
    chance = accuracy.compute_chance_accuracies(labels)
    assert chance["balanced_accuracy"] == pytest.approx(100 / len(set(labels)))
    for name, value in accuracy.compute_accuracies(labels == prediction, labels).items():
        assert value <= chance[name] + 1e-9


@pytest.mark.parametrize("correct_count", [0, 65, 75])
def test_accuracy_intervals_are_jeffreys(correct_count):
    actual = compute_accuracy_intervals(np.arange(75) < correct_count, np.arange(75) // 5)
    expected = 100 * beta.ppf([0.025, 0.975], correct_count + 0.5, 75 - correct_count + 0.5)
    assert actual == dict.fromkeys(accuracy.ACCURACY_NAMES, pytest.approx(expected, abs=1))


def test_balanced_accuracy_interval_is_as_wide_as_the_smallest_class_requires():
    labels = np.repeat([0, 1], [500, 2])
    actual = compute_accuracy_intervals(np.ones(502, bool), labels)
    assert actual["accuracy"][0] > 99 and actual["balanced_accuracy"][0] < 80


def test_difference_interval_is_paired():
    """Both classifiers fail on the same 800 of 4,000 images, and the reference on 40 more."""
    index = np.arange(4000)
    labels = index % 10
    actual = compute_difference_intervals(index >= 800, index >= 840, labels, labels < 5)
    half_width = 196 * (0.01 * 0.99 / 4000) ** 0.5
    expected = pytest.approx([1 - half_width, 1 + half_width], abs=0.07)
    assert actual == dict.fromkeys([*accuracy.ACCURACY_NAMES, "H"], expected)


@pytest.mark.parametrize(("wins", "excludes_zero"), [(0, False), (3, False), (7, True)])
def test_few_disagreements_do_not_exclude_zero(wins, excludes_zero):
    index = np.arange(40)
    actual = compute_difference_intervals(index >= 0, index >= wins, index % 2, index < 0)
    assert [low > 0 for low, _ in actual.values()] == [excludes_zero] * 2
