"""`Table`, which holds a user's table and its validation errors, and header detection."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from gzsl.datasets.tabular import file_formats
from gzsl.datasets.tabular.cells import parse_number
from gzsl.datasets.tabular.file_formats import DELIMITERS, HEADER_SEARCH_ROWS, Grid, Rows
from gzsl.errors import GzslError, format_truncated_list

if TYPE_CHECKING:
    import pandas as pd

TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet")
_MAX_LISTED_ERRORS = 50
KeyPredicate = Callable[[str], bool]  # whether a cell names an existing directory or file


@dataclass(frozen=True)
class Table:
    """Columns of stripped text by normalized header, and the validation errors found so far."""

    source: str  # the file name, for error messages
    key: str  # the header of the column that identifies a row
    columns: dict[str, list[str]]
    rows: list[int]  # the one-based number of each row in the file, for error messages
    errors: list[str] = field(default_factory=list)  # shared with tables derived from this one

    @property
    def keys(self) -> list[str]:
        """The cells of the key column."""
        return self.columns[self.key]

    def select_rows(self, indices: Sequence[int]) -> Table:
        """Return a table of the rows at `indices`."""
        columns = {name: [cells[i] for i in indices] for name, cells in self.columns.items()}
        return replace(self, columns=columns, rows=[self.rows[i] for i in indices])

    def append_keys(self, keys: Sequence[str]) -> Table:
        """Return a table with an additional, otherwise blank row numbered 0 for each of `keys`."""
        blanks = [""] * len(keys)
        columns = {
            name: [*cells, *(keys if name == self.key else blanks)]
            for name, cells in self.columns.items()
        }
        return replace(self, columns=columns, rows=self.rows + [0] * len(keys))

    def add_error(self, index: int | None, message: str) -> None:
        """Record an error of the row at `index`, or of the whole table if `index` is None."""
        row_number = 0 if index is None else self.rows[index]
        self.errors.append(f"row {row_number}: {message}" if row_number else message)

    def raise_if_errors(self) -> None:
        """Raise one `GzslError` that lists the recorded errors, if there are any."""
        error_count = len(self.errors)
        if error_count == 1:
            raise GzslError(f"{self.source}, {self.errors[0]}")
        if error_count:
            listing = "\n  ".join(self.errors[:_MAX_LISTED_ERRORS])
            is_truncated = error_count > _MAX_LISTED_ERRORS
            qualifier = f", of which the first {_MAX_LISTED_ERRORS}" if is_truncated else ""
            raise GzslError(f"{self.source} has {error_count} problems{qualifier}:\n  {listing}")


class _HeaderPosition(NamedTuple):
    match_count: int  # distinct cells of the key column that satisfy the key predicate
    row: int
    key_column: int


def normalize_name(name: str) -> str:
    """Return `name` stripped and in NFC, since macOS decomposes accents in file names."""
    return unicodedata.normalize("NFC", name.strip())


def normalize_header(header: str) -> str:
    """Return `header` in NFC, case-folded, and with whitespace collapsed to single spaces."""
    return " ".join(normalize_name(header).casefold().split())


def read_table(path: Path, key_headers: Sequence[str], is_key: KeyPredicate | None = None) -> Table:
    """Read a CSV, TSV, .xlsx, Parquet, JSON or text file.

    The key column is the one in which most cells satisfy `is_key`, or else the one named by the
    earliest of `key_headers`. Malformed rows are recorded in `Table.errors`. Raise `GzslError` if
    the file is missing, unreadable or too large, or has no header or no rows.
    """
    if not path.is_file():
        raise GzslError(f"{path} does not exist or is not a file")
    file_formats.check_size(path, path.stat().st_size, file_formats.MAX_BYTES, "bytes")
    return _build_table(str(path), _read_grids(path, key_headers), key_headers, is_key)


def convert_records_to_table(
    records: Sequence[Mapping[str, object]] | pd.DataFrame, key_headers: Sequence[str]
) -> Table:
    """Convert `records` as `read_table` does a file. A frame's index may be the key column."""
    import pandas as pd

    source = "the given table"
    grid = file_formats.convert_frame_to_grid(pd.DataFrame(records, dtype=object), source)
    return _build_table(source, [grid], [*key_headers, "index"], None)


def _read_grids(path: Path, key_headers: Sequence[str]) -> list[Grid]:
    """Return one grid for each worksheet, or a single grid for any other format."""

    def get_header_width(rows: Rows) -> int:
        position = _find_header_by_name(rows, key_headers)
        return len(rows[position.row]) if position else 0

    match path.suffix.lower():
        case ".xlsx":
            from gzsl.datasets.tabular.workbooks import read_sheet_grids  # slow to import

            return read_sheet_grids(path)
        case ".parquet":
            return [file_formats.read_parquet_grid(path)]
        case ".json":
            return [file_formats.read_json_grid(path)]
        case ".xls" | ".ods" | ".numbers":
            raise GzslError(f"{path} is in a format that gzsl cannot read: save it as .xlsx or CSV")
        case ".txt":  # CSV if it has a header, and otherwise one key per line
            lines = file_formats.read_lines(path)
            has_header = any(
                get_header_width([line.split(delimiter) for line in lines[:HEADER_SEARCH_ROWS]])
                for delimiter in DELIMITERS
            )
            if not has_header:
                rows = ([line] for line in [key_headers[0], *lines])
                return [Grid(file_formats.convert_rows_to_text(rows))]
    return [file_formats.read_csv_grid(path, get_header_width)]


def _build_table(
    source: str, grids: Iterable[Grid], key_headers: Sequence[str], is_key: KeyPredicate | None
) -> Table:
    position, grid = _select_grid(source, grids, key_headers, is_key)
    _fill_merged_ranges(grid, position.row + 1)
    header = [normalize_header(cell) for cell in grid.rows[position.row]]
    width = max([position.key_column, *(index for index, name in enumerate(header) if name)]) + 1
    errors = [
        f"the header repeats the column {name!r}: rename or delete one"
        for name, count in Counter(header).items()
        if name and count > 1
    ]
    rows_by_number = {}
    for row_number, row in enumerate(grid.rows[position.row + 1 :], position.row + 2):
        # A pasted Markdown code fence would otherwise be read as a class name.
        if not any(row) or row[0].startswith("```"):
            continue
        if any(row[width:]) or len(row) < width:
            errors.append(
                f"row {row_number}: {len(row)} cells under a header of {width}. "
                "Give each row one cell a column, and quote cells that hold the separator"
            )
        else:
            rows_by_number[row_number] = row[:width]
    names = [name or f"unnamed: {index}" for index, name in enumerate(header)]
    transposed = zip(*rows_by_number.values(), strict=True)
    columns = {
        name: list(cells)
        for name, header_cell, cells in zip(names, header, transposed, strict=False)
        if header_cell or any(cells)
    }
    table = Table(source, names[position.key_column], columns, list(rows_by_number), errors)
    if not rows_by_number:
        table.raise_if_errors()
        raise GzslError(f"{source} has no rows below its header")
    return table


def _select_grid(
    source: str, grids: Iterable[Grid], key_headers: Sequence[str], is_key: KeyPredicate | None
) -> tuple[_HeaderPosition, Grid]:
    """Return the grid with the most matching keys; on a tie, the one with `key_headers[0]`."""
    candidates = [
        (position, grid)
        for grid in grids
        if (position := _find_header(grid.rows, key_headers, is_key))
    ]
    if not candidates:
        raise GzslError(
            f"{source} has no header row with a column named {key_headers[0]!r}: add that row, or "
            "rename the column"
        )
    max_match_count = max(position.match_count for position, _ in candidates)
    candidates = [
        (position, grid) for position, grid in candidates if position.match_count == max_match_count
    ]
    preferred = [
        (position, grid)
        for position, grid in candidates
        if _find_header_by_name(grid.rows, key_headers[:1])
    ]
    candidates = preferred or candidates
    if len(candidates) > 1:
        sheet_names = format_truncated_list(grid.sheet_name for _, grid in candidates)
        raise GzslError(f"{source}: the sheets {sheet_names} could all be the table. Keep one")
    return candidates[0]


def _fill_merged_ranges(grid: Grid, first_data_row: int) -> None:
    """Copy each merged cell's value to its whole range, from `first_data_row` on, in place."""
    for top, bottom, left, right in grid.merged_ranges:
        if first_data_row <= top < len(grid.rows) and left < len(grid.rows[top]):
            for row in grid.rows[top : bottom + 1]:
                row[left : right + 1] = [grid.rows[top][left]] * len(row[left : right + 1])


def _find_header(
    rows: Rows, key_headers: Sequence[str], is_key: KeyPredicate | None
) -> _HeaderPosition | None:
    """Locate the header by name, unless another column has more cells that satisfy `is_key`."""
    by_name = _find_header_by_name(rows, key_headers)
    if is_key is None:
        return by_name

    def count_matches(column: int, start: int) -> int:
        return sum(map(is_key, {row[column] for row in rows[start:] if column < len(row)}))

    if by_name is not None:
        by_name = by_name._replace(match_count=count_matches(by_name.key_column, by_name.row + 1))
        if 2 * by_name.match_count > len(rows) - by_name.row:
            return by_name
    column_count = max(map(len, rows), default=0)
    match_counts = [count_matches(column, 0) for column in range(column_count)]
    max_match_count = max(match_counts, default=0)
    if max_match_count <= (by_name.match_count if by_name else 0):
        return by_name
    key_column = match_counts.index(max_match_count)
    first_key_row = next(
        index for index, row in enumerate(rows) if key_column < len(row) and is_key(row[key_column])
    )
    if by_name is not None and by_name.row < first_key_row:
        if key_column < len(rows[by_name.row]):
            return _HeaderPosition(max_match_count, by_name.row, key_column)
        return by_name
    # The header is the preceding row with the most text cells. First cells are not counted: that of
    # a header may be blank, and in a single-column grid it cannot be distinguished from a key.
    text_counts = [
        _count_text_cells(row[1:]) if key_column < len(row) else 0
        for row in rows[: min(first_key_row, HEADER_SEARCH_ROWS)]
    ]
    if not any(text_counts):
        return by_name
    return _HeaderPosition(max_match_count, text_counts.index(max(text_counts)), key_column)


def _count_text_cells(cells: list[str]) -> int:
    """Return the number of `cells` that are neither blank nor numeric."""
    return sum(bool(cell) and parse_number(cell, {"."}) is None for cell in cells)


def _find_header_by_name(rows: Rows, key_headers: Sequence[str]) -> _HeaderPosition | None:
    """Locate the leading row that contains one of `key_headers` and has the most non-blank cells.

    A title that contains such a word has fewer cells. For any but the first of `key_headers`, the
    row must also have more cells than every row above it.
    """
    leading_rows = [list(map(normalize_header, row)) for row in rows[:HEADER_SEARCH_ROWS]]
    cell_counts = [sum(map(bool, row)) for row in leading_rows]
    for key in key_headers:
        if candidates := [index for index, row in enumerate(leading_rows) if key in row]:
            index = max(candidates, key=cell_counts.__getitem__)
            if key == key_headers[0] or cell_counts[index] > max(cell_counts[:index], default=0):
                return _HeaderPosition(0, index, leading_rows[index].index(key))
    return None
