"""Formatting of an experiment comparison as Markdown, LaTeX or CSV."""

import csv
import io
import re
from collections.abc import Callable
from pathlib import PurePath

from gzsl.io.spreadsheet import escape_spreadsheet_cell
from gzsl.report.comparison import MISSING, Cell, Table
from gzsl.report.markup import escape_latex, format_markdown_table

_PATH_PARAMS = ("data.path", "data.features", "data.classes", "data.unlabelled")
_DIFFERENCE_OR_INTERVAL = re.compile(r"[-+][\d.]+|\[[-+][\d.]+, [-+][\d.]+\]")


def format_markdown(table: Table) -> str:
    """Return a separate Markdown table for each group, since rows rank only within a group."""
    groups = ([[cell.text for cell in row] for row in group] for group in table.groups)
    return "\n".join(format_markdown_table(table.header, rows) for rows in groups)


def format_csv(table: Table) -> str:
    """Return all groups as one CSV table, escaped against spreadsheet formula injection."""
    buffer = io.StringIO()
    rows = [[cell.text for cell in row] for group in table.groups for row in group]
    csv.writer(buffer, lineterminator="\n").writerows(
        map(escape_spreadsheet_cell, row) for row in [table.header, *rows]
    )
    return buffer.getvalue()


def format_latex(table: Table) -> str:
    """Return a tabular that needs no LaTeX package, with each group's best values in bold."""
    columns = list(zip(*(row for group in table.groups for row in group), strict=True))
    alignment = "".join(
        "r" if any(cell.score is not None for cell in column) else "l" for column in columns
    )
    use_basename = [
        name in _PATH_PARAMS and _has_unique_basenames(column)
        for name, column in zip(table.header, columns, strict=True)
    ]
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\hline"]
    lines += [" & ".join(map(escape_latex, table.header)) + r" \\", r"\hline"]
    for group in table.groups:
        best_scores = [_find_best_score(column) for column in zip(*group, strict=True)]
        for row in group:
            cells = map(_format_latex_cell, row, best_scores, use_basename, strict=True)
            lines.append(" & ".join(cells) + r" \\")
        lines.append(r"\hline")
    return "\n".join([*lines, r"\end{tabular}", ""])


def _has_unique_basenames(column: tuple[Cell, ...]) -> bool:
    paths = {cell.text for cell in column}
    return len({PurePath(path).name for path in paths}) == len(paths)


def _find_best_score(column: tuple[Cell, ...]) -> float | None:
    """Return the highest score in `column`, or None unless there are two different ones."""
    scores = {cell.score for cell in column if cell.score is not None}
    return max(scores) if len(scores) > 1 else None


def _format_latex_cell(cell: Cell, best_score: float | None, use_basename: bool) -> str:
    if cell.text == MISSING:
        text = "--"
    elif _DIFFERENCE_OR_INTERVAL.fullmatch(cell.text):
        text = f"${cell.text}$"
    else:
        text = escape_latex(PurePath(cell.text).name if use_basename else cell.text)
    is_best = best_score is not None and cell.score == best_score
    return rf"\textbf{{{text}}}" if is_best else text


FORMATS: dict[str, Callable[[Table], str]] = {
    "markdown": format_markdown,
    "latex": format_latex,
    "csv": format_csv,
}
