"""Detection of spreadsheet summary rows, as distinct from classes with names such as 'Max'."""

import re
import statistics
from collections.abc import Callable, Iterable, Sequence

from gzsl.datasets.class_table.class_names import normalize_spelling
from gzsl.datasets.tabular.cells import (
    BOOLEAN_LITERALS,
    UNCOMPUTED,
    detect_decimal_marks,
    normalize_missing_cells,
    parse_number,
)
from gzsl.datasets.tabular.table import Table, normalize_name

_AGGREGATE_LABEL = re.compile(
    r"(?P<prefix>(grand|sub)[ -]?)?"
    r"(?P<function>total|sum|average|mean|count|median|min|max|st\.? ?dev)((?<=total)s)?"
    r"(?P<suffix> ?[:(\d].*)?"
)
_FORMULA = re.compile(rf"{UNCOMPUTED}|#[A-Z/0]+[!?]|=[A-Za-z.]+\(.*")
_AGGREGATES: dict[str, list[Callable[[list[float]], float]]] = {
    "total": [sum, len],
    "sum": [sum],
    "count": [len, sum],  # the sum counts the ones of a binary column
    "average": [statistics.fmean],
    "mean": [statistics.fmean],
    "median": [statistics.median],
    "min": [min],
    "max": [max],
}
_DEVIATIONS: list[Callable[[list[float]], float]] = [statistics.stdev, statistics.pstdev]
_MIN_DATA_ROWS = 2  # above a summary row


def report_summary_rows(table: Table, known_names: Iterable[str] = ()) -> list[int]:
    """Add an error to `table` for each trailing summary row, and return their indices.

    A row must be named like an aggregate and also have the cells of one. Rows whose key is in
    `known_names` are always classes.
    """
    known_spellings = {normalize_spelling(name) for name in known_names}
    labels = _match_trailing_labels(table)
    data_indices = list(range(min(labels, default=0)))
    summary_indices = []
    for index, label in sorted(labels.items()):
        is_known = normalize_spelling(normalize_name(table.keys[index])) in known_spellings
        if is_known or not _is_summary_row(table, index, label, data_indices):
            data_indices.append(index)
            continue
        summary_indices.append(index)
        remedy = "delete it, or move it to the first row if it is a class"
        table.add_error(index, f"{table.keys[index]!r} looks like a summary row: {remedy}")
    return summary_indices


def _match_trailing_labels(table: Table) -> dict[int, re.Match[str]]:
    """Return by index the last rows that are named like an aggregate, also above a footnote."""
    labels = {}
    for index in reversed(range(len(table.rows))):
        cell_count = sum(bool(cells[index]) for cells in table.columns.values())
        if label := _AGGREGATE_LABEL.fullmatch(normalize_name(table.keys[index]).casefold()):
            labels[index] = label
        elif len(table.columns) == 1 or cell_count > 1:
            break
    return labels


def _is_summary_row(
    table: Table, index: int, label: re.Match[str], data_indices: Sequence[int]
) -> bool:
    """Return whether row `index` aggregates the rows `data_indices`."""
    if len(data_indices) < _MIN_DATA_ROWS:
        return False
    suffix = (label["suffix"] or "").strip()
    has_row_count = str(len(data_indices)) in re.findall(r"\d+", suffix)
    is_additive = label["function"] in ("total", "sum", "count")
    if label["prefix"] or suffix.startswith(":") or (is_additive and has_row_count):
        return True
    columns = [
        normalize_missing_cells(cells) for name, cells in table.columns.items() if name != table.key
    ]
    if any(_FORMULA.fullmatch(cells[index]) for cells in columns):
        return True

    numeric_columns: list[tuple[str, float | None, list[float]]] = []
    has_text = lacks_text = has_count = False
    for cells in columns:
        decimal_marks = detect_decimal_marks(cells)
        value = _parse_numeric_cell(cells[index], decimal_marks)
        parsed = [
            _parse_numeric_cell(cells[row], decimal_marks) for row in data_indices if cells[row]
        ]
        values = [entry for entry in parsed if entry is not None]
        has_text |= bool(cells[index]) and value is None
        if len(values) >= _MIN_DATA_ROWS:
            numeric_columns.append((cells[index], value, values))
        elif not values and parsed:
            has_count |= value is not None
            lacks_text |= not cells[index] and 2 * len(parsed) > len(data_indices)
    numeric_cells = [
        (cell, value, data) for cell, value, data in numeric_columns if value is not None
    ]
    if not numeric_cells:
        is_empty_total = bool(numeric_columns) and label["function"] in ("total", "sum")
        return not has_text and (has_count or is_empty_total)

    functions = _AGGREGATES.get(label["function"], _DEVIATIONS)
    is_aggregate = all(
        any(_equals_rounded(cell, value, function(data)) for function in functions)
        for cell, value, data in numeric_cells
    )
    # An outdated total no longer equals the sum, but still exceeds the rows above it.
    excesses = [value - max(data) for _, value, data in numeric_cells]
    exceeds_data = is_additive and min(excesses) >= 0 and max(excesses) > 0
    if has_text:
        return is_aggregate and exceeds_data and len(data_indices) > _MIN_DATA_ROWS
    return is_aggregate or exceeds_data or lacks_text or has_count


def _parse_numeric_cell(cell: str, decimal_marks: set[str]) -> float | None:
    """Return None for text and boolean words. An ambiguous cell is read with a decimal point."""
    if cell.isalpha() and cell.casefold() in BOOLEAN_LITERALS:
        return None
    return parse_number(cell, decimal_marks if len(decimal_marks) == 1 else {"."})


def _equals_rounded(cell: str, value: float, expected: float) -> bool:
    """Return whether `value` is `expected`, rounded to the decimals that `cell` shows."""
    decimals = re.search(r"[.,](\d+)", cell)
    digit_count = (len(decimals[1]) if decimals else 0) + 2 * cell.endswith("%")
    return abs(value - expected) <= 0.5 * 10.0**-digit_count + 1e-9 * abs(expected)
