"""The report's opening sentences: the model's test metrics against chance and zero-shot."""

from collections.abc import Sequence

from gzsl.report.gains import Details, Gain, Scores, Verdict, get_gain

_ZERO_SHOT_TITLES = {
    "zero_shot": "plain zero-shot",
    "zero_shot_own_prompt": "zero-shot with the model's own prompts",
}
_TEST_IMAGES_PER_CLASS = 10  # advised for measuring a class


def describe_quality(scores: Scores, details: Details, has_class_table: bool) -> list[str]:
    """Return the opening sentences. The first has the accuracies and any negative verdict.

    `has_class_table` says that the model uses attributes, which zero-shot does not.
    """
    if scores["accuracy"] is None:
        return [
            "There are no test images, so the model's accuracy is not measured, and it may be no "
            "better than chance or than zero-shot.",
            *_describe_estimate(scores, details),
        ]
    chance_verdict = _compare_with_chance(scores, details)
    gains = _get_zero_shot_gains(scores, details)
    sentences = [_format_first_sentence(scores, details, chance_verdict, gains)]
    if scores["H"] is not None:
        low, high = details["intervals"]["H"]
        sentences.append(
            f"The model gets {scores['S']:.0f}% of seen and {scores['U']:.0f}% of unseen classes' "
            f"test images right: H is {scores['H']:.1f} (95% interval {low:.0f} to {high:.0f})."
        )
    chance = details["chance"]
    if chance_verdict is not Verdict.BETTER or scores["accuracy"] <= chance["accuracy"]:
        sentences.append(
            f"Always answering the most frequent class has an accuracy of {chance['accuracy']:.1f}%"
            f" and a balanced accuracy of {chance['balanced_accuracy']:.1f}%."
        )
    if not gains:
        sentences.append("No language model was used, so there is no zero-shot to compare.")
    else:
        sentences.append(_describe_zero_shot(scores, gains))
        if {chance_verdict, *(gain.verdict for gain in gains)} == {Verdict.BETTER}:
            sentences.append(_attribute_gains(gains, details, has_class_table))
        else:
            differences = _join_phrases([gain.format_difference() for gain in gains])
            sentences.append(f"The model differs from that by {differences}.")
    return sentences + _describe_estimate(scores, details)


def _compare_with_chance(scores: Scores, details: Details) -> Verdict:
    """Compare by balanced accuracy, in which every constant answer scores at most 100 / classes."""
    counts = details["counts"]
    accuracy = scores["balanced_accuracy"]
    if counts["tested_classes"] == 1:  # a constant answer scores 100, as a perfect model does
        is_above_uniform = accuracy > round(100 / counts["classes"], 2)
        return Verdict.INCONCLUSIVE if is_above_uniform else Verdict.NO_BETTER
    chance = details["chance"]["balanced_accuracy"]
    if accuracy <= chance:
        return Verdict.NO_BETTER
    low, _ = details["intervals"]["balanced_accuracy"]
    return Verdict.BETTER if low > chance else Verdict.INCONCLUSIVE


def _get_zero_shot_gains(scores: Scores, details: Details) -> list[Gain]:
    """Return the gain over the better zero-shot entry in each accuracy and H, where measured."""
    gains = [
        get_gain(scores, details, _select_zero_shot(scores, metric), metric)
        for metric in ("accuracy", "balanced_accuracy", "H")
        if scores["zero_shot"][metric] is not None
    ]
    # On a balanced test set the two accuracies are equal, and one comparison is enough.
    if len({(gain.reference_value, gain.value, gain.verdict) for gain in gains[:2]}) == 1:
        del gains[0]
    return gains


def _select_zero_shot(scores: Scores, metric: str) -> str:
    """Return the key of the zero-shot entry that is higher in `metric`; the plain one on a tie."""
    return max(_ZERO_SHOT_TITLES, key=lambda name: scores[name][metric])


def _format_first_sentence(
    scores: Scores, details: Details, chance_verdict: Verdict, gains: Sequence[Gain]
) -> str:
    counts = details["counts"]
    image_count = _format_count(counts["test_images"], "test image")
    measurement = (
        f"accuracy is {scores['accuracy']:.1f}% and its balanced accuracy "
        f"{scores['balanced_accuracy']:.1f}% on {image_count}"
    )
    if counts["tested_classes"] < counts["classes"]:
        measurement += (
            f"; these figures cover only the {counts['tested_classes']:,} of {counts['classes']:,} "
            "classes with test images"
        )
    clauses = []
    if references := _list_references(Verdict.NO_BETTER, chance_verdict, gains):
        clauses.append(f"is no better than {references}")
    if references := _list_references(Verdict.INCONCLUSIVE, chance_verdict, gains):
        clauses.append(f"may be no better than {references} (the test images are too few to tell)")
    if not clauses:
        return f"The model's {measurement}."
    return f"The model {', and '.join(clauses)}: its {measurement}."


def _list_references(verdict: Verdict, chance_verdict: Verdict, gains: Sequence[Gain]) -> str:
    """Name the references against which the model has `verdict`, with the metrics if only some."""
    references = ["chance"] if chance_verdict is verdict else []
    if metrics := [gain.title for gain in gains if gain.verdict is verdict]:
        qualifier = "" if len(metrics) == len(gains) else f" in {_join_phrases(metrics)}"
        references.append(f"zero-shot{qualifier}")
    return " or than ".join(references)


def _describe_zero_shot(scores: Scores, gains: Sequence[Gain]) -> str:
    values: dict[str, list[str]] = {}
    for gain in gains:
        title = _ZERO_SHOT_TITLES[_select_zero_shot(scores, gain.metric)]
        values.setdefault(title, []).append(f"{gain.reference_value:.1f} in {gain.title}")
    clauses = [f"{title} scores {_join_phrases(phrases)}" for title, phrases in values.items()]
    return f"On the same images, {', and '.join(clauses)}."


def _attribute_gains(gains: Sequence[Gain], details: Details, has_class_table: bool) -> str:
    counts = details["counts"]
    scope = ", for the tested classes," if counts["tested_classes"] < counts["classes"] else ""
    cause = "your photographs and the class table" if has_class_table else "your photographs"
    amounts = [
        f"{gain.value:.1f} points of {gain.title} (95% interval {gain.low:.1f} to {gain.high:.1f})"
        for gain in gains
    ]
    return f"So{scope} {cause} add {_join_phrases(amounts)}."


def _describe_estimate(scores: Scores, details: Details) -> list[str]:
    """State the validation estimate where no test metric replaces it, or why there is none."""
    estimate = scores["validation"]
    has_unseen = details["counts"]["unseen_classes"] > 0
    if scores["H" if has_unseen else "accuracy"] is not None:
        return []
    if estimate["H"] is None:
        return _describe_missing_estimate(details)
    if not has_unseen:
        return [f"Validation estimates its balanced accuracy at about {estimate['S']:.0f}%."]
    return [
        "Without test images of both seen and unseen classes, H is an estimate from the seen "
        f"classes: about {estimate['H']:.0f} (90% interval {estimate['H_low']:.0f} to "
        f"{estimate['H_high']:.0f})."
    ]


def _describe_missing_estimate(details: Details) -> list[str]:
    """Say how many labels would give an estimate, or a measurement if the classes are too few."""
    requirements = details["estimate_requirements"]
    counts = details["counts"]
    sentence = (
        "The labels are too few for validation, so this report gives no estimate: one needs "
        f"{requirements['seen_classes']:,} classes with "
        f"{_format_count(requirements['images_per_class'], 'training image')} each"
    )
    if counts["classes"] >= requirements["seen_classes"]:
        additional = _format_count(requirements["additional_labels"], "more label")
        return [f"{sentence}, which is at least {additional}."]
    label_count = _TEST_IMAGES_PER_CLASS * (counts["classes"] - counts["tested_classes"])
    return [
        f"{sentence}.",
        f"To measure the model instead, add {_TEST_IMAGES_PER_CLASS} test images for each class "
        f"that has none, which is {label_count:,} more labels.",
    ]


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _join_phrases(phrases: Sequence[str]) -> str:
    *leading, last = phrases
    return f"{', '.join(leading)} and {last}" if leading else last
