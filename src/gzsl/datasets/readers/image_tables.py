"""User tables with one row per image, which give its label, its split, or both."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from gzsl.datasets.class_table.class_names import normalize_spelling
from gzsl.datasets.readers.layout import parse_split_name
from gzsl.datasets.schema import TEST
from gzsl.datasets.tabular.table import TABLE_SUFFIXES, Table, normalize_name, read_table
from gzsl.errors import GzslError

_PATH_HEADERS = (
    "path",
    "file",
    "filename",
    "file name",
    "file_name",
    "filepath",
    "image",
    "image_path",
)
_SPLIT_HEADERS = ("split", "set", "subset", "partition")
EXPLICIT_LABEL_HEADERS = ("class", "label")
_LABEL_HEADERS = (  # in order of precedence
    *EXPLICIT_LABEL_HEADERS,
    "class name",
    "class_name",
    "labels",
    "species",
    "category",
    "target",
)
_SPLIT_FILE_STEMS = ("split", "splits")
_TRAILING_LABEL = re.compile(r"(\.[A-Za-z]{3,4})\s+\d+$")  # 'cat/1.jpg 3', as in Caffe's lists
_MIN_MATCHING_COMPONENTS = 2  # of a longer path: the parent directory and the file name


class FileIndex:
    """Resolves table cells to image files, by path or path suffix, with or without extension."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.paths = [normalize_name(path) for path in paths]
        self._row_by_path = {path: row for row, path in enumerate(self.paths)}
        self._get_suffix_index = cache(self._build_suffix_index)

    def find_row(self, cell: str) -> int | None:
        """Return the index in `paths` of the file that `cell` names, or None unless it is unique.

        Without an exact match, the longest matching path suffix decides, ignoring case. It must
        cover all of `cell`, all of the file's path, or `_MIN_MATCHING_COMPONENTS` components.
        """
        path = _TRAILING_LABEL.sub(r"\1", normalize_name(cell))
        path = posixpath.normpath(path.replace("\\", "/"))
        for exact_path in (path, f"images/{path}"):
            if exact_path in self._row_by_path:
                return self._row_by_path[exact_path]
        components = path.casefold().split("/")
        min_length = min(len(components), _MIN_MATCHING_COMPONENTS)
        for length in range(len(components), 0, -1):
            if rows := self._get_suffix_index(length).get("/".join(components[-length:])):
                covers_file_path = self.paths[rows[0]].count("/") < length
                is_unambiguous = len(rows) == 1 and (covers_file_path or length >= min_length)
                return rows[0] if is_unambiguous else None
        return None

    def _build_suffix_index(self, length: int) -> dict[str, list[int]]:
        """Map the last `length` components of each path, with and without extension, to rows."""
        rows_by_suffix: dict[str, list[int]] = {}
        for row, path in enumerate(self.paths):
            components = path.casefold().split("/")
            if len(components) >= length:
                suffix = "/".join(components[-length:])
                for key in {suffix, posixpath.splitext(suffix)[0]}:
                    rows_by_suffix.setdefault(key, []).append(row)
        return rows_by_suffix


class ImageTable:
    """A table whose key column names image files.

    Attributes:
        path: The table's file.
        split_column: The header of the column of splits, or None.
        label_column: The header of the column of labels, or None. It is a known label header, or
            else the only remaining column.
        file_split: The split that the file's name implies, as train.csv does, or ''.
    """

    def __init__(self, path: Path, table: Table, file_index: FileIndex) -> None:
        self.path = path
        self._table = table
        self._file_index = file_index
        headers = [header for header in table.columns if header != table.key]
        self.split_column = next(filter(self._is_split_column, headers), None)
        headers = [header for header in headers if header != self.split_column]
        fallback = headers[0] if len(headers) == 1 else None
        self.label_column = next((name for name in _LABEL_HEADERS if name in headers), fallback)
        self.file_split = parse_split_name(path.stem)

    def iter_labelled_rows(self) -> Iterator[tuple[int, str]]:
        """Yield the file index row and the label of each labelled table row that names a file."""
        labels = self._table.columns[self.label_column or ""]
        for file_name, label in zip(self._table.keys, labels, strict=True):
            if label and (row := self._file_index.find_row(file_name)) is not None:
                yield row, label

    def fill_splits(self, splits: list[str]) -> None:
        """Write the table's splits into `splits`, which has one entry per indexed file.

        Raise `GzslError` for an invalid split name, an unknown image or conflicting rows.
        """
        cells = self._table.columns.get(self.split_column or "")
        cells = cells or [self.file_split] * len(self._table.rows)
        for index, cell in enumerate(cells):
            if not parse_split_name(cell):
                self._table.add_error(index, f"the split is {cell!r}: write train, val or test")
        self._fill_values(splits, [parse_split_name(cell) for cell in cells])

    def fill_labels(self, labels: list[str]) -> None:
        """Write the table's labels into `labels`, which has one entry per indexed file.

        Variants such as 'Cat' and 'cat.' take the most frequent spelling, in existing entries too.
        Raise `GzslError` for an unknown image or conflicting rows.
        """
        cells = [normalize_name(cell) for cell in self._table.columns[self.label_column or ""]]
        variant_counts = Counter(cells) + Counter(filter(None, labels))
        most_frequent: dict[str, str] = {}
        spellings = {
            variant: most_frequent.setdefault(normalize_spelling(variant), variant)
            for variant, _ in variant_counts.most_common()
        }
        labels[:] = [spellings.get(label, label) for label in labels]
        self._fill_values(labels, [spellings[cell] for cell in cells])

    def _is_split_column(self, header: str) -> bool:
        """Return whether column `header` holds splits.

        It does if it is named 'split', if it has another split header and mostly split names, or
        if all its non-blank cells are split names.
        """
        if header == "split":
            return True
        cells = [cell for cell in self._table.columns[header] if cell]
        split_name_count = sum(bool(parse_split_name(cell)) for cell in cells)
        is_majority = 2 * split_name_count > len(cells)
        return is_majority and (header in _SPLIT_HEADERS or split_name_count == len(cells))

    def _fill_values(self, values: list[str], cells: list[str]) -> None:
        """Copy the non-blank `cells`, one per table row, into `values`, one per indexed file."""
        for index, (file_name, cell) in enumerate(zip(self._table.keys, cells, strict=True)):
            row = self._file_index.find_row(file_name)
            if row is None:
                message = f"there is no image {file_name!r}, or several: give its path"
                self._table.add_error(index, message)
            elif cell and values[row] not in ("", cell):
                message = f"{file_name!r} is listed as both {values[row]} and {cell}: keep one"
                self._table.add_error(index, message)
            elif cell:
                values[row] = cell
        self._table.raise_if_errors()


def find_root_tables(root: Path) -> list[Path]:
    """Return the table files in `root`, followed by split lists such as train.txt.

    Hidden files and the lock files of spreadsheet programs are skipped.
    """
    files = sorted(path for path in root.iterdir() if path.is_file() and path.name[0] not in ".~")
    tables = [path for path in files if path.suffix.lower() in TABLE_SUFFIXES]
    split_lists = [
        path for path in files if path.suffix.lower() == ".txt" and parse_split_name(path.stem)
    ]
    return tables + split_lists


def find_unread_split_files(root: Path, read_paths: Sequence[Path]) -> list[Path]:
    """Return the files in `root`, other than `read_paths`, whose names suggest a split.

    Ignoring such a file could put the user's test images into the training set.
    """
    suffixes = (*TABLE_SUFFIXES, ".txt", ".json")
    unread_files = []
    for path in sorted(root.glob("[!.~]*.*")):
        if path in read_paths or path.suffix.lower() not in suffixes:
            continue
        if "split" in path.stem.lower() or (parse_split_name(path.stem) == TEST and not read_paths):
            unread_files.append(path)
    return unread_files


def read_image_table(path: Path, file_index: FileIndex, needs_labels: bool) -> ImageTable | None:
    """Read `path` as a table of the images in `file_index`, or return None if it is not one.

    A table qualifies if it is named split or splits, or if the count of rows that name an image
    exceeds half of its rows or half of the images.

    Raises:
        GzslError: A file named split or splits is unreadable or has no split column, or
            `needs_labels` is true and a file named labels is unreadable.
    """
    stem = path.stem.casefold()
    is_split_file = stem in _SPLIT_FILE_STEMS

    def is_image_name(cell: str) -> bool:
        return file_index.find_row(cell) is not None

    try:
        table = read_table(path, _PATH_HEADERS, is_image_name)
    except GzslError:
        if is_split_file or (needs_labels and stem == "labels"):
            raise
        return None
    image_table = ImageTable(path, table, file_index)
    if is_split_file and image_table.split_column is None:
        raise GzslError(f"{path} needs the columns 'path' and 'split'")
    match_count = sum(map(is_image_name, table.keys))
    mostly_matches = 2 * match_count > min(len(table.rows), len(file_index.paths))
    return image_table if is_split_file or mostly_matches else None
