"""Nested cross-validation, and the estimate of the test metrics."""

from statistics import harmonic_mean

import numpy as np
import pytest
from sklearn.metrics import recall_score
from support import make_toy_features

from gzsl.config.params import load_params
from gzsl.datasets.readers.precomputed_features import build_image_table
from gzsl.datasets.schema import TEST, Classes
from gzsl.datasets.shards import Samples
from gzsl.datasets.splits import make_split
from gzsl.ensemble.fold_scores import FoldScores
from gzsl.evaluation import cross_validation
from gzsl.evaluation.cross_validation import (
    CrossValidation,
    cross_validate,
    find_estimate_requirements,
)
from gzsl.evaluation.estimate import estimate_test_metrics
from gzsl.metrics.accuracy import SeenUnseenMargins, compute_metrics
from gzsl.model_selection.folds import make_problems
from gzsl.model_selection.search import HyperparameterSearch

IMAGES_PER_CLASS = 20


def build_fold(unseen_accuracies, seen_accuracies, first_label=0):
    """Return the scores of a fold whose classes have exactly these accuracies."""
    accuracies = np.repeat(np.r_[unseen_accuracies, seen_accuracies], IMAGES_PER_CLASS)
    labels, ranks = np.divmod(np.arange(len(accuracies)), IMAGES_PER_CLASS)
    hit = (ranks + 0.5) / IMAGES_PER_CLASS < accuracies
    unseen = labels < len(unseen_accuracies)
    margins = SeenUnseenMargins.from_labels(np.where(unseen, -1, 1), unseen, hit, labels)
    return FoldScores(margins, labels + first_label, np.zeros_like(labels))


def build_split(seen_count, unseen_count, descriptors=None):
    """Return the images and classes of a dataset with the default split."""
    names = np.array([f"{index:03d}" for index in range(seen_count + unseen_count)], object)
    unseen = np.arange(len(names)) >= seen_count
    if descriptors is None:
        descriptors = np.eye(len(names), dtype=np.float32)
    classes = Classes(names, unseen, np.zeros_like(unseen), descriptors, {})
    labels = np.repeat(names, IMAGES_PER_CLASS)
    images = build_image_table(np.arange(float(len(labels)))[:, None], labels)
    return make_split(images, classes, True, load_params().data)[:2]


def build_reference(folds, plain=None):
    return CrossValidation(FoldScores.pool(folds), plain or FoldScores.pool(folds), {})


def estimate_from_folds(folds, split):
    """Return the estimate for a model whose folds equal both the nested and the plain ones."""
    return estimate_test_metrics(FoldScores.pool(folds), build_reference(folds), *split)


def test_nested_folds_correct_an_unrepresentative_first_fold():
    folds = [
        build_fold([accuracy] * 4, [0.9] * 16, first_label=4 * index)
        for index, accuracy in enumerate((0.3, 0.8, 0.7))
    ]
    reference = build_reference(folds, plain=folds[0])
    actual = estimate_test_metrics(folds[0], reference, *build_split(20, 5))
    assert (actual["U"], actual["S"]) == (65.22, 91.84)  # 60 and 90, with their odds times 20 / 16
    assert actual["H_low"] < 76.27 == actual["H"] < actual["H_high"]


def test_estimate_keeps_the_gain_over_the_gaussian_model():
    folds = [build_fold([0.5] * 4, [0.9] * 16, first_label=4 * index) for index in range(2)]
    model_scores = build_fold([0.7] * 4, [0.9] * 16)
    reference = build_reference(folds, plain=folds[0])
    actual = estimate_test_metrics(model_scores, reference, *build_split(20, 5))
    assert actual["U"] == 74.47  # 70, with its odds times 20 / 16


def test_selecting_the_first_folds_renormalizes_their_weights():
    folds = [build_fold([accuracy] * 2, [0.9] * 6) for accuracy in (0.3, 0.5, 1.0)]
    selected = FoldScores.pool(folds).select_first_folds(2)
    assert compute_metrics(selected.margins)["U"] == pytest.approx(40)


class SimulatedTask:
    """Classes whose centres are a noisy linear function of their descriptors, and a classifier.

    The classifier predicts the nearest centre, with ridge regression for the unseen centres. It
    uses no code of gzsl, so its gain from more training classes is measured and not assumed.
    """

    FEATURE_WIDTH = 12

    def __init__(self, class_count, descriptor_width, centre_noise, rng):
        self.rng = rng
        self.descriptors = rng.normal(size=(class_count, descriptor_width))
        mapping = rng.normal(size=(descriptor_width, self.FEATURE_WIDTH)) / descriptor_width**0.5
        noise = centre_noise * rng.normal(size=(class_count, self.FEATURE_WIDTH))
        self.centres = self.descriptors @ mapping + noise

    def compute_scores(self, seen, labels):
        """Fit on the classes of the mask `seen`, and score a new image for each of `labels`."""
        descriptors = self.descriptors[seen]
        gram = descriptors.T @ descriptors + 0.5 * np.eye(descriptors.shape[1])
        regression = np.linalg.solve(gram, descriptors.T @ self.centres[seen])
        centres = np.where(seen[:, None], self.centres, self.descriptors @ regression)
        features = self.centres[labels] + 0.6 * self.rng.normal(size=self.centres[labels].shape)
        return features @ centres.T - np.square(centres).sum(1) / 2

    def score_fold(self, seen_count, held_out_classes):
        """Score the first `seen_count` classes, with `held_out_classes` among them as unseen."""
        indices = np.arange(len(self.centres))
        seen = (indices < seen_count) & ~np.isin(indices, held_out_classes)
        labels = np.repeat(indices[:seen_count], np.where(seen[:seen_count], 4, IMAGES_PER_CLASS))
        scores = self.compute_scores(seen, labels)
        # As in `cross_validate`, test classes pad the unseen ones up to the test's unseen count.
        scores[:, max(seen_count, len(indices) - len(held_out_classes)) :] = -np.inf
        seen_scores = np.where(seen, scores, -np.inf)
        unseen_scores = np.where(seen, -np.inf, scores)
        hit = np.where(seen[labels], seen_scores.argmax(1), unseen_scores.argmax(1)) == labels
        margin = seen_scores.max(1) - unseen_scores.max(1)
        margins = SeenUnseenMargins.from_labels(margin, ~seen[labels], hit, labels)
        return FoldScores(margins, labels, np.zeros_like(labels))

    def measure_test_h(self, seen_count, labels):
        """Fit on the first `seen_count` classes, and return H on new images with `labels`."""
        seen = np.arange(len(self.centres)) < seen_count
        recalls = recall_score(labels, self.compute_scores(seen, labels).argmax(1), average=None)
        return 100 * harmonic_mean([recalls[seen].mean(), recalls[~seen].mean()])


@pytest.mark.parametrize(
    ("seen_count", "unseen_count", "descriptor_width", "centre_noise"),
    [
        (10, 2, 4, 0.4),
        (30, 3, 4, 0.4),
        (50, 30, 40, 0.2),
        (50, 30, 4, 0.4),  # accuracy has saturated, so the extrapolation overshoots
    ],
)
def test_interval_covers_the_measured_test_h_nine_times_in_ten(
    seen_count, unseen_count, descriptor_width, centre_noise
):
    rng = np.random.default_rng(0)
    images, classes = build_split(seen_count, unseen_count)
    test_labels = classes.index(images.label[images.split == TEST])
    is_covered = []
    for _ in range(150):
        task = SimulatedTask(seen_count + unseen_count, descriptor_width, centre_noise, rng)
        folds = [task.score_fold(seen_count, group) for group in np.split(np.arange(seen_count), 5)]
        estimate = estimate_from_folds(folds, (images, classes))
        test_h = task.measure_test_h(seen_count, test_labels)
        is_covered.append(estimate["H_low"] <= test_h <= estimate["H_high"])
    assert 0.85 <= np.mean(is_covered) <= 0.98


def test_few_unseen_classes_widen_the_interval():
    folds = [
        build_fold([0.2, 0.6, 0.9, 1], [0.9] * 16, first_label=4 * index) for index in range(5)
    ]
    with_few = estimate_from_folds(folds, build_split(20, 1))
    with_many = estimate_from_folds(folds, build_split(20, 40))
    assert with_few["H_low"] < with_many["H_low"] - 10
    assert with_few["H_high"] > with_many["H_high"] + 5


def test_interval_has_a_width_when_the_folds_have_no_errors():
    folds = [build_fold([1], [1] * 3, first_label=index) for index in range(4)]
    actual = estimate_from_folds(folds, build_split(4, 2))
    assert actual["H_low"] < 99
    assert actual["H"] == actual["H_high"] == 100


@pytest.mark.parametrize(
    ("sizes", "expected"), [([4, 4], 30), ([2] * 20, 12), ([50] * 11 + [1], 2), ([3] * 12, None)]
)
def test_estimate_needs_twelve_classes_of_three_images(sizes, expected):
    requirements = find_estimate_requirements(np.repeat(np.arange(len(sizes)), sizes))
    assert (requirements and requirements["additional_labels"]) == expected


@pytest.mark.parametrize("tuned", [False, True])
def test_outer_fold_is_excluded_from_search_and_calibration(monkeypatch, tuned):
    features, labels, is_training_row, descriptors = make_toy_features()
    features, labels = features[is_training_row], labels[is_training_row]
    _, classes = build_split(24, 6, np.array(list(descriptors.values()), np.float32))
    held_out = classes.withheld[labels] | (np.arange(len(labels)) % 5 == 0)
    problems = make_problems({"backbone": Samples(features, labels, held_out)}, classes, 5)
    searched_indices = []
    calibrated_classifiers = []
    find_best = HyperparameterSearch.find_best
    fit_calibration = cross_validation.fit_calibration

    def record_search(search, fold_indices):
        searched_indices.append(list(fold_indices))
        return find_best(search, fold_indices)

    def record_calibration(classifiers, baseline_margins):
        calibrated_classifiers.append(classifiers)
        return fit_calibration(classifiers, baseline_margins)

    monkeypatch.setattr(HyperparameterSearch, "find_best", record_search)
    monkeypatch.setattr(cross_validation, "fit_calibration", record_calibration)
    result = cross_validate(problems, 5, tuned)
    expected = [[index for index in range(5) if index != outer] for outer in range(5)]
    assert searched_indices[:5] == expected
    for fold, classifiers in zip(problems["backbone"].folds, calibrated_classifiers, strict=False):
        assert not any(classifier.head.unseen[fold.task.unseen].any() for classifier in classifiers)
    assert len(result.nested.compute_unseen_class_accuracies()) == 24
    assert result.plain.fold.max() == (0 if tuned else 4)
