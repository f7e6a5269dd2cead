"""The reader for .xlsx workbooks."""

import io
import zipfile
from pathlib import Path
from typing import IO
from xml.etree.ElementTree import ParseError, iterparse

import openpyxl
from openpyxl.utils.cell import coordinate_to_tuple, range_boundaries

from gzsl.datasets.tabular import file_formats
from gzsl.datasets.tabular.cells import UNCOMPUTED
from gzsl.datasets.tabular.file_formats import Grid, check_size, convert_rows_to_text
from gzsl.errors import GzslError


def read_sheet_grids(path: Path) -> list[Grid]:
    """Return a rectangular grid for each worksheet, with formulas replaced by their stored results.

    Raise `GzslError` if `path` is not a workbook, or exceeds the byte or cell limit.
    """
    content = io.BytesIO(path.read_bytes())
    grids = []
    try:
        with zipfile.ZipFile(content) as archive:
            uncompressed_size = sum(member.file_size for member in archive.infolist())
            check_size(path, uncompressed_size, file_formats.MAX_BYTES, "bytes when unpacked")
            workbook = openpyxl.load_workbook(content, read_only=True, data_only=True)
            for sheet in workbook.worksheets:
                sheet.reset_dimensions()  # the declared dimensions are often wrong
                rows = convert_rows_to_text(sheet.iter_rows(values_only=True))
                width = max(map(len, rows), default=0)
                check_size(path, width * len(rows), file_formats.MAX_CELLS, "cells")
                grid = Grid([row + [""] * (width - len(row)) for row in rows], sheet.title)
                with archive.open(sheet._worksheet_path) as sheet_xml:
                    _annotate_grid(grid, sheet_xml)
                grids.append(grid)
    except (zipfile.BadZipFile, KeyError, ParseError) as error:
        raise GzslError(f"{path} is not an .xlsx workbook: save it again") from error
    return grids


def _annotate_grid(grid: Grid, sheet_xml: IO[bytes]) -> None:
    """Add merged ranges and `UNCOMPUTED` formulas, which openpyxl's read-only mode leaves blank."""
    for _, element in iterparse(sheet_xml):
        tag = element.tag.rpartition("}")[2]
        if tag == "mergeCell":
            left, top, right, bottom = range_boundaries(element.attrib["ref"])
            grid.merged_ranges.append((top - 1, bottom - 1, left - 1, right - 1))
        elif tag == "c" and element.find("{*}f") is not None and "r" in element.attrib:
            value = element.find("{*}v")
            if value is None or (not value.text and element.get("t") != "str"):
                row, column = coordinate_to_tuple(element.attrib["r"])
                grid.rows[row - 1][column - 1] = UNCOMPUTED
        elif tag == "row":
            element.clear()
