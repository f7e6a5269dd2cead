"""Reader of precomputed features without images: xlsa17's res101.mat, or Parquet."""

import hashlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from gzsl.config.data import DataSettings
from gzsl.datasets.class_table.name_lookup import match_names
from gzsl.datasets.class_table.reader import ClassTable, find_class_table, read_classes
from gzsl.datasets.readers import xlsa
from gzsl.datasets.readers.layout import parse_split_name
from gzsl.datasets.schema import TEST, TRAIN, VALIDATION, Images
from gzsl.datasets.tabular.table import normalize_header
from gzsl.errors import GzslError, format_truncated_list
from gzsl.io.parquet import read_matrix

_MAX_FEATURE_WIDTH = 16_384


def read_precomputed_features(
    path: Path, settings: DataSettings
) -> tuple[Images, ClassTable, np.ndarray]:
    """Return the image table, the class table and the features `(rows, width)` in `path`.

    Args:
        path: A directory with res101.mat and att_splits.mat, a .mat file whose split file is
            `settings.classes`, or Parquet with the columns 'label' and 'features' and optionally
            'split' and 'path'.
        settings: The data section of the parameters, which locates the class table.

    Raises:
        GzslError: A file is missing, malformed or inconsistent with the class table.
    """
    if (path / xlsa.FEATURES_FILE).is_file():
        split_file = settings.classes or path / xlsa.SPLITS_FILE
        return _read_mat_features(path / xlsa.FEATURES_FILE, split_file)
    if path.suffix.lower() != ".mat":
        return _read_parquet_features(path, settings)
    if settings.classes is None:
        raise GzslError(
            f"{path.name} needs its split file as a DVC dependency: set data.classes to "
            f"{path.with_name(xlsa.SPLITS_FILE)}, or data.features to the directory with both files"
        )
    return _read_mat_features(path, settings.classes)


def build_image_table(features: np.ndarray, labels: np.ndarray) -> Images:
    """Return an unsplit image table for `features` `(n, width)` with class names `labels` `(n,)`.

    Paths are 'row 1', 'row 2' and so on, and digests are those of the feature rows. Raise
    `GzslError` if `features` is empty, too wide or not finite.
    """
    if not features.size or features.shape[1] > _MAX_FEATURE_WIDTH:
        raise GzslError(
            f"features of shape {features.shape}: there must be at least one row, and the width "
            f"must be 1 to {_MAX_FEATURE_WIDTH:,}"
        )
    invalid_rows = np.flatnonzero(~np.isfinite(features).all(axis=1))
    if len(invalid_rows):
        raise GzslError(
            f"the features of rows {format_truncated_list(invalid_rows + 1)} are missing or not "
            "finite: correct or remove these rows"
        )
    row_count = len(features)
    paths = [f"row {number}" for number in range(1, row_count + 1)]
    digests = [hashlib.sha256(row.tobytes()).hexdigest() for row in features]
    return Images(
        path=np.array(paths, dtype=object),
        label=labels,
        split=np.full(row_count, "", dtype=object),
        sha256=np.array(digests, dtype=object),
        side=np.zeros(row_count, np.int32),
        root=None,
    )


def _read_mat_features(path: Path, split_file: Path) -> tuple[Images, ClassTable, np.ndarray]:
    """Read the rows of `path` that `split_file` lists."""
    splits = xlsa.Splits.read(split_file)
    variables = xlsa.read_mat(path, ("features", "labels"), ("image_files",))
    labels = xlsa.convert_to_indices(variables["labels"])
    if variables["features"].shape[1:] != labels.shape:
        raise GzslError(
            f"{path}: 'features' has shape {variables['features'].shape}, and needs one column "
            f"for each of the {len(labels)} labels"
        )
    split, classes = splits.assign_rows(labels)
    is_listed = split != ""
    features = variables["features"].T.astype(np.float32, order="C")[is_listed]
    images = build_image_table(features, splits.class_names[labels[is_listed]])
    images = replace(images, split=split[is_listed])
    image_paths = xlsa.convert_to_strings(variables.get("image_files", np.empty(0)))
    if len(image_paths) == len(labels):
        images = replace(images, path=np.array(image_paths, dtype=object)[is_listed])
    return images, ClassTable(classes, marked=True), features


def _read_parquet_features(
    path: Path, settings: DataSettings
) -> tuple[Images, ClassTable, np.ndarray]:
    try:
        dataset = pq.ParquetDataset(path)
        headers = dataset.schema.names
        feature_headers = [header for header in headers if normalize_header(header) == "features"]
        table = dataset.read([header for header in headers if header not in feature_headers])
    except pa.ArrowException as error:
        raise GzslError(f"data.features: {path} is neither Parquet nor xlsa17: {error}") from error
    columns = dict(zip(map(normalize_header, table.column_names), table.columns, strict=True))
    label_column = columns.get("label", columns.get("class"))
    if label_column is None or not feature_headers:
        raise GzslError(
            f"{path} needs the columns 'label' and 'features' (a list of numbers per row)"
        )
    features = read_matrix(dataset.files, feature_headers[-1])
    labels = _read_string_column(label_column)
    split = np.full(len(labels), "", dtype=object)
    if "split" in columns:
        split[:] = _parse_split_column(columns["split"], path)

    training_labels = set(labels[split != TEST])
    has_training_rows = {label: label in training_labels for label in set(labels)}
    table_path = settings.classes or find_class_table(settings.path)
    class_table = read_classes(table_path, settings, has_training_rows)
    class_by_label = match_names(
        labels, class_table.classes, f"labels in {path} (is data.classes set?)"
    )
    class_names = np.array([class_by_label[label] for label in labels], dtype=object)
    images = build_image_table(features, class_names)
    image_paths = _read_string_column(columns["path"]) if "path" in columns else images.path
    return replace(images, path=image_paths, split=split), class_table, features


def _parse_split_column(column: pa.ChunkedArray, path: Path) -> list[str]:
    """Return TRAIN or TEST for each row. Validation rows become TRAIN, and are sampled later."""
    cells = _read_string_column(column)
    split_by_cell = {cell: parse_split_name(cell) for cell in set(cells)}
    if invalid_cells := sorted(cell for cell, split in split_by_cell.items() if not split):
        raise GzslError(
            f"{path}: 'split' holds {format_truncated_list(invalid_cells)}: write train, val or "
            "test"
        )
    splits = (split_by_cell[cell] for cell in cells)
    return [TRAIN if split == VALIDATION else split for split in splits]


def _read_string_column(column: pa.ChunkedArray) -> np.ndarray:
    """Return the values as trimmed strings, with '' for null."""
    strings = column.cast(pa.string()).fill_null("")
    return np.asarray(pc.utf8_trim_whitespace(strings), dtype=object)
