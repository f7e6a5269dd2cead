"""In-place updates of the measured tables and values in a Markdown page."""

from collections.abc import Mapping
from pathlib import Path

from benchmarks.measuring import ROOT
from gzsl.io.files import write_text

ACCURACY_PAGE = ROOT / "docs/accuracy.md"


def update_page(path: Path, fragments: Mapping[str, str]) -> None:
    """Replace the text between `<!-- begin NAME -->` and `<!-- end NAME -->` for each fragment.

    `fragments` maps names to Markdown. A fragment that ends in a newline, such as a table, is
    surrounded by blank lines; any other is inserted inline. Raise `ValueError`, without writing
    the file, unless each name has exactly one pair of markers.
    """
    page = path.read_text(encoding="utf-8")
    for name, fragment in fragments.items():
        begin_marker = f"<!-- begin {name} -->"
        end_marker = f"<!-- end {name} -->"
        prefix, _, remainder = page.partition(begin_marker)
        if page.count(begin_marker) != 1 or remainder.count(end_marker) != 1:
            raise ValueError(f"{path}: expected one {begin_marker} followed by one {end_marker}")
        suffix = remainder.partition(end_marker)[2]
        content = f"\n\n{fragment}\n" if fragment.endswith("\n") else fragment
        page = prefix + begin_marker + content + end_marker + suffix
    write_text(path, page)
