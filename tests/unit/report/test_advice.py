"""The rules that generate the report's advice."""

import pytest

from gzsl.report import advice
from gzsl.report.class_outcomes import ClassOutcome

CALIBRATION = {"folds": 5, "validation": {"H": 80}}


def create_outcome(name, image_count, unseen=False, training_count=20, **confusions):
    """Return the outcome of `image_count` test images. `confusions` are error counts by class."""
    errors = [("path", predicted) for predicted, count in confusions.items() for _ in range(count)]
    return ClassOutcome(name, unseen, 0 if unseen else training_count, True, image_count, errors)


def create_results(reference, difference, interval, metric="H", estimate=63.2):
    """Return (scores, details) of a model that is `difference` above `reference` in `metric`."""
    scores = {"H": None, "balanced_accuracy": None, "validation": {"H": estimate}}
    scores |= {metric: 84.7, reference: {metric: 84.7 - difference}}
    details = {"difference_intervals": {reference: {metric: interval}}}
    return scores, details | {"counts": {"unseen_classes": 2}}


@pytest.mark.parametrize(
    ("difference", "interval", "baseline_h", "expected"),
    [
        (0.7, [-1, 2], 80, None),
        (-3.3, [-6, 1], 80, "on the test images, which are too few to be sure."),
        (-3.3, [-6, -1], 80, "3.3 points of H below its own Gaussian baseline on the test images."),
        (0.7, [-1, 2], 83, "3.0 points below its own Gaussian baseline in validation. Try"),
        (-3.3, [-6, 1], 83, "in validation, and 3.3 points of H on the test images. Try"),
    ],
)
def test_loss_against_the_baseline_is_reported(difference, interval, baseline_h, expected):
    calibration = CALIBRATION | {"baseline": CALIBRATION | {"validation": {"H": baseline_h}}}
    results = create_results("baseline", difference, interval)
    sentences = advice.compare_with_baseline(*results, calibration)
    assert expected in sentences[0] if expected else not sentences
    assert ("Try" in "".join(sentences)) == (baseline_h > 80)


@pytest.mark.parametrize(("estimate", "baseline_folds"), [(None, 5), (63.2, 1)])
def test_no_setting_is_advised_without_comparable_validation(estimate, baseline_folds):
    calibration = CALIBRATION | {"baseline": {"folds": baseline_folds, "validation": {"H": 99}}}
    results = create_results("baseline", -3.3, [-6, -1], "balanced_accuracy", estimate)
    assert advice.compare_with_baseline(*results, calibration) == [
        "The model is 3.3 points of balanced accuracy below its own Gaussian baseline on the test "
        "images."
    ]


def test_source_gains_need_unseen_classes_and_an_estimate():
    gains = {"table": 0.2, "name": 9, "sentences": -2}
    scores, details = create_results("baseline", 0, [0, 0])
    assert advice.describe_sources(gains, list(gains), scores, details) == [
        "The class table adds nothing in validation.",
        "The names add 9.0 points in validation.",
        "The sentences add nothing (−2.0 points) in validation.",
    ]
    assert "names alone" in advice.describe_sources({}, ["name"], scores, details)[0]
    assert not advice.describe_sources({}, ["name"], scores, {"counts": {"unseen_classes": 0}})
    assert not advice.describe_sources(gains, list(gains), {"validation": {"H": None}}, details)


def test_tuning_is_described():
    record = {"H": {"pretrained": 70, "lowres": 71, "mean": 74}, "kept": "mean"}
    assert advice.describe_tuning(record) == [
        "Tuning adds 4.0 points to the backbone's own validation H."
    ]
    assert "discarded" in advice.describe_tuning(record | {"kept": "pretrained"})[0]


@pytest.mark.parametrize(
    ("difference", "interval", "expected"),
    [
        (4.7, [1, 8], "add 4.7 points to H on the test images"),
        (4.7, [-1, 9], "too few to tell whether the unlabelled images help"),
        (-4.7, [-9, 1], "add nothing (−4.7 points)"),
    ],
)
def test_unlabelled_gain_needs_an_interval_above_zero(difference, interval, expected):
    results = create_results("without_unlabelled", difference, interval)
    assert expected in advice.describe_unlabelled_gain(*results)[0]


def test_training_images_are_not_presented_as_test_images():
    failing = ClassOutcome("cat", False, 4, False, 4, [("path", "fox")] * 3)
    assert "“cat” (1 of 4 left-out training images)" in advice.describe_failures([failing])[0]
    passing = ClassOutcome("cat", False, 4, False, 4)
    assert "left-out training images" in advice.describe_failures([passing])[0]


def test_failing_and_absorbed_classes_are_named_with_a_remedy():
    outcomes = [
        create_outcome("lynx", 20, True, cat=20),
        create_outcome("cat", 10, training_count=40, lynx=1, puma=6),
        create_outcome("fox", 10, training_count=4, cat=4),
        create_outcome("hen", 10, lynx=1),
        create_outcome("puma", 0, True),
    ]
    assert advice.describe_failures(outcomes) == [
        "2 classes get fewer than half of the images right, and 1 of them none. "
        "They are “lynx” (0 of 20), “cat” (3 of 10)."
    ]
    assert advice.describe_absorbed_classes(outcomes) == [
        "The unseen class “puma” swallows the seen “cat”: 6 of 10 test images."
    ]
    unseen_advice, pair_advice, seen_advice = advice.describe_next_steps(
        outcomes, [("puma", "ocelot")]
    )
    assert "lost through “lynx” and “puma”:" in unseen_advice
    assert "tell “puma” from “ocelot”" in pair_advice
    assert seen_advice.endswith("“fox” (has 4), “cat” (has 40).")
    assert advice.describe_failures(outcomes[2:])[0].startswith("Every class with images")
    assert advice.describe_absorbed_classes(outcomes[2:]) == []
    assert advice.describe_next_steps(outcomes[3:], []) == []
