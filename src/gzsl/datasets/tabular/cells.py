"""Parsing of single cells: missing values, booleans, and numbers with either decimal mark."""

import math
import re
from collections.abc import Iterable
from unicodedata import normalize

_TRUE_LITERALS = ("true", "yes", "y", "t", "1", "1.0")
_FALSE_LITERALS = ("false", "no", "n", "f", "0", "0.0")
BOOLEAN_LITERALS = dict.fromkeys(_TRUE_LITERALS, True) | dict.fromkeys(_FALSE_LITERALS, False)
UNCOMPUTED = "#UNCOMPUTED"  # the placeholder for a workbook formula without a stored result

_MISSING_LITERALS = frozenset(
    ("", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "unknown", "?", "-", "–", "—")
)
_BOOLEAN_NUMBERS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
# Replaces the Unicode minus sign, and the apostrophes that separate thousands.
_SIGN_TRANSLATION = str.maketrans({"\u2212": "-"} | dict.fromkeys("'\u2019", " "))
# Each decimal mark, and the thousands separator that goes with it.
_THOUSANDS_SEPARATORS = {".": ",", ",": "."}
_NUMBER_PATTERNS = {
    mark: re.compile(
        rf"[+-]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[ {separator}]\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+)"
        r"(?:[eE][+-]?\d+)? ?%?",
        re.ASCII,
    )
    for mark, separator in _THOUSANDS_SEPARATORS.items()
}


def normalize_missing_cells(cells: list[str]) -> list[str]:
    """Return the column `cells` with every missing-value literal, such as 'n/a', replaced by ''.

    In a column that contains '+', a minus sign is the value 'absent' and is kept.
    """
    literals = _MISSING_LITERALS - {"-", "–"} if "+" in cells else _MISSING_LITERALS
    return ["" if cell.casefold() in literals else cell for cell in cells]


def detect_decimal_marks(cells: Iterable[str]) -> set[str]:
    """Return each decimal mark that is the only valid interpretation of one of `cells`.

    For example, '1,5' implies the comma, whereas '1,234' is ambiguous and implies neither mark.
    """
    distinct_cells = set(cells)
    return {
        mark
        for mark, other_mark in _THOUSANDS_SEPARATORS.items()
        if any(
            mark in cell
            and _parse_with_mark(cell, mark) is not None
            and _parse_with_mark(cell, other_mark) is None
            for cell in distinct_cells
        )
    }


def parse_number(cell: str, decimal_marks: set[str]) -> float | None:
    """Return the value of `cell`, or None if it is text. 'true' and 'yes' are 1; their opposites 0.

    `decimal_marks` is the result of `detect_decimal_marks` for the table. Raise `ValueError` if the
    value depends on the decimal mark and `decimal_marks` does not hold exactly one.
    """
    if "," not in cell and "," not in decimal_marks:
        value = _parse_with_mark(cell, ".")
        return _BOOLEAN_NUMBERS.get(cell.casefold()) if value is None else value
    point_value = _parse_with_mark(cell, ".")
    comma_value = _parse_with_mark(cell, ",")
    if point_value is None and comma_value is None:
        return _BOOLEAN_NUMBERS.get(cell.casefold())
    if point_value is None or comma_value is None or point_value == comma_value:
        return comma_value if point_value is None else point_value
    if len(decimal_marks) != 1:
        raise ValueError(
            f"{cell!r} may mean {point_value:g} or {comma_value:g}: write it as one of those"
        )
    return point_value if "." in decimal_marks else comma_value


def _parse_with_mark(cell: str, decimal_mark: str) -> float | None:
    """Return the value of `cell` under `decimal_mark`, or None if it is not a finite number."""
    text = cell
    if not cell.isascii() or "'" in cell:
        text = normalize("NFKC", cell).translate(_SIGN_TRANSLATION)
    if not _NUMBER_PATTERNS[decimal_mark].fullmatch(text):
        return None
    ungrouped = text.replace(" ", "").replace(_THOUSANDS_SEPARATORS[decimal_mark], "")
    literal = ungrouped.replace(",", ".")
    value = float(literal[:-1]) / 100 if literal.endswith("%") else float(literal)
    return value if math.isfinite(value) else None
