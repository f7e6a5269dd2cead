"""Construction of a dataset's classes from its class table and its class directories."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gzsl.config.data import DataSettings, Reading
from gzsl.datasets.class_table.class_names import read_class_names
from gzsl.datasets.class_table.class_text import has_words, read_class_texts
from gzsl.datasets.class_table.columns import (
    CLASS_HEADERS,
    ColumnRoles,
    find_roles,
    read_unseen_flags,
)
from gzsl.datasets.class_table.descriptors import (
    EXCLUDED_AS_IDENTIFIER,
    EXCLUDED_AS_LEAKAGE,
    DescriptorTable,
    Recipe,
    build_descriptors,
)
from gzsl.datasets.class_table.name_lookup import (
    build_name_predicate,
    partition_names,
    reject_misspelled_names,
)
from gzsl.datasets.class_table.summary_rows import report_summary_rows
from gzsl.datasets.schema import Classes, ClassText
from gzsl.datasets.tabular.table import (
    TABLE_SUFFIXES,
    Table,
    normalize_header,
    normalize_name,
    read_table,
)
from gzsl.errors import GzslError, format_truncated_list

# In order of precedence. The last group is unsupported, and is found only to report an error.
_SUFFIX_GROUPS = (TABLE_SUFFIXES, (".json", ".txt"), (".xls", ".ods", ".numbers"))
_MAX_DESCRIPTOR_MAGNITUDE = 1e15


class ClassTable(NamedTuple):
    """The result of `read_classes`."""

    classes: Classes
    marked: bool  # whether the table specifies which classes are unseen
    class_texts: list[ClassText] | None = None  # one per class if a language model is used
    notes: tuple[str, ...] = ()
    columns: tuple[dict[str, Any], ...] = ()  # each column's header, type and imputed cell count


def find_class_table(directory: Path, excluded: Collection[Path] = ()) -> Path | None:
    """Return the file classes.csv, in any case or table format, that is not in `excluded`.

    Return None if `directory` has none. Raise `GzslError` for several of equal precedence.
    """
    paths = sorted(set(directory.iterdir()) - set(excluded)) if directory.is_dir() else []
    for suffixes in _SUFFIX_GROUPS:
        file_names = {f"classes{suffix}" for suffix in suffixes}
        matches = [path for path in paths if path.name.lower() in file_names]
        if len(matches) > 1:
            listing = format_truncated_list(path.name for path in matches)
            raise GzslError(f"{directory} holds {listing}: keep one")
        if matches:
            return matches[0]
    return None


def read_classes(
    path: Path | None,
    settings: DataSettings,
    labels: Mapping[str, bool],
    language_model: str = "none",
    optional_labels: Collection[str] = (),
) -> ClassTable:
    """Read the class table at `path`, which is None if the dataset has none.

    `labels` maps each class directory name or image label to whether it has training images.
    `language_model` is the setting language.model. If a language model is used, a label without a
    row is a class too, unless it is in `optional_labels`. Raise `GzslError` if the table is invalid
    or nothing describes the classes.
    """
    overrides = _get_column_overrides(settings)
    table = _read_raw_table(path, settings, overrides, labels)
    roles = find_roles(table, overrides)
    normalized_labels = set(map(normalize_name, labels))
    summary_rows = set(report_summary_rows(table, normalized_labels))
    table = table.select_rows([i for i in range(len(table.rows)) if i not in summary_rows])
    listed_names = read_class_names(table, normalized_labels)
    unseen_flags = read_unseen_flags(table, roles.unseen_flags) if roles.unseen_flags else None

    class_by_label, unmatched = partition_names(labels, listed_names)
    unmatched = [label for label in unmatched if label not in optional_labels]
    extended_table = table.append_keys(unmatched)
    if not extended_table.rows:
        table.raise_if_errors()
        raise GzslError(f"{settings.path} has neither class folders nor a classes.csv")
    texts = read_class_texts(extended_table, roles.display_name, roles.descriptions)
    uses_language_model = _should_use_language_model(language_model, texts)
    has_descriptors = bool(roles.attributes or roles.descriptions)
    notes = []
    if uses_language_model:
        # A table that matches at least half of the labels is probably meant to list all of them.
        if len(unmatched) <= len(class_by_label) and not table.errors:
            reject_misspelled_names(unmatched, set(listed_names) - set(class_by_label.values()))
        if unmatched and has_descriptors:
            listing = format_truncated_list(unmatched)
            notes.append(f"{listing} have no row in the class table: names alone describe them.")
        table = extended_table
        class_by_label |= {label: normalize_name(label) for label in unmatched}
    elif not has_descriptors:
        table.raise_if_errors()
        is_auto = language_model == "auto"
        cause = "its names are not words" if is_auto else "no language model is used"
        raise GzslError(
            f"nothing describes the classes of {settings.path}, since {cause}: add a classes.csv "
            "with attributes, descriptions or a column 'name', or set language.model"
        )

    names = np.array([normalize_name(cell) for cell in table.keys], dtype=object)
    training_classes = {name for label, name in class_by_label.items() if labels[label]}
    unseen = np.array([name not in training_classes for name in names])
    has_flags = unseen_flags is not None
    if unseen_flags is not None:
        unseen[: len(unseen_flags)] = unseen_flags
    encoded = build_descriptors(
        table, roles, overrides, unseen, settings.text_model, uses_language_model
    )
    return ClassTable(
        build_sorted_classes(names, unseen & has_flags, encoded.descriptors, encoded.recipe),
        has_flags,
        [texts[index] for index in np.argsort(names)] if uses_language_model else None,
        (*notes, *_describe_excluded_columns(encoded)),
        _summarize_columns(table, roles, overrides, encoded) if path else (),
    )


def _get_column_overrides(settings: DataSettings) -> dict[str, Reading]:
    """Return the column types of data.ignore and data.columns, by normalized header."""
    ignored: dict[str, Reading] = dict.fromkeys(map(normalize_header, settings.ignore), "ignore")
    return ignored | {normalize_header(header): kind for header, kind in settings.columns.items()}


def _read_raw_table(
    path: Path | None,
    settings: DataSettings,
    overrides: Mapping[str, Reading],
    labels: Collection[str],
) -> Table:
    """Return the table at `path`, or an empty table if `path` is None."""
    if path is None:
        return Table(str(settings.path), "class", {"class": []}, [])
    if key_headers := [header for header, kind in overrides.items() if kind == "class"]:
        return read_table(path, key_headers[:1])
    return read_table(path, CLASS_HEADERS, build_name_predicate(labels))


def _should_use_language_model(language_model: str, texts: Collection[ClassText]) -> bool:
    """Resolve language.model. 'auto' requires words or sentences for at least half of `texts`."""
    if language_model != "auto":
        return language_model != "none"
    readable_count = sum(bool(text.sentences) or has_words(text.name) for text in texts)
    return 2 * readable_count >= len(texts)


def _describe_excluded_columns(encoded: DescriptorTable) -> list[str]:
    notes = []
    for reason in (EXCLUDED_AS_IDENTIFIER, EXCLUDED_AS_LEAKAGE):
        headers = [name for name, summary in encoded.column_summaries.items() if summary == reason]
        if headers:
            listing = format_truncated_list(headers)
            notes.append(f"Column {listing} is {reason}. To use it, list it in data.columns.")
    return notes


def _summarize_columns(
    table: Table, roles: ColumnRoles, overrides: Mapping[str, Reading], encoded: DescriptorTable
) -> tuple[dict[str, Any], ...]:
    """Return each column's header, interpretation and number of imputed cells."""
    summaries = (
        {header: "ignored" for header, kind in overrides.items() if kind == "ignore"}
        | dict.fromkeys(roles.descriptions, "sentences")
        | dict.fromkeys(roles.unseen_flags, "which classes are unseen")
        | {roles.display_name or "": "better names", table.key: "class names"}
        | encoded.column_summaries
    )
    return tuple(
        {
            "column": header,
            "reading": summaries.get(header, "not used"),
            "blanks": encoded.imputed_counts.get(header, 0),
        }
        for header in table.columns
    )


def build_sorted_classes(
    names: np.ndarray, unseen: np.ndarray, descriptors: np.ndarray, recipe: Recipe
) -> Classes:
    """Return the classes sorted by name, so that results do not depend on the order of the rows.

    `names` and `unseen` are `(classes,)`, and `descriptors` is `(classes, width)`. Raise
    `GzslError` if a descriptor value is not finite or exceeds 1e15 in magnitude.
    """
    is_invalid = ~(np.abs(descriptors) <= _MAX_DESCRIPTOR_MAGNITUDE)  # also true for NaN
    if is_invalid.any():
        row, column = np.argwhere(is_invalid)[0]
        attributes = recipe.attributes
        column_name = attributes[column] if column < len(attributes) else "description"
        raise GzslError(
            f"class {str(names[row])!r}, column {column_name!r}: value "
            f"{descriptors[row, column]:g} must be finite and at most 1e15 in magnitude. "
            "Correct it, or rescale the column"
        )
    order = np.argsort(names)
    withheld = np.zeros(len(names), bool)
    descriptors = descriptors[order].astype(np.float32)
    return Classes(names[order], unseen[order], withheld, descriptors, recipe.model_dump())
