"""Escaping of cells that a spreadsheet program would evaluate."""

import pytest

from gzsl.io.spreadsheet import escape_spreadsheet_cell


@pytest.mark.parametrize(
    ("cell", "expected"), [("@a", "'@a"), ("-2+3", "'-2+3"), ("-2", "-2"), ("파랑", "파랑")]
)
def test_only_formulas_are_escaped(cell, expected):
    assert escape_spreadsheet_cell(cell) == expected
