"""Parsing of one attribute column as numbers or as categories."""

import re
from collections import Counter
from unicodedata import normalize

import numpy as np

from gzsl.datasets.tabular.cells import normalize_missing_cells, parse_number
from gzsl.datasets.tabular.table import Table, normalize_header
from gzsl.errors import format_suggestion, format_truncated_list

_NUMERIC_PREFIX = re.compile(r"[^\w\s]{0,2} ?\d")
_UNIT_AFFIX = re.compile(r"^[^\d+\-−.,]*|[^\d%]*$")
_MAX_ERRORS_PER_COLUMN = 5  # further invalid cells are listed by row number only


def split_categories(cell: str, separators: str = "|,;") -> list[str]:
    """Split `cell` at any of `separators`, and normalize case, width and a trailing full stop."""
    parts = re.split(f"[{separators}]", normalize("NFKC", cell))
    return [category for part in parts if (category := normalize_header(part).rstrip("."))]


def is_numeric_column(cells: list[str], decimal_marks: set[str]) -> bool:
    """Return whether at least half of the non-blank `cells` are numbers or start with one."""
    non_blank_cells = [cell for cell in cells if cell]
    numeric_count = sum(
        bool(_NUMERIC_PREFIX.match(cell)) or parse_number(cell, decimal_marks) is not None
        for cell in non_blank_cells
    )
    return 2 * numeric_count >= len(non_blank_cells)


def read_numbers(
    table: Table, header: str, decimal_marks: set[str], allow_unit: bool
) -> np.ndarray:
    """Return the column `header` as `(classes, 1)`, with NaN for missing values.

    With `allow_unit`, a prefix or suffix that all cells share, such as 'kg', is removed. Invalid
    cells and inconsistent percent signs are recorded in `table.errors`.
    """
    cells = normalize_missing_cells(table.columns[header])
    if allow_unit:
        units = {"".join(_UNIT_AFFIX.findall(cell)).strip() for cell in cells if cell}
        if len(units) == 1:
            cells = [_UNIT_AFFIX.sub("", cell) or cell for cell in cells]
    values = np.full(len(cells), np.nan)
    errors = []
    for index, cell in enumerate(cells):
        try:
            if (value := parse_number(cell, decimal_marks) if cell else np.nan) is None:
                raise ValueError(
                    f"{cell!r} is not a number. Correct it, leave it blank if unknown, or say how "
                    f"to read the column: set data.columns to {{{header!r}: category}}, number "
                    "(with one unit) or ignore"
                )
            values[index] = value
        except ValueError as error:
            errors.append((index, str(error)))
    errors += _find_percent_sign_errors(cells, values)
    for index, message in errors[:_MAX_ERRORS_PER_COLUMN]:
        table.add_error(index, f"in the numeric column {header!r}, {message}")
    if row_numbers := [table.rows[index] for index, _ in errors[_MAX_ERRORS_PER_COLUMN:]]:
        listing = format_truncated_list(row_numbers)
        table.add_error(None, f"column {header!r} has such cells in the rows {listing} too")
    return values[:, None]


def _find_percent_sign_errors(cells: list[str], values: np.ndarray) -> list[tuple[int, str]]:
    """Return (index, message) for each non-zero cell that differs from the majority in its '%'."""
    indices = np.flatnonzero(np.nan_to_num(values)).tolist()
    if not indices:
        return []
    expected = Counter(cells[index].endswith("%") for index in indices).most_common(1)[0][0]
    message = "lacks the % sign" if expected else "has a % sign where other cells have none"
    return [
        (index, f"{cells[index]!r} {message}")
        for index in indices
        if cells[index].endswith("%") != expected
    ]


def read_categories(table: Table, header: str, categories: list[str]) -> np.ndarray:
    """Return the column `header` multi-hot encoded, `(classes, categories)`; NaN where missing.

    A value that is not one of `categories` is recorded in `table.errors`.
    """
    raw_cells = table.columns[header]
    category_indices = {category: index for index, category in enumerate(categories)}
    values = np.full((len(raw_cells), len(categories)), np.nan)
    for index, cell in enumerate(normalize_missing_cells(raw_cells)):
        # Try the raw cell first: a stored category may contain a comma, or be 'unknown'.
        cell_categories = split_categories(raw_cells[index], "|")
        if not category_indices.keys() >= set(cell_categories):
            cell_categories = split_categories(cell)
        if cell_categories:
            values[index] = 0
        for category in cell_categories:
            if category in category_indices:
                values[index, category_indices[category]] = 1
            else:
                table.add_error(
                    index,
                    f"the model has no {header!r} called {category!r}"
                    f"{format_suggestion(category, categories)}; "
                    f"it knows {format_truncated_list(categories)}",
                )
    return values
