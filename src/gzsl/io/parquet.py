"""Parquet serialization of NumPy columns. A matrix is stored as one list of numbers per row."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from gzsl.errors import GzslError, format_truncated_list

_METADATA_KEY = b"gzsl"
_BATCH_ROWS = 2048
_READ_BUFFER_BYTES = 2**20


def write_parquet(path: Path, columns: dict[str, np.ndarray], metadata: dict[str, Any]) -> None:
    """Write `columns`, each of shape `(n,)` or `(n, dim)`, with `metadata` as JSON in the schema.

    The write is not atomic.
    """
    arrays = {name: _convert_to_arrow(values) for name, values in columns.items()}
    table = pa.table(arrays, metadata={_METADATA_KEY: json.dumps(metadata)})
    scalar_columns = [name for name, values in columns.items() if values.ndim == 1]
    pq.write_table(table, path, use_dictionary=scalar_columns)


def _convert_to_arrow(values: np.ndarray) -> pa.Array:
    if values.ndim == 2:
        return pa.FixedSizeListArray.from_arrays(pa.array(values.ravel()), values.shape[1])
    return pa.array(values, pa.string() if values.dtype.kind in "OU" else None)


def read_parquet(path: Path) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Return the columns and the metadata of a file from `write_parquet`. Matrices are fp32."""
    columns = {}
    with pq.ParquetFile(path) as file:
        for field in file.schema_arrow:
            if pa.types.is_fixed_size_list(field.type):
                matrix = read_matrix([path], field.name)
                columns[field.name] = matrix.reshape(len(matrix), field.type.list_size)
            else:
                columns[field.name] = file.read([field.name])[0].to_numpy()
    return columns, read_metadata(path)


def read_metadata(path: Path) -> dict[str, Any]:
    """Return the metadata of a file from `write_parquet`, without reading its rows."""
    metadata: dict[str, Any] = json.loads(pq.read_schema(path).metadata[_METADATA_KEY])
    return metadata


def read_matrix(paths: Sequence[str | Path], column_name: str) -> np.ndarray:
    """Return a list column, concatenated over `paths`, as an fp32 matrix `(n, dim)`.

    The column is read in batches, since decoding it at once needs many times its size in memory.
    Raise `GzslError` unless every row is a nonempty list of numbers of the same length.
    """
    row_count = sum(pq.read_metadata(path).num_rows for path in paths)
    matrix = np.empty((0, 0), np.float32)
    row_offset = 0
    list_lengths: set[int | None] = set()
    for path in paths:
        with pq.ParquetFile(path, buffer_size=_READ_BUFFER_BYTES, pre_buffer=False) as reader:
            for batch in reader.iter_batches(_BATCH_ROWS, columns=[column_name]):
                try:
                    list_lengths.update(pc.unique(pc.list_value_length(batch[0])).to_pylist())
                    values = np.asarray(pc.list_flatten(batch[0]).cast(pa.float32(), safe=False))
                except pa.ArrowException as error:
                    raise GzslError(
                        f"{path}: column {column_name!r} must hold a list of numbers in each row, "
                        f"but has type {batch[0].type}"
                    ) from error
                if len(list_lengths) != 1 or not all(list_lengths):
                    raise GzslError(
                        f"{path}: the lists in {column_name!r} must have one length, not "
                        f"{format_truncated_list(list_lengths)}"
                    )
                if row_offset == 0:
                    matrix = np.empty((row_count, len(values) // len(batch)), np.float32)
                matrix[row_offset : row_offset + len(batch)] = values.reshape(len(batch), -1)
                row_offset += len(batch)
    return matrix
