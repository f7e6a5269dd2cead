"""In-place updates of docs/accuracy.md by the benchmarks."""

import re

import pytest

from benchmarks.measuring import ROOT
from benchmarks.pages import ACCURACY_PAGE, update_page

PAGE = """H is <!-- begin mean -->1.0<!-- end mean --> ± 0.1.

<!-- begin table -->

| old |

<!-- end table -->

<!-- begin other -->2.0<!-- end other -->
"""


@pytest.fixture
def page_path(tmp_path):
    path = tmp_path / "page.md"
    path.write_text(PAGE, encoding="utf-8")
    return path


def test_update_replaces_only_the_named_fragments_and_is_idempotent(page_path):
    table = "| a\\_b |\n| \\1 |\n"
    expected = PAGE.replace("1.0", "3.5").replace("| old |\n", table)
    for _ in range(2):
        update_page(page_path, {"mean": "3.5", "table": table})
        assert page_path.read_text(encoding="utf-8") == expected


@pytest.mark.parametrize(
    "markers",
    [
        "",
        "<!-- begin bad -->",
        "<!-- end bad -->",
        "<!-- end bad --><!-- begin bad -->",
        "<!-- begin bad --><!-- end bad -->" * 2,
    ],
)
def test_invalid_markers_raise_and_leave_the_page_unchanged(page_path, markers):
    page_path.write_text(PAGE + markers, encoding="utf-8")
    with pytest.raises(ValueError, match=r"page\.md: expected one <!-- begin bad -->"):
        update_page(page_path, {"mean": "3.5", "bad": "0"})
    assert page_path.read_text(encoding="utf-8") == PAGE + markers


@pytest.mark.parametrize("module", ["names", "grid", "attributes", "learning", "report"])
def test_accuracy_page_has_markers_for_exactly_the_fragments_of_each_benchmark(module):
    source = (ROOT / f"benchmarks/{module}.py").read_text(encoding="utf-8")
    page = ACCURACY_PAGE.read_text(encoding="utf-8")
    expected = re.findall(rf'"({module}\.\w+)":', source)
    marked = re.findall(rf"(?s)<!-- begin ({module}\.\w+) -->.*?<!-- end \1 -->", page)
    assert expected
    assert sorted(marked) == sorted(expected)
