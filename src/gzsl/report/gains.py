"""The model's gain over a reference classifier, in one metric on the same test images."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

Scores = Mapping[str, Any]  # the content of results/metrics.json
Details = Mapping[str, Any]  # the content of results/details.json
MIN_GAIN = 0.5  # in points; a smaller difference counts as none


class Verdict(Enum):
    """The result of comparing the model with a reference classifier."""

    NO_BETTER = auto()
    INCONCLUSIVE = auto()  # higher, but the 95% interval of the difference includes 0
    BETTER = auto()


@dataclass(frozen=True)
class Gain:
    """The difference from a reference classifier in one metric, in percentage points."""

    metric: str
    reference_value: float
    value: float  # the model's displayed value minus the reference's
    low: float  # of the paired 95% interval
    high: float

    @property
    def title(self) -> str:
        return format_metric_name(self.metric)

    @property
    def verdict(self) -> Verdict:
        if self.value < MIN_GAIN:
            return Verdict.NO_BETTER
        return Verdict.BETTER if self.low > 0 else Verdict.INCONCLUSIVE

    def format_difference(self) -> str:
        """Return the signed difference, the metric and the interval as a phrase."""
        interval = f"95% interval {self.low:+z.1f} to {self.high:+z.1f}"
        return f"{self.value:+z.1f} in {self.title} ({interval})".replace("-", "−")


def get_gain(scores: Scores, details: Details, reference: str, metric: str) -> Gain:
    """Return the gain in `metric` over the entry `reference` of `scores`. Neither may be None."""
    reference_value = scores[reference][metric]
    value = round(round(scores[metric], 1) - round(reference_value, 1), 1)
    low, high = details["difference_intervals"][reference][metric]
    return Gain(metric, reference_value, value, min(low, value), max(high, value))


def get_main_metric(scores: Scores) -> str | None:
    """Return "H" if it was measured, else "balanced_accuracy"; None without test images."""
    return next((name for name in ("H", "balanced_accuracy") if scores[name] is not None), None)


def format_metric_name(metric: str) -> str:
    """Return the display name of the key `metric`."""
    return metric.replace("_", " ")
