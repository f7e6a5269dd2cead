"""Rules that derive the report's advice from metrics. Each returns a list of sentences."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gzsl.datasets.schema import NAME, SENTENCES, TABLE
from gzsl.report.class_outcomes import ClassOutcome
from gzsl.report.gains import MIN_GAIN, Details, Scores, Verdict, get_gain, get_main_metric
from gzsl.report.label_errors import LabelError

_MAX_LISTED_CLASSES = 3  # in one sentence
_FAILING_ACCURACY = 50  # in percent; a class below it is reported as failing
_WEAK_ACCURACY = 80  # a class below it could gain from more images
# An unseen class absorbs a seen class if it receives this fraction and number of its images.
_MIN_ABSORBED_FRACTION = 0.2
_MIN_ABSORBED_COUNT = 2
_SOURCE_PHRASES = {
    NAME: "The names add",
    SENTENCES: "The sentences add",
    TABLE: "The class table adds",
}


class _Absorption(NamedTuple):
    """A seen class many of whose images are predicted as one unseen class."""

    seen: ClassOutcome
    unseen_name: str
    error_count: int


def compare_with_baseline(
    scores: Scores, details: Details, calibration: Mapping[str, Any]
) -> list[str]:
    """Return a sentence if the model is below its Gaussian baseline.

    A setting is advised from validation only, and only if `scores` has a validation estimate.
    """
    test_loss = ""
    caveat = ""
    if (metric := get_main_metric(scores)) is not None:
        gain = get_gain(scores, details, "baseline", metric)
        if gain.value <= -MIN_GAIN:
            test_loss = f"{-gain.value:.1f} points of {gain.title}"
            caveat = ", which are too few to be sure" if gain.high >= 0 else ""
    baseline = calibration["baseline"]
    has_same_folds = baseline.get("folds") == calibration.get("folds")
    if scores["validation"]["H"] is not None and has_same_folds:
        validation_loss = baseline["validation"]["H"] - calibration["validation"]["H"]
        if validation_loss >= MIN_GAIN:
            test_clause = f", and {test_loss} on the test images" if test_loss else ""
            return [
                f"The model is {validation_loss:.1f} points below its own Gaussian baseline in "
                f"validation{test_clause}. Try hybrid.steps: 0 with train_classifier.steps: 0, "
                "which comes close to it."
            ]
    if not test_loss:
        return []
    return [f"The model is {test_loss} below its own Gaussian baseline on the test images{caveat}."]


def describe_sources(
    gains: Mapping[str, float], sources: Sequence[str], scores: Scores, details: Details
) -> list[str]:
    """Describe the descriptor `sources` of unseen classes. `gains` is validation H by source."""
    if not details["counts"]["unseen_classes"]:
        return []
    if len(sources) == 1:
        source = "the class table" if sources[0] == TABLE else "their names"
        return [f"Unseen classes are known by {source} alone."]
    if scores["validation"]["H"] is None:
        return []
    return [
        f"{_SOURCE_PHRASES[name]} {_format_gain(gain)} in validation."
        for name, gain in gains.items()
    ]


def describe_tuning(record: Mapping[str, Any]) -> list[str]:
    """Describe the outcome of backbone tuning, from the `record` of the tuning stages."""
    validation_h = record["H"]
    if len(validation_h) > 1 and record["kept"] != "pretrained":
        gain = validation_h[record["kept"]] - validation_h["pretrained"]
        return [f"Tuning adds {_format_gain(gain)} to the backbone's own validation H."]
    if len(validation_h) > 1:
        return ["Tuning did not help, and was discarded: set both epochs to 0 to save its time."]
    if record.get("trial"):
        return ["A short trial of tuning gained too little, so the pretrained weights are kept."]
    return []


def describe_unlabelled_gain(scores: Scores, details: Details) -> list[str]:
    """Describe the test gain from adapting to unlabelled images, if the model was adapted."""
    if "without_unlabelled" not in scores:
        return []
    if (metric := get_main_metric(scores)) is None:
        return ["Without test images, what the unlabelled images add cannot be measured."]
    gain = get_gain(scores, details, "without_unlabelled", metric)
    if gain.verdict is Verdict.INCONCLUSIVE:
        return [
            "The test images are too few to tell whether the unlabelled images help: the "
            f"difference is {gain.format_difference()}."
        ]
    return [
        f"The unlabelled images add {_format_gain(gain.value)} to {gain.title} on the test images."
    ]


def describe_failures(outcomes: Sequence[ClassOutcome]) -> list[str]:
    """Name the classes with an accuracy below 50%. `outcomes` must be sorted worst first."""
    failing = _filter_by_accuracy(outcomes, _FAILING_ACCURACY)
    if not failing:
        evaluated = [outcome for outcome in outcomes if outcome.evaluated_count]
        subject = "class" if len(evaluated) == len(outcomes) else "class with images"
        all_tested = all(outcome.has_test_images for outcome in evaluated)
        caveat = "" if all_tested else " (left-out training images, where it has no test image)"
        return [f"Every {subject} gets at least half of its images right{caveat}."]
    zero_count = sum(not outcome.correct_count for outcome in failing)
    zero_clause = f", and {zero_count} of them none" if zero_count and len(failing) > 1 else ""
    subject = "One class gets" if len(failing) == 1 else f"{len(failing):,} classes get"
    listing = ", ".join(
        f"“{outcome.name}” ({outcome.correct_count} of {outcome.evaluated_count}"
        f"{'' if outcome.has_test_images else ' left-out training images'})"
        for outcome in failing[:_MAX_LISTED_CLASSES]
    )
    if len(failing) > _MAX_LISTED_CLASSES:
        prefix = "The worst are"
    else:
        prefix = "That is" if len(failing) == 1 else "They are"
    return [f"{subject} fewer than half of the images right{zero_clause}. {prefix} {listing}."]


def describe_absorbed_classes(outcomes: Sequence[ClassOutcome]) -> list[str]:
    """Name the seen classes that are most often misclassified as one unseen class."""
    return [
        f"The unseen class “{unseen_name}” swallows the seen “{seen.name}”: {error_count} of "
        f"{seen.evaluated_count} {'test' if seen.has_test_images else 'left-out training'} images."
        for seen, unseen_name, error_count in _find_absorptions(outcomes)[:_MAX_LISTED_CLASSES]
    ]


def describe_next_steps(
    outcomes: Sequence[ClassOutcome], similar_pairs: Sequence[tuple[str, str]]
) -> list[str]:
    """Name the classes that would gain most from more images or a better description.

    `similar_pairs` are unseen classes without images whose classifier weights are similar.
    """
    sentences = []
    weak = _filter_by_accuracy(outcomes, _WEAK_ACCURACY)
    # An unseen class costs its own error rate, and that of the seen classes that it absorbs.
    error_rates = Counter(
        {outcome.name: int(100 - (outcome.accuracy or 0)) for outcome in weak if outcome.unseen}
    )
    absorbed_rates = Counter[str]()
    for seen, unseen_name, error_count in _find_absorptions(outcomes):
        absorbed_rates[unseen_name] += 100 * error_count // seen.evaluated_count
    if costs := (error_rates + absorbed_rates).most_common(_MAX_LISTED_CLASSES):
        listing = _format_names([name for name, _ in costs])
        sentences.append(
            f"Of the unseen classes, most is lost through {listing}: a few photographs "
            "would help, or a description that tells look-alikes apart."
        )
    if similar_pairs:
        listing = ", ".join(
            f"“{first}” from “{second}”" for first, second in similar_pairs[:_MAX_LISTED_CLASSES]
        )
        sentences.append(
            "Of the classes without images, photographs or a description may help most to tell "
            f"{listing}."
        )
    weak_seen = [outcome for outcome in weak if not outcome.unseen]
    if weak_seen:
        weak_seen.sort(key=_estimate_image_benefit, reverse=True)
        listing = ", ".join(
            f"“{outcome.name}” (has {outcome.training_count})"
            for outcome in weak_seen[:_MAX_LISTED_CLASSES]
        )
        sentences.append(f"Of the seen classes, more photographs would help most for {listing}.")
    return sentences


def describe_label_errors(label_errors: Sequence[LabelError]) -> list[str]:
    """State the number of `label_errors`, and name the first."""
    if not label_errors:
        return ["No training image looks mislabelled."]
    count = len(label_errors)
    example = f"{label_errors[0].path}, which looks like “{label_errors[0].suggested_label}”"
    if count == 1:
        return [f"One training image is probably mislabelled: {example}."]
    return [f"{count:,} training images are probably mislabelled. The clearest is {example}."]


def _filter_by_accuracy(outcomes: Sequence[ClassOutcome], limit: float) -> list[ClassOutcome]:
    """Return the classes that have images and an accuracy below `limit`."""
    return [
        outcome for outcome in outcomes if outcome.accuracy is not None and outcome.accuracy < limit
    ]


def _estimate_image_benefit(outcome: ClassOutcome) -> float:
    """Return the smoothed error rate divided by the square root of the training image count."""
    return len(outcome.errors) / (outcome.evaluated_count + 2) / outcome.training_count**0.5


def _find_absorptions(outcomes: Sequence[ClassOutcome]) -> list[_Absorption]:
    """Return the absorptions by descending smoothed error rate."""
    unseen_names = {outcome.name for outcome in outcomes if outcome.unseen}
    absorptions = [
        _Absorption(outcome, predicted, count)
        for outcome in outcomes
        if not outcome.unseen
        for predicted, count in outcome.confusions
        if predicted in unseen_names
        and count >= max(_MIN_ABSORBED_COUNT, _MIN_ABSORBED_FRACTION * outcome.evaluated_count)
    ]
    return sorted(
        absorptions, key=lambda entry: -entry.error_count / (entry.seen.evaluated_count + 2)
    )


def _format_gain(gain: float) -> str:
    if abs(gain) < MIN_GAIN:
        return "nothing"
    return f"{gain:.1f} points" if gain > 0 else f"nothing (−{-gain:.1f} points)"


def _format_names(names: Sequence[str]) -> str:
    *leading, last = (f"“{name}”" for name in names)
    return f"{', '.join(leading)} and {last}" if leading else last
