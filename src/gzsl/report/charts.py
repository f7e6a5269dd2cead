"""Pixel geometry of the report's charts, which page.html renders as SVG."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from matplotlib.ticker import MaxNLocator

# The size of the SVG view box, and the edges of the plot area within it.
WIDTH, HEIGHT = 400, 270
LEFT, RIGHT, TOP, BOTTOM = 46, 388, 10, 230
_AXIS_MARGIN = 0.03  # as a fraction of the data range
_MAX_TICK_INTERVALS = 6
_RELIABILITY_BIN_COUNT = 10
_MAX_BUBBLE_RADIUS = 11
Values = Sequence[float] | np.ndarray


@dataclass(frozen=True)
class Axis:
    """A linear map from the data range [low, high] to the pixel range [start, end]."""

    low: float
    high: float
    start: int
    end: int

    @classmethod
    def from_values(cls, values: Values, start: int, end: int) -> Axis:
        """Return an axis that covers `values` with a margin."""
        low, high = float(min(values)), float(max(values))
        margin = _AXIS_MARGIN * (high - low) or 1.0
        return cls(low - margin, high + margin, start, end)

    def __call__(self, value: float) -> float:
        """Return the pixel coordinate of `value`."""
        fraction = (float(value) - self.low) / (self.high - self.low)
        return round(self.start + fraction * (self.end - self.start), 1)

    def compute_ticks(self) -> list[tuple[float, str]]:
        """Return (pixel coordinate, label) at multiples of 1, 2 or 5 times a power of ten."""
        locator = MaxNLocator(_MAX_TICK_INTERVALS, steps=[1, 2, 5, 10])
        values = locator.tick_values(self.low, self.high)
        return [
            (self(value), f"{value:z.6g}") for value in values if self.low <= value <= self.high
        ]


@dataclass
class Chart:
    """The axes of a chart, and its elements in pixel coordinates."""

    title: str
    x_label: str
    y_label: str
    x: Axis
    y: Axis
    lines: dict[str, str] = field(default_factory=dict)  # SVG `points` by series name
    # (x, y, color index, is hollow)
    points: list[tuple[float, float, int, bool]] = field(default_factory=list)
    legend: list[str] = field(default_factory=list)
    marker: tuple[float, float] | None = None
    bubbles: list[tuple[float, float, float]] = field(default_factory=list)  # (x, y, radius)
    has_diagonal: bool = False


def _create_chart(title: str, x_label: str, y_label: str, xs: Values, ys: Values) -> Chart:
    x_axis = Axis.from_values(xs, LEFT, RIGHT)
    y_axis = Axis.from_values(ys, BOTTOM, TOP)
    return Chart(title, x_label, y_label, x_axis, y_axis)


def build_line_chart(
    title: str, x_label: str, y_label: str, xs: Values, series: Mapping[str, Values]
) -> Chart:
    """Return a chart with one line for each of `series`, which are y values at `xs` by name."""
    chart = _create_chart(title, x_label, y_label, xs, np.concatenate(list(series.values())))
    for name, ys in series.items():
        chart.lines[name] = " ".join(
            f"{chart.x(x)},{chart.y(y)}" for x, y in zip(xs, ys, strict=True)
        )
    chart.legend = list(series) if len(series) > 1 else []
    return chart


def build_reliability_chart(
    confidence: np.ndarray, correct: np.ndarray, weights: np.ndarray
) -> Chart:
    """Return a reliability diagram: weighted accuracy against confidence, in ten bins.

    All arguments are `(n,)`. The area of a bin's bubble is proportional to its total weight.
    """
    title = "Reliability: on the diagonal, probabilities are right"
    chart = _create_chart(title, "stated probability, %", "accuracy, %", [0, 100], [0, 100])
    bins = np.minimum((confidence * _RELIABILITY_BIN_COUNT).astype(int), _RELIABILITY_BIN_COUNT - 1)
    bin_indices = np.unique(bins, return_inverse=True)[1]  # omits empty bins
    bin_weights = np.bincount(bin_indices, weights)
    xs = 100 * np.bincount(bin_indices, weights * confidence) / bin_weights
    ys = 100 * np.bincount(bin_indices, weights * correct) / bin_weights
    radii = np.maximum(_MAX_BUBBLE_RADIUS * np.sqrt(bin_weights / bin_weights.sum()), 1).round(1)
    chart.bubbles = list(zip(map(chart.x, xs), map(chart.y, ys), radii.tolist(), strict=True))
    chart.has_diagonal = True
    return chart


def build_feature_map(
    title: str, embeddings: np.ndarray, labels: np.ndarray, is_synthetic: np.ndarray
) -> Chart:
    """Return a scatter plot of `embeddings` `(n, dim)`, colored by `labels` `(n,)`.

    The axes are the first two principal components of the class means, or of all rows if there are
    at most two classes. Rows in the mask `is_synthetic` `(n,)` are drawn hollow.
    """
    class_names, class_indices = np.unique(labels, return_inverse=True)
    means = np.stack(
        [embeddings[class_indices == index].mean(axis=0) for index in range(len(class_names))]
    )
    samples = means if len(means) > 2 else embeddings
    components = np.linalg.svd(samples - samples.mean(axis=0), full_matrices=False)[2]
    xs, ys = np.resize(components, (2, embeddings.shape[1])) @ embeddings.T
    chart = _create_chart(title, "first principal direction", "second", xs, ys)
    rows = zip(xs, ys, class_indices.tolist(), is_synthetic.tolist(), strict=True)
    chart.points = [(chart.x(x), chart.y(y), color, is_hollow) for x, y, color, is_hollow in rows]
    chart.legend = list(class_names)
    return chart
