"""Escaping of user-supplied text for Markdown and LaTeX, and Markdown tables."""

import re

_LATEX_ESCAPES = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "[": "{[}",  # at the start of a row, these two would be arguments of the preceding \\
    "*": "{*}",
    "\n": " ",
    **{character: "\\" + character for character in "&%$#_{}"},
}


def escape_markdown(text: str) -> str:
    """Return `text` on one line, with Markdown and HTML metacharacters escaped."""
    return re.sub(r"[\\`*_\[\]<>|&~$#@!]", r"\\\g<0>", " ".join(text.splitlines()))


def format_markdown_table(header: list[str], rows: list[list[str]]) -> str:
    """Return a pipe table in which every cell is escaped."""
    lines = [[escape_markdown(cell) for cell in row] for row in [header, *rows]]
    lines.insert(1, ["---"] * len(header))
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def escape_latex(text: str) -> str:
    """Return `text` escaped for a cell of a LaTeX tabular."""
    return text.translate(str.maketrans(_LATEX_ESCAPES))
