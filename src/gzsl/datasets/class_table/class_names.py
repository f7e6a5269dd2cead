"""Validation of the class names in a class table."""

import re
from collections.abc import Container, Iterable
from unicodedata import normalize

from gzsl.datasets.class_table.class_text import has_words
from gzsl.datasets.tabular.table import Table, normalize_name
from gzsl.errors import GzslError

MAX_CLASSES = 50_000
_MODEL_LOCATION = "the model"


def read_class_names(
    table: Table, directory_names: Container[str] = (), known: Iterable[str] = ()
) -> list[str]:
    """Return the normalized key of each row, and record blank and duplicate names as errors.

    Names that differ only in case or spacing are duplicates, unless both are in `directory_names`.
    `known` are the classes of the model that the rows are added to. Raise `GzslError` if the table
    has more than `MAX_CLASSES` rows.
    """
    names = [normalize_name(cell) for cell in table.keys]
    if len(names) > MAX_CLASSES:
        raise GzslError(f"{table.source} has {len(names):,} classes; the limit is {MAX_CLASSES:,}")
    first_by_spelling = {normalize_spelling(name): (name, _MODEL_LOCATION) for name in known}
    locations = dict.fromkeys(known, _MODEL_LOCATION)
    for index, name in enumerate(names):
        location = f"row {table.rows[index]}"
        first_name, first_location = first_by_spelling.setdefault(
            normalize_spelling(name), (name, location)
        )
        if not name:
            table.add_error(index, "the class has no name")
        elif locations.setdefault(name, location) != location:
            is_in_model = locations[name] == _MODEL_LOCATION
            hint = ": `gzsl describe-class` changes it" if is_in_model else ""
            table.add_error(index, f"class {name!r} is in {locations[name]} already{hint}")
        elif first_name != name and not (name in directory_names and first_name in directory_names):
            table.add_error(
                index,
                f"{name!r} and {first_name!r} in {first_location} seem to be one class: "
                "delete one, or rename it if they are two",
            )
    return names


def normalize_spelling(name: str) -> str:
    """Return `name` without differences of case and word separators, for duplicate detection.

    A name without words is returned unchanged, so that 'A' and 'a' remain distinct.
    """
    if not has_words(name):
        return name
    folded = normalize("NFKC", name).casefold().rstrip(".")
    return re.sub(r"\s+|_|(?<=\w)-", " ", folded)
