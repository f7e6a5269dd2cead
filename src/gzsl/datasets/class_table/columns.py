"""Assignment of roles to the columns of a class table, and parsing of its seen/unseen flags."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from gzsl.config.data import Reading
from gzsl.datasets.tabular.cells import BOOLEAN_LITERALS, UNCOMPUTED, normalize_missing_cells
from gzsl.datasets.tabular.table import Table
from gzsl.errors import format_suggestion

CLASS_HEADERS = ("class", "class name", "class_name", "classname", "label", "name", "species")
_NAME_HEADERS = ("name", "class")
_DESCRIPTION_HEADER = re.compile(r"descriptions?[ _]?\d*")
_FLAG_HEADER = re.compile(r"(?:is[ _]?)?(unseen|unsen|seen)\??")
_UNSEEN_LITERALS = {"unseen": True, "seen": False}


@dataclass(frozen=True)
class ColumnRoles:
    """The headers of a class table's columns, by role."""

    display_name: str | None = None  # names that a language model reads instead of the keys
    descriptions: list[str] = field(default_factory=list)
    unseen_flags: list[str] = field(default_factory=list)
    attributes: list[str] = field(default_factory=list)


def find_roles(table: Table, overrides: Mapping[str, Reading]) -> ColumnRoles:
    """Infer the role of each column. The key column and ignored or blank columns have none.

    `overrides` are the column types from data.columns and data.ignore. An override of a missing
    column, and a column with uncomputed formulas, are recorded in `table.errors`.
    """
    for header in sorted(overrides.keys() - table.columns.keys()):
        setting = "data.ignore" if overrides[header] == "ignore" else "data.columns"
        hint = format_suggestion(header, table.columns)
        table.add_error(None, f"{setting} names {header!r}, which it does not have{hint}")
    name_headers: list[str] = []
    descriptions = []
    unseen_flags = []
    attributes = []
    for header, raw_cells in table.columns.items():
        override = overrides.get(header)
        if override == "ignore" and header != table.key:
            continue
        if UNCOMPUTED in raw_cells:
            table.add_error(
                None,
                f"column {header!r} has formulas without stored results: open the workbook in a "
                "spreadsheet program and save it, or paste the values",
            )
            continue
        cells = [cell.casefold() for cell in normalize_missing_cells(raw_cells) if cell]
        if header == table.key or not cells:
            continue
        is_unique = len(set(cells)) == len(cells)  # a 'name' column with duplicates is an attribute
        is_flag = bool(_FLAG_HEADER.fullmatch(header)) or set(cells) <= _UNSEEN_LITERALS.keys()
        if override == "name":
            name_headers.insert(0, header)
        elif not override and header in _NAME_HEADERS and is_unique:
            name_headers.append(header)
        elif override == "description" or (not override and _DESCRIPTION_HEADER.fullmatch(header)):
            descriptions.append(header)
        elif not override and is_flag:
            unseen_flags.append(header)
        else:
            attributes.append(header)
    name_header = name_headers[0] if name_headers else None
    return ColumnRoles(name_header, descriptions, unseen_flags, attributes)


def read_unseen_flags(table: Table, headers: list[str]) -> np.ndarray:
    """Return the mask `(classes,)` of unseen classes according to the columns `headers`.

    Under a header such as 'seen' or 'unseen', a blank cell is false. Under any other header, it is
    'seen' if the column contains 'unseen', and otherwise 'unseen'. Invalid cells and conflicts
    between columns are recorded in `table.errors`.
    """
    columns = []
    for header in headers:
        cells = [cell.casefold() for cell in table.columns[header]]
        header_match = _FLAG_HEADER.fullmatch(header)
        true_means_unseen = header_match[1] != "seen" if header_match else "unseen" in cells
        booleans = BOOLEAN_LITERALS | {"": False}
        flag_by_cell = {cell: value == true_means_unseen for cell, value in booleans.items()}
        flag_by_cell |= _UNSEEN_LITERALS
        for index, cell in enumerate(cells):
            if cell not in flag_by_cell:
                message = f"{header!r} is {cell!r}: write true or false, yes or no, 1 or 0"
                table.add_error(index, message)
        columns.append([flag_by_cell.get(cell, False) for cell in cells])
    flags = np.array(columns)
    for index in np.flatnonzero(flags.any(axis=0) != flags.all(axis=0)).tolist():
        table.add_error(index, f"the columns {headers} disagree on whether the class is unseen")
    return np.asarray(flags.any(axis=0))
