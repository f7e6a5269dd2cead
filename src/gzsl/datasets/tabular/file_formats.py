"""Readers that convert CSV, JSON and Parquet files and data frames to grids of text."""

import csv
import io
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from gzsl.errors import GzslError

if TYPE_CHECKING:
    import pandas as pd

MAX_BYTES = 2**30
MAX_CELLS = 100_000_000
HEADER_SEARCH_ROWS = 50  # titles and notes may precede the header
DELIMITERS = "\t;,"
Rows = list[list[str]]


@dataclass(frozen=True)
class Grid:
    """The cells of a file or a worksheet as stripped text, before the header is located."""

    rows: Rows
    sheet_name: str = ""
    # Zero-based and inclusive: (first row, last row, first column, last column).
    merged_ranges: list[tuple[int, int, int, int]] = field(default_factory=list)


class _DelimiterScore(NamedTuple):
    header_width: int  # 0 if no header is recognized
    consistency: int  # the number of rows that have `row_width` cells
    row_width: int  # the most frequent one above 1


def convert_rows_to_text(rows: Iterable[Iterable[object]]) -> Rows:
    """Return every cell as a stripped string, with '' for None."""
    return [["" if cell is None else str(cell).strip() for cell in row] for row in rows]


def check_size(path: Path, size: int, limit: int, unit: str) -> None:
    """Raise `GzslError` if `size`, which counts the `unit` of the file `path`, exceeds `limit`."""
    if size > limit:
        raise GzslError(
            f"{path} has {size:,} {unit}; the limit for a table is {limit:,}. "
            "Remove rows or columns"
        )


def read_lines(path: Path) -> list[str]:
    """Return the lines of `path` with their line endings. Raise `GzslError` unless it is UTF-8."""
    try:
        return io.StringIO(path.read_text(encoding="utf-8-sig")).readlines()
    except UnicodeDecodeError as error:
        raise GzslError(f"{path} is not UTF-8 text: save it as 'CSV UTF-8' or .xlsx") from error


def read_csv_grid(path: Path, get_header_width: Callable[[Rows], int]) -> Grid:
    """Read a CSV file, and detect its delimiter.

    The delimiter is the one that gives the widest header or, on a tie, the most rows of equal
    width. `get_header_width` returns the cell count of the header in the given rows, or 0.
    Raise `GzslError` if the file is malformed or exceeds `MAX_CELLS`.
    """
    lines = read_lines(path)

    def score_delimiter(delimiter: str) -> _DelimiterScore:
        reader = csv.reader(lines[:HEADER_SEARCH_ROWS], delimiter=delimiter, skipinitialspace=True)
        leading_rows = convert_rows_to_text(reader)
        width_counts = Counter(len(row) for row in leading_rows if len(row) > 1)
        row_width, row_count = width_counts.most_common(1)[0] if width_counts else (1, 0)
        header_width = get_header_width(leading_rows)
        # Below a single-column header, rows that the delimiter splits are evidence against it.
        consistency = -row_count if header_width == 1 else row_count
        return _DelimiterScore(header_width, consistency, row_width)

    try:
        scores = {delimiter: score_delimiter(delimiter) for delimiter in DELIMITERS}
        delimiter = max(scores, key=lambda key: (scores[key].header_width, scores[key].consistency))
        check_size(path, scores[delimiter].row_width * len(lines), MAX_CELLS, "cells")
        return Grid(convert_rows_to_text(_iter_csv_records(path, lines, delimiter)))
    except csv.Error as error:
        raise GzslError(f"{path} is not valid CSV ({error}): look for an unclosed quote") from error


def _iter_csv_records(path: Path, lines: list[str], delimiter: str) -> Iterator[list[str]]:
    """Yield the records of `lines`.

    Multi-line records are parsed strictly, because an unbalanced quote would otherwise merge the
    following lines into one cell without an error.
    """
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    start = 0
    for row_number, record in enumerate(reader, 1):
        record_lines = lines[start : reader.line_num]
        if len(record_lines) > 1:
            try:
                list(
                    csv.reader(
                        record_lines, delimiter=delimiter, skipinitialspace=True, strict=True
                    )
                )
            except csv.Error:
                raise GzslError(
                    f"{path}, row {row_number}: a quote is opened and not closed. "
                    "Close or delete it"
                ) from None
        start = reader.line_num
        yield record


def read_json_grid(path: Path) -> Grid:
    """Read `{class: sentence}`, `{class: [sentences]}` or `[classes]` as a two-column grid.

    Duplicate keys are kept, so that validation can report them. Raise `GzslError` for invalid JSON
    or any other structure.
    """
    try:
        content = json.loads("".join(read_lines(path)), object_pairs_hook=tuple)
    except (json.JSONDecodeError, RecursionError) as error:
        raise GzslError(f"{path} is not valid JSON: {error}") from error
    structure_error = f"{path} must list class names, or map each to a sentence or several"
    if isinstance(content, list):
        content = tuple((name, []) for name in content)
    if not isinstance(content, tuple):
        raise GzslError(structure_error)
    rows = [["class", "description"]]
    for name, value in content:
        sentences = value if isinstance(value, list) else [value or ""]
        if not all(isinstance(text, str) for text in (name, *sentences)):
            raise GzslError(structure_error)
        rows.append([name, "\n".join(sentences)])
    return Grid(convert_rows_to_text(rows))


def read_parquet_grid(path: Path) -> Grid:
    """Read a Parquet file. Raise `GzslError` if it is invalid or exceeds `MAX_CELLS`."""
    import pandas as pd

    try:
        metadata = pq.read_metadata(path)
        cell_count = sum(
            row_group.column(index).num_values
            for row_group in map(metadata.row_group, range(metadata.num_row_groups))
            for index in range(row_group.num_columns)
        )
        check_size(path, cell_count, MAX_CELLS, "cells")
        frame = pd.read_parquet(path, dtype_backend="numpy_nullable")
        return convert_frame_to_grid(frame, str(path))
    except pa.ArrowException as error:
        raise GzslError(f"{path} is not a Parquet file: {error}") from error


def convert_frame_to_grid(frame: pd.DataFrame, source: str) -> Grid:
    """Convert `frame` to a grid whose first row is the header. A named or string index is a column.

    A column of vectors is expanded to `name[0]`, `name[1]`, ..., and a list of strings is joined
    with '|'. Raise `GzslError`, naming `source`, if the vectors of a column differ in length.
    """
    import pandas as pd

    if frame.index.name is not None or pd.api.types.infer_dtype(frame.index) == "string":
        frame = frame.reset_index(allow_duplicates=True)
    columns = []
    for name, cells in frame.items():
        if len(cells) and cells.dtype == object and cells.map(pd.api.types.is_list_like).all():
            if all(isinstance(entry, str) for cell in cells for entry in cell):
                cells = cells.map("|".join)
            elif cells.map(len).nunique() > 1:
                raise GzslError(
                    f"{source}: the lists in {name!r} differ in length. "
                    "Give every row the same number of entries"
                )
            else:
                expanded = pd.DataFrame(cells.tolist(), cells.index)
                cells = expanded.add_prefix(f"{name}[").add_suffix("]")
        columns.append(cells)
    flattened = pd.concat(columns, axis=1).astype(object) if columns else frame
    values = flattened.where(flattened.notna(), None).to_numpy()
    return Grid(convert_rows_to_text([flattened.columns, *values]))
