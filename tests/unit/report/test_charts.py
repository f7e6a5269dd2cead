"""Chart geometry."""

import numpy as np
import pytest

from gzsl.report.charts import Axis, build_reliability_chart


def test_reliability_chart_matches_a_worked_example():
    confidence = np.array([0.92, 0.98, 0.5, 0.5])
    correct = np.array([1, 0, 1, 1])
    chart = build_reliability_chart(confidence, correct, np.array([1.0, 1, 4, 4]))
    expected_centers = [(chart.x(50), chart.y(100)), (chart.x(95), chart.y(50))]
    assert [bubble[:2] for bubble in chart.bubbles] == expected_centers
    assert chart.bubbles[0][2] == pytest.approx(2 * chart.bubbles[1][2], abs=0.1)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([0, 100], ["0", "20", "40", "60", "80", "100"]),
        ([-0.31, 0.12], ["-0.3", "-0.2", "-0.1", "0", "0.1"]),
        ([7, 7], ["6", "6.5", "7", "7.5", "8"]),
    ],
)
def test_ticks_are_round_values_within_the_axis(values, expected):
    axis = Axis.from_values(values, 0, 400)
    assert axis.compute_ticks() == [(axis(float(label)), label) for label in expected]
