"""Detection of the image, split and class directories of a dataset directory."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from gzsl.datasets.schema import TEST, TRAIN, VALIDATION
from gzsl.errors import GzslError, format_truncated_list
from gzsl.io.discovery import find_images, is_system_file, walk_files

BENCHMARK_FILE = "benchmark.json"  # marks a dataset directory that `gzsl benchmark` wrote
_SPLIT_NAME = re.compile(  # groups 1 to 3 match TRAIN, VALIDATION and TEST
    r"(?:seg[_ -])?(?:(train(?:ing|val)?)|(val|valid|validation|dev)|(test(?:ing)?))"
    r"(?:[_ -]?(?:set|data|images|\d{4}))?"
)
_TOOL_DIRECTORY_NAME = re.compile(
    r"\.(git|dvc|venv|cache|ipynb_checkpoints|thumbnails|trash|apple|partial).*"
)
_PLACEHOLDER_FILE_NAME = re.compile(r"(read ?me|placeholder|empty|keep|gitkeep|notes?)(\..*)?")


@dataclass(frozen=True)
class ClassDirectory:
    """A directory that may hold the images of one class."""

    path: Path
    split: str  # of the enclosing split directory, or '' if there is none

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def is_hidden(self) -> bool:
        """Whether the name starts with a dot, other than a decimal point as in '.22 rifle'."""
        return self.name.startswith(".") and not self.name[1:2].isdecimal()

    def is_empty(self) -> bool:
        """Return whether the directory has no files, or only one placeholder such as a README."""
        files = list(islice(walk_files(self.path), 2))
        if len(files) == 1:
            return bool(_PLACEHOLDER_FILE_NAME.fullmatch(files[0].name.lower()))
        return not files


def parse_split_name(name: str) -> str:
    """Return the split that a directory name, file stem or table cell denotes, or ''."""
    match = _SPLIT_NAME.fullmatch(name.casefold())
    return (TRAIN, VALIDATION, TEST)[match.lastindex - 1] if match and match.lastindex else ""


def assign_test_split(splits: Iterable[str]) -> list[str]:
    """Return `splits`, with VALIDATION replaced by TEST if no entry is TEST."""
    splits = list(splits)
    if TEST in splits:
        return splits
    return [TEST if split == VALIDATION else split for split in splits]


def find_image_directory(root: Path) -> Path:
    """Return `root`/images, in any letter case, or else `root`.

    An images/ without subdirectories is a class if a sibling directory also contains images.
    """
    directories = _list_visible_subdirectories(root)
    for candidate in directories:
        if candidate.name.casefold() != "images":
            continue
        siblings = (directory for directory in directories if directory != candidate)
        if _list_subdirectories(candidate) or not any(map(_contains_images, siblings)):
            return candidate
    return root


def find_split_directories(root: Path) -> list[Path]:
    """Return the directories, such as train/ and test/, that divide the dataset into splits.

    Beside other directories with images, train/ is a class, and the result is empty. Raise
    `GzslError` if that is ambiguous: several directories have split names, and one of them has
    subdirectories.
    """
    directories = _list_visible_subdirectories(find_image_directory(root))
    split_directories = [path for path in directories if parse_split_name(path.name)]
    other_directories = [
        path for path in directories if path not in split_directories and _contains_images(path)
    ]
    if not other_directories:
        return split_directories
    if len(split_directories) > 1 and any(map(_list_subdirectories, split_directories)):
        split_names = format_truncated_list(path.name for path in split_directories)
        other_names = format_truncated_list(path.name for path in other_directories)
        raise GzslError(
            f"{root} has the split directories {split_names}, and also images in {other_names}: "
            "move those into a split directory, or out of the dataset"
        )
    return []


def find_class_directories(root: Path) -> list[ClassDirectory]:
    """Return the class directories inside each split directory, and then those outside any.

    Errors are as in `find_split_directories`.
    """
    split_directories = find_split_directories(root)
    inside_splits = [
        ClassDirectory(path, parse_split_name(split_directory.name))
        for split_directory in split_directories
        for path in _list_subdirectories(find_image_directory(split_directory))
    ]
    outside_splits = [
        ClassDirectory(path, "")
        for path in _list_subdirectories(find_image_directory(root))
        if path not in split_directories
    ]
    return inside_splits + outside_splits


def is_tool_directory(name: str) -> bool:
    """Return whether `name` is a directory of a known tool or of the operating system.

    Other hidden directories are not, because a class name may start with a dot.
    """
    return is_system_file(name.lstrip(".")) or bool(_TOOL_DIRECTORY_NAME.fullmatch(name.casefold()))


def _contains_images(directory: Path) -> bool:
    return next(find_images(directory), None) is not None


def _list_subdirectories(directory: Path) -> list[Path]:
    """Return the sorted subdirectories, except tool directories."""
    return sorted(
        path for path in directory.iterdir() if path.is_dir() and not is_tool_directory(path.name)
    )


def _list_visible_subdirectories(directory: Path) -> list[Path]:
    return [path for path in _list_subdirectories(directory) if not is_system_file(path.name)]
