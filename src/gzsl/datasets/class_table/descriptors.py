"""Encoding of a class table as descriptor vectors, and the `Recipe` that stores the encoding."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, compress

import numpy as np
from pydantic import BaseModel

from gzsl.config.data import Reading
from gzsl.datasets.class_table import sentence_encoder
from gzsl.datasets.class_table.attributes import (
    is_numeric_column,
    read_categories,
    read_numbers,
    split_categories,
)
from gzsl.datasets.class_table.column_leakage import find_split_leakage, is_identifier_column
from gzsl.datasets.class_table.columns import ColumnRoles
from gzsl.datasets.tabular.cells import detect_decimal_marks, normalize_missing_cells
from gzsl.datasets.tabular.table import Table
from gzsl.errors import GzslError, format_truncated_list

MAX_ATTRIBUTES = 20_000
EXCLUDED_AS_IDENTIFIER = "left out: it seems to identify rows"
EXCLUDED_AS_LEAKAGE = "left out: it tells seen from unseen classes too well for chance"


class Column(BaseModel):
    """The encoding of an attribute column: one number, or one indicator for each category."""

    name: str
    categories: list[str] | None = None
    unknown: list[float]  # the column mean, which is imputed for missing values


class Recipe(BaseModel):
    """The encoding of class-table rows as descriptors: attributes, then the text embedding."""

    columns: list[Column]
    text_model: str | None = None
    text_scale: float = 1.0  # equalizes the total variance of the text and of the attributes
    key: str = "class"  # the header of the class names
    readings: dict[str, Reading] = {}  # the column types from data.columns and data.ignore

    @property
    def attributes(self) -> list[str]:
        """The names of the descriptor's attribute dimensions, which precede the text embedding."""
        names = []
        for column in self.columns:
            indicators = [f"{column.name}={category}" for category in column.categories or []]
            names += indicators or [column.name]
        return names

    def encode(
        self, table: Table, roles: ColumnRoles, uses_language_model: bool = False
    ) -> np.ndarray:
        """Return the descriptors `(classes, width)` of the rows of `table`.

        With `uses_language_model`, attributes are optional. Raise `GzslError` if a required column
        is missing or the table has errors.
        """
        headers = [column.name for column in self.columns]
        present_headers = table.columns.keys() - {table.key}
        if uses_language_model and present_headers.isdisjoint(headers):
            blank_columns = {header: [""] * len(table.rows) for header in headers}
            table = replace(table, columns=blank_columns | table.columns)
            present_headers = set(headers)
        missing = [header for header in headers if header not in present_headers]
        if self.text_model is not None and not roles.descriptions:
            missing.append("description")
        if missing:
            raise GzslError(
                f"{table.source} lacks the columns {format_truncated_list(missing)} of the model"
            )
        descriptions = _read_descriptions(table, roles) if self.text_model else None
        decimal_marks = _detect_table_decimal_marks(table, headers)
        blocks = [np.empty((len(table.rows), 0))]
        for column in self.columns:
            block = _encode_column(
                table, column.name, column.categories, decimal_marks, self.readings
            )
            blocks.append(np.where(np.isnan(block), column.unknown, block))
        if not uses_language_model and descriptions is None:
            _check_rows_have_attributes(table, headers)
        table.raise_if_errors()
        if descriptions is not None and self.text_model is not None:
            embeddings = sentence_encoder.embed_sentences(descriptions, self.text_model)
            blocks.append(self.text_scale * embeddings)
        return np.hstack(blocks)


@dataclass(frozen=True)
class DescriptorTable:
    """The result of `build_descriptors`."""

    descriptors: np.ndarray  # (classes, width)
    recipe: Recipe
    column_summaries: dict[str, str]  # each attribute column's type, or why it is excluded
    imputed_counts: dict[str, int]  # each column's number of cells that were set to its mean


def build_numeric_recipe(descriptors: np.ndarray, names: Sequence[str] | None = None) -> Recipe:
    """Return the recipe of a matrix `(classes, width)`. `names` default to d0000, d0001, ..."""
    names = names or [f"d{index:04d}" for index in range(descriptors.shape[1])]
    means = descriptors.mean(axis=0).tolist()
    columns = [Column(name=name, unknown=[mean]) for name, mean in zip(names, means, strict=True)]
    return Recipe(columns=columns)


def build_descriptors(
    table: Table,
    roles: ColumnRoles,
    overrides: Mapping[str, Reading],
    unseen: np.ndarray,
    text_model: str | None,
    uses_language_model: bool,
) -> DescriptorTable:
    """Fit a recipe to `table`, and encode its rows.

    Columns that identify rows or leak the mask `unseen` `(classes,)` are excluded, unless they are
    in `overrides`. `text_model` is the sentence encoder for descriptions. With
    `uses_language_model`, a class needs only a name, and there is no default sentence encoder.
    Raise `GzslError` with all errors of the table.
    """
    if text_model is None and not uses_language_model:
        text_model = sentence_encoder.DEFAULT_MODEL
    descriptions = _read_descriptions(table, roles) if text_model and roles.descriptions else None
    decimal_marks = _detect_table_decimal_marks(table, roles.attributes)
    categories, summaries = _infer_column_types(table, roles.attributes, decimal_marks, overrides)
    blocks = _encode_columns(table, categories, decimal_marks, overrides)
    if not table.errors:
        candidates = [header for header in blocks if header not in overrides]
        leaks = find_split_leakage([blocks[header] for header in candidates], unseen)
        for header in compress(candidates, leaks):
            summaries[header] = EXCLUDED_AS_LEAKAGE
            del blocks[header]
    if not uses_language_model and descriptions is None:
        if blocks or table.errors:
            _check_rows_have_attributes(table, roles.attributes)
        else:
            table.add_error(None, f"no column describes the classes: {summaries}. See data.columns")
    table.raise_if_errors()

    recipe = Recipe(columns=[], key=table.key, readings=dict(overrides))
    parts = [np.empty((len(table.rows), 0))]
    for header, block in blocks.items():
        mean = np.nanmean(block, axis=0)
        recipe.columns.append(
            Column(name=header, categories=categories[header], unknown=list(mean))
        )
        parts.append(np.where(np.isnan(block), mean, block))
    if descriptions is not None and text_model is not None:
        recipe.text_model = sentence_encoder.pin_model_revision(text_model)
        embeddings = sentence_encoder.embed_sentences(descriptions, recipe.text_model)
        attribute_variance = sum(float(part.var(axis=0).sum()) for part in parts)
        text_variance = float(embeddings.var(axis=0).sum())
        if attribute_variance > 0 and text_variance > 0:
            recipe.text_scale = (attribute_variance / text_variance) ** 0.5
        parts.append(recipe.text_scale * embeddings)
    imputed_counts = {header: int(np.isnan(block[:, 0]).sum()) for header, block in blocks.items()}
    return DescriptorTable(np.hstack(parts), recipe, summaries, imputed_counts)


def _infer_column_types(
    table: Table, headers: list[str], decimal_marks: set[str], overrides: Mapping[str, Reading]
) -> tuple[dict[str, list[str] | None], dict[str, str]]:
    """Return by header the categories (None if numeric) and a summary of the column's type.

    Identifier columns have only a summary.
    """
    categories: dict[str, list[str] | None] = {}
    summaries = {}
    for header in headers:
        cells = normalize_missing_cells(table.columns[header])
        if header in overrides:
            is_numeric = overrides[header] == "number"
        else:
            is_numeric = is_numeric_column(cells, decimal_marks)
        occurrences = None
        if not is_numeric:
            occurrences = [part for cell in cells for part in split_categories(cell)] or [""]
        if header not in overrides and is_identifier_column(header, cells, occurrences):
            summaries[header] = EXCLUDED_AS_IDENTIFIER
        elif occurrences is None:
            categories[header] = None
            summaries[header] = "number"
        else:
            distinct = sorted(set(occurrences))
            categories[header] = distinct
            summaries[header] = f"{len(distinct)} categories: {format_truncated_list(distinct)}"
    width = sum(1 if names is None else len(names) for names in categories.values())
    if width > MAX_ATTRIBUTES:
        raise GzslError(
            f"{table.source} gives {width:,} attributes; the limit is {MAX_ATTRIBUTES:,}. "
            "Add columns to data.ignore"
        )
    return categories, summaries


def _encode_columns(
    table: Table,
    categories: Mapping[str, list[str] | None],
    decimal_marks: set[str],
    overrides: Mapping[str, Reading],
) -> dict[str, np.ndarray]:
    """Return by header the block `(classes, width)` of each column that has a valid value."""
    blocks = {}
    for header, column_categories in categories.items():
        previous_error_count = len(table.errors)
        block = _encode_column(table, header, column_categories, decimal_marks, overrides)
        has_errors = len(table.errors) > previous_error_count
        present = block[~np.isnan(block[:, 0])]
        # In a column of check marks, blanks mean 'no', and imputation would make it constant.
        is_check_marks = (
            len(present) < len(block) and (present == present[:1]).all() and present.any()
        )
        if is_check_marks and not has_errors and "" in table.columns[header]:
            table.add_error(
                None,
                f"column {header!r} has only one value and blanks, and a blank means 'unknown'. "
                "Write 0 or 'no' where it does not apply, or add the column to data.ignore",
            )
        if len(present):
            blocks[header] = block
    return blocks


def _detect_table_decimal_marks(table: Table, headers: Sequence[str]) -> set[str]:
    return detect_decimal_marks(chain.from_iterable(table.columns[header] for header in headers))


def _encode_column(
    table: Table,
    header: str,
    categories: list[str] | None,
    decimal_marks: set[str],
    overrides: Mapping[str, Reading],
) -> np.ndarray:
    if categories is None:
        return read_numbers(table, header, decimal_marks, allow_unit=header in overrides)
    return read_categories(table, header, categories)


def _read_descriptions(table: Table, roles: ColumnRoles) -> list[str]:
    """Return each row's concatenated descriptions. A sentence encoder needs one for every row."""
    columns = [normalize_missing_cells(table.columns[header]) for header in roles.descriptions]
    descriptions = [" ".join(filter(None, cells)) for cells in zip(*columns, strict=True)]
    for index, (name, description) in enumerate(zip(table.keys, descriptions, strict=True)):
        if not description:
            table.add_error(index, f"class {name!r} has no description: write one")
    return descriptions


def _check_rows_have_attributes(table: Table, headers: Sequence[str]) -> None:
    """Record an error for each row that has no value in any of the columns `headers`."""
    columns = [normalize_missing_cells(table.columns[header]) for header in headers]
    for index, name in enumerate(table.keys):
        if not any(cells[index] for cells in columns):
            table.add_error(index, f"class {name!r} has no descriptor: fill in its attributes")
