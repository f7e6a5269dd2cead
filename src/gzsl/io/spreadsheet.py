"""Escaping of text that a spreadsheet would evaluate."""

import re


def escape_spreadsheet_cell(text: str) -> str:
    """Return `text`, prefixed with an apostrophe if a spreadsheet would parse it as a formula."""
    has_formula_prefix = re.match(r"\s*[=+\-@]|[\t\r]", text)
    is_number = re.fullmatch(r"[+-]?\d+(\.\d+)?", text)
    return f"'{text}" if has_formula_prefix and not is_number else text
