"""Listing of a dataset directory's images with their labels and splits, in any supported layout."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path

from gzsl.datasets.class_table.name_lookup import partition_names
from gzsl.datasets.readers import layout
from gzsl.datasets.readers.image_tables import (
    EXPLICIT_LABEL_HEADERS,
    FileIndex,
    ImageTable,
    find_root_tables,
    find_unread_split_files,
    read_image_table,
)
from gzsl.datasets.readers.layout import assign_test_split, parse_split_name
from gzsl.datasets.schema import TEST, TRAIN
from gzsl.errors import GzslError, format_truncated_list
from gzsl.io.discovery import is_image, is_system_file, walk_files


@dataclass
class FileList:
    """The image files of a dataset, before decoding and before labels are matched to classes.

    `paths`, `labels` and `splits` have one entry per image.
    """

    paths: list[str] = field(default_factory=list)  # relative to the dataset directory
    labels: list[str] = field(default_factory=list)  # as spelled by a directory or a table
    splits: list[str] = field(default_factory=list)  # '' where the user gave none
    empty_classes: list[str] = field(default_factory=list)  # names of empty class directories
    # Names of directories that are classes only if the class table lists them.
    optional_classes: set[str] = field(default_factory=set)
    table_paths: list[Path] = field(default_factory=list)  # tables that gave labels or splits
    notes: list[str] = field(default_factory=list)

    def get_training_flags(self) -> dict[str, bool]:
        """Map each label and class directory name to whether it has a non-test image."""
        training_labels = {
            label for label, split in zip(self.labels, self.splits, strict=True) if split != TEST
        }
        names = (*self.empty_classes, *self.optional_classes, *self.labels)
        return {name: name in training_labels for name in names}

    def filter_rows(self, row_mask: list[bool]) -> None:
        """Remove, in place, the images whose entry in `row_mask` is false."""
        self.paths = list(compress(self.paths, row_mask))
        self.labels = list(compress(self.labels, row_mask))
        self.splits = list(compress(self.splits, row_mask))


def list_dataset(root: Path) -> FileList:
    """List the labelled images below `root`, with labels and splits from directories or tables.

    Raise `GzslError` if there is no labelled image, a file name is not UTF-8, a table has invalid
    rows, or a file appears to define a split that cannot be read.
    """
    file_list = _scan_directories(root)
    if not file_list.paths:
        raise GzslError(f"{root} holds no images: set data.path to a directory of images")
    invalid_paths = [
        path for path in file_list.paths if path.encode(errors="replace").decode() != path
    ]
    if invalid_paths:
        raise GzslError(
            f"{format_truncated_list(invalid_paths)}: rename these files, whose names are not UTF-8"
        )

    tables = _read_image_tables(root, file_list)
    _apply_label_tables(file_list, [table for table in tables if table.label_column])
    split_tables = _select_split_tables(tables)
    _apply_split_tables(file_list, split_tables or [table for table in tables if table.file_split])
    _drop_unlabelled_images(file_list, root)
    if not split_tables and set(file_list.splits) <= {"", TRAIN}:  # train/ alone defines no split
        file_list.splits = [""] * len(file_list.paths)
    file_list.splits = assign_test_split(file_list.splits)
    has_split = any(file_list.splits)
    if not has_split and (unread_files := find_unread_split_files(root, file_list.table_paths)):
        raise GzslError(
            f"{format_truncated_list(unread_files)} seems to hold a split, in a format that gzsl "
            "cannot read: write it as split.csv with the columns 'path' and 'split', or move it "
            "out of the dataset"
        )
    return file_list


def _scan_directories(root: Path) -> FileList:
    """List all images, with the labels and splits that their directories imply, or ''."""
    file_list = FileList()
    skipped_counts = Counter[str]()

    def add_images(files: list[Path], label: str, splits: list[str]) -> int:
        """Append the images among `files`, and return their count."""
        previous_count = len(file_list.paths)
        for file, split in zip(files, splits, strict=True):
            if is_image(file):
                file_list.paths.append("/".join(file.parts[len(root.parts) :]))
                file_list.labels.append(label)
                file_list.splits.append(split)
            elif file.parent != root:
                skipped_counts[file.suffix.lower() or file.name] += 1
        return len(file_list.paths) - previous_count

    # Images outside any class directory.
    for parent in (layout.find_image_directory(root), *layout.find_split_directories(root)):
        entries = sorted(layout.find_image_directory(parent).iterdir())
        files = [path for path in entries if not (path.is_dir() or is_system_file(path.name))]
        split = parse_split_name(parent.name) if parent != root else ""
        add_images(files, "", [split] * len(files))

    # A class takes the spelling of its training directory, so test/Cat belongs to train/cat.
    directories = layout.find_class_directories(root)
    training_names = {directory.name for directory in directories if directory.split in ("", TRAIN)}
    spellings, _ = partition_names({directory.name for directory in directories}, training_names)
    for directory in directories:
        files = list(walk_files(directory.path, (root.resolve(),)))
        label = spellings.get(directory.name, directory.name)
        depth = len(directory.path.parts)
        splits = [directory.split or parse_split_name(file.parts[depth]) for file in files]
        image_count = add_images(files, label, splits)
        if directory.is_hidden or not (image_count or directory.is_empty()):
            file_list.optional_classes.add(label)
        elif not image_count:
            file_list.empty_classes.append(label)
    file_list.optional_classes -= {label for label in file_list.labels if not label.startswith(".")}

    if any(file_list.splits):  # images beside a class's own test/ directory are training images
        file_list.splits = [split or TRAIN for split in file_list.splits]
    if skipped_counts:
        counts = ", ".join(f"{count:,} {suffix}" for suffix, count in skipped_counts.most_common(8))
        file_list.notes.append(f"Files that are no images were skipped: {counts}.")
    return file_list


def _read_image_tables(root: Path, file_list: FileList) -> list[ImageTable]:
    """Read the tables in `root` that have a row per image.

    classes.csv is a candidate only if the directories do not label the images.
    """
    file_index = FileIndex(file_list.paths)
    needs_labels = "" in file_list.labels or len(set(file_list.labels)) == 1
    paths = [
        path for path in find_root_tables(root) if needs_labels or path.stem.lower() != "classes"
    ]
    return [table for path in paths if (table := read_image_table(path, file_index, needs_labels))]


def _apply_label_tables(file_list: FileList, tables: list[ImageTable]) -> None:
    """Replace the directory labels with those of the `tables` that override them, if any do."""
    explicit_tables = [table for table in tables if table.label_column in EXPLICIT_LABEL_HEADERS]
    tables = [
        table
        for table in explicit_tables or tables
        if _overrides_directories(table, file_list.labels)
    ]
    if tables:
        file_list.labels = [""] * len(file_list.paths)
        file_list.optional_classes = set()
    for table in tables:
        table.fill_labels(file_list.labels)
        file_list.table_paths.append(table.path)
        file_list.notes.append(f"Labels come from {table.label_column!r} in {table.path.name}.")


def _overrides_directories(table: ImageTable, directory_labels: list[str]) -> bool:
    """Return whether the labels of `table` take precedence over the directory names.

    They do if the table labels an image outside any class directory, or if its label column has an
    explicit header and assigns several labels within one directory.
    """
    label_pairs = {(directory_labels[row], label) for row, label in table.iter_labelled_rows()}
    directory_names = {directory_name for directory_name, _ in label_pairs}
    has_mixed_directory = len(label_pairs) > len(directory_names)
    is_explicit = table.label_column in EXPLICIT_LABEL_HEADERS
    return "" in directory_names or (is_explicit and has_mixed_directory)


def _select_split_tables(tables: list[ImageTable]) -> list[ImageTable]:
    """Return the tables with a split column, preferring those whose name starts with 'split'."""
    candidates = [table for table in tables if table.split_column]
    preferred = [table for table in candidates if table.path.stem.lower().startswith("split")]
    return preferred or candidates


def _apply_split_tables(file_list: FileList, tables: list[ImageTable]) -> None:
    """Replace the directory splits with those of `tables`, if there are any."""
    if tables:
        file_list.splits = [""] * len(file_list.paths)
    for table in tables:
        table.fill_splits(file_list.splits)
        file_list.table_paths.append(table.path)


def _drop_unlabelled_images(file_list: FileList, root: Path) -> None:
    unlabelled_paths = [
        path for path, label in zip(file_list.paths, file_list.labels, strict=True) if not label
    ]
    if len(unlabelled_paths) == len(file_list.paths):
        raise GzslError(
            f"the images of {root} have no classes: put them into one directory per class, or add "
            "a labels.csv with the columns 'path' and 'label'"
        )
    if unlabelled_paths:
        file_list.filter_rows([bool(label) for label in file_list.labels])
        file_list.notes.append(
            f"{len(unlabelled_paths):,} images have no class and are not used: "
            f"{format_truncated_list(unlabelled_paths, 3)}."
        )
