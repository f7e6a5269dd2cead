"""Writers of prediction rows as CSV, JSON Lines or Parquet."""

import csv
import json
from collections.abc import Iterable
from io import TextIOWrapper
from itertools import batched, chain
from pathlib import Path
from typing import IO

from gzsl.inference.prediction_stream import Row
from gzsl.io.overwrite import require_replaceable, write_output
from gzsl.io.spreadsheet import escape_spreadsheet_cell

_PARQUET_ROW_GROUP_SIZE = 8192


def save_predictions(
    rows: Iterable[Row], columns: list[str], file_format: str, path: Path, overwrite: bool
) -> None:
    """Write `rows` to `path`, as in `write_predictions`. No file is written if there are none.

    Without `overwrite`, raise `GzslError` if `path` exists and is not an unmodified earlier output.
    """
    if path.exists() and not path.is_file():  # a pipe or a device
        with path.open("wb") as stream:
            write_predictions(rows, columns, file_format, stream)
        return
    require_replaceable(path, "predict", overwrite)
    remaining_rows = iter(rows)
    first_row = next(remaining_rows, None)
    if first_row is None:
        return
    with write_output(path, "predict", overwrite) as temp_path, temp_path.open("wb") as stream:
        write_predictions(chain([first_row], remaining_rows), columns, file_format, stream)


def write_predictions(
    rows: Iterable[Row], columns: list[str], file_format: str, stream: IO[bytes]
) -> None:
    """Write `rows`, whose keys are `columns`, to `stream` as "csv", "jsonl" or "parquet"."""
    if file_format == "parquet":
        _write_parquet(rows, columns, stream)
        return
    text_stream = TextIOWrapper(stream, "utf-8", newline="", line_buffering=True)
    try:
        if file_format == "jsonl":
            text_stream.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        else:
            writer = csv.writer(text_stream, lineterminator="\n")
            writer.writerow(columns)
            writer.writerows(map(_format_csv_cell, row.values()) for row in rows)
    finally:
        text_stream.detach()  # leaves `stream` open


def _format_csv_cell(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return json.dumps(value)
    return escape_spreadsheet_cell(str(value))


def _write_parquet(rows: Iterable[Row], columns: list[str], stream: IO[bytes]) -> None:
    import pyarrow as pa  # slow to import, and the text formats do not need it
    import pyarrow.parquet as pq

    column_types = {"probability": pa.float64(), "rank": pa.int32(), "familiar": pa.bool_()}
    schema = pa.schema([(name, column_types.get(name, pa.string())) for name in columns])
    with pq.ParquetWriter(stream, schema) as writer:
        for row_group in batched(rows, _PARQUET_ROW_GROUP_SIZE):
            writer.write_table(pa.Table.from_pylist(row_group, schema))
