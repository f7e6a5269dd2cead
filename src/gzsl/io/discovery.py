"""Recursive discovery of image files in a directory."""

import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from PIL import Image

from gzsl.errors import format_truncated_list
from gzsl.io.images import UNSUPPORTED_SUFFIXES, open_file
from gzsl.log import logger

_SYSTEM_FILE_NAMES = {
    "thumbs.db",
    "ehthumbs.db",
    "desktop.ini",
    "__macosx",
    "@eadir",
    "__pycache__",
}
# Pillow registers some of these suffixes, but they denote documents, data or video.
_NON_IMAGE_SUFFIXES = frozenset(
    ".txt .md .json .xml .xmp .csv .tsv .yaml .yml .pdf .h5 .hdf .mpg .mpeg .bufr .grib".split()  # noqa: SIM905
)


def is_system_file(name: str) -> bool:
    """Return whether `name` is a hidden file, or metadata written by a file manager or Python."""
    return name.startswith(".") or name.casefold() in _SYSTEM_FILE_NAMES


def walk_files(directory: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the files in `directory` recursively, in sorted order, except system files.

    Symlinks are followed unless they form a cycle. `ancestors` are the resolved directories that
    were traversed to reach `directory`.
    """
    resolved_directory = directory.resolve()
    if any(ancestor.is_relative_to(resolved_directory) for ancestor in ancestors):
        return
    for entry in sorted(os.scandir(directory), key=lambda entry: entry.name):
        if is_system_file(entry.name):
            continue
        if entry.is_dir():
            yield from walk_files(Path(entry.path), (*ancestors, resolved_directory))
        else:
            yield Path(entry.path)


def find_images(directory: Path) -> Iterator[Path]:
    """Yield the files of `walk_files(directory)` for which `is_image` is true."""
    return filter(is_image, walk_files(directory))


def find_input_images(directory: Path) -> Iterator[Path]:
    """Yield the images below `directory`, and then log a warning that lists the skipped files.

    Images in an unsupported format are yielded too, so that decoding reports them, unless a
    supported image has the same stem, as a camera's JPEG does beside its raw file.
    """
    skipped_paths = []
    for path in walk_files(directory):
        is_unsupported = path.suffix.lower() in UNSUPPORTED_SUFFIXES and not path.is_fifo()
        if is_image(path) or (is_unsupported and not _has_supported_copy(path)):
            yield path
        else:
            skipped_paths.append(path.relative_to(directory))
    if skipped_paths:
        logger.warning(
            f"skipped files in {directory} that are not supported images: "
            f"{format_truncated_list(skipped_paths)}"
        )


def _has_supported_copy(path: Path) -> bool:
    suffixes = (".jpg", ".jpeg", ".heic", ".png", ".tif", ".tiff")
    return any(
        path.with_suffix(cased_suffix).is_file()
        for suffix in suffixes
        for cased_suffix in (suffix, suffix.upper())
    )


def is_image(path: Path) -> bool:
    """Return whether `path` is an image, by its suffix or, if that is unknown, by its content."""
    suffix = path.suffix.lower()
    if suffix in _NON_IMAGE_SUFFIXES or path.is_fifo():
        return False
    # A broken symlink counts as an image, so that decoding reports it.
    if suffix in _get_image_suffixes() or not path.exists():
        return True
    try:
        with open_file(path):
            return True
    except Exception:  # Pillow raises errors of many types on damaged files
        return False


@cache
def _get_image_suffixes() -> set[str]:
    return {*Image.registered_extensions(), ".heic", ".heif"}
