"""The report's table of metrics: the model, its reference classifiers and the estimate."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gzsl.metrics.accuracy import ACCURACY_NAMES, TEST_NAMES
from gzsl.report.gains import Details, Scores, format_metric_name

_REFERENCE_TITLES = {
    "zero_shot": "Plain zero-shot, test",
    "zero_shot_own_prompt": "Zero-shot with the model's own prompts, test",
    "without_unlabelled": "Without the unlabelled images, test",
    "baseline": "Gaussian baseline, test",
}
_ACCURACY_LEGEND = (
    "Accuracy: the share of test images that are right, choosing among all classes. Balanced "
    "accuracy: its mean over the classes with test images."
)
_UNSEEN_LEGEND = (
    "U and S: accuracy per class on unseen and on seen classes, choosing among all. H: their "
    "harmonic mean. zsl: U among the unseen classes alone. ausuc: the area under the seen–unseen "
    "curve."
)
_TEST_LEGEND = "Test ranges are 95% intervals for other images of these classes."
_ESTIMATE_LEGEND = "The estimate uses no test image."
_ESTIMATE_INTERVAL_LEGEND = (
    "In it, seen classes play unseen in turn, and its 90% interval allows for which were drawn."
)


@dataclass(frozen=True)
class ScoreRow:
    title: str
    cells: list[tuple[float | None, Sequence[float] | None]]  # (value, interval) for each column


@dataclass(frozen=True)
class ScoreTable:
    columns: list[str]
    rows: list[ScoreRow]
    legend: list[str]


def build_score_table(scores: Scores, details: Details) -> ScoreTable:
    """Return the rows that have a value. Without unseen classes, the columns are the accuracies."""
    has_unseen = details["counts"]["unseen_classes"] > 0
    names = TEST_NAMES if has_unseen else ACCURACY_NAMES
    rows: list[ScoreRow] = []
    legend = [_ACCURACY_LEGEND, _UNSEEN_LEGEND] if has_unseen else [_ACCURACY_LEGEND]

    def add_row(title: str, values: Mapping[str, Any], intervals: Mapping[str, Any]) -> None:
        cells = [(values.get(name), intervals.get(name)) for name in names]
        if any(value is not None for value, _ in cells):
            rows.append(ScoreRow(title, cells))

    add_row("This model, test", scores, details["intervals"])
    for key, title in _REFERENCE_TITLES.items():
        add_row(title, scores.get(key, {}), details.get(f"{key}_intervals", {}))
    if rows:
        legend.append(_TEST_LEGEND)
    estimate = scores["validation"]
    if estimate["H"] is not None:
        legend.append(_ESTIMATE_LEGEND)
        if has_unseen:
            legend.append(_ESTIMATE_INTERVAL_LEGEND)
        # If every class is seen, S is the balanced accuracy.
        values = estimate if has_unseen else {"balanced_accuracy": estimate["S"]}
        interval = (estimate["H_low"], estimate["H_high"])
        add_row("This model, validation estimate", values, {"H": interval})
    return ScoreTable([format_metric_name(name) for name in names], rows, legend)
