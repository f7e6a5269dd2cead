"""Construction of a dataset directory's image table, by decoding and hashing every file."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
from joblib import Parallel, delayed
from tqdm import tqdm

from gzsl.datasets.class_table.name_lookup import match_names
from gzsl.datasets.deduplication import (
    MIN_DECODED_SIZE,
    SIGNATURE_BYTES,
    GroupDuplicates,
    compute_signature,
    group_duplicates,
)
from gzsl.datasets.readers.file_list import FileList
from gzsl.datasets.schema import TEST, Classes, Images
from gzsl.errors import GzslError, format_truncated_list
from gzsl.io.files import hash_file
from gzsl.io.images import UnreadableImage, decode_image
from gzsl.runtime.startup import exit_with_parent, set_up_process

_FILES_PER_TASK = 64
# Inspecting a small image mostly holds the GIL, so threads do not scale. Worker processes take a
# second to start, which is amortized above this file count.
_MAX_FILES_FOR_THREADS = 5000


class InspectionResult(NamedTuple):
    """The properties of `n` image files. Rows listed in `errors` hold placeholder values."""

    digests: np.ndarray  # (n,) SHA-256 hex digests
    shorter_sides: np.ndarray  # (n,) in pixels
    signatures: np.ndarray  # (n, SIGNATURE_BYTES)
    errors: dict[int, str]  # the error message of each unreadable file, by row


def read_images(
    root: Path, file_list: FileList, classes: Classes
) -> tuple[Images, GroupDuplicates]:
    """Return the image table of `file_list`, and a function that groups its duplicates.

    Raise `GzslError` if a label matches none of `classes`, if the user's split omits an image of a
    seen class, or if a file below `root` cannot be decoded.
    """
    class_by_label = match_names(
        [*file_list.labels, *file_list.empty_classes], classes, f"directories or labels in {root}"
    )
    class_names = np.array([class_by_label[label] for label in file_list.labels], dtype=object)
    labels = classes.index(class_names)
    paths = np.array(file_list.paths, dtype=object)
    split = np.array(file_list.splits, dtype=object)
    if (split != "").any():
        split[classes.unseen[labels] & (split == "")] = TEST
        if unlisted_paths := list(paths[split == ""]):
            table_names = format_truncated_list(path.name for path in file_list.table_paths)
            raise GzslError(
                f"{table_names} does not list {format_truncated_list(unlisted_paths)}: add rows "
                "for these images, or remove the files"
            )

    digests, shorter_sides, signatures, errors = inspect_files([root / path for path in paths])
    if errors:
        messages = "\n  ".join(sorted(errors.values()))
        raise GzslError(f"{len(errors)} files cannot be read. Repair or remove them:\n  {messages}")

    def group_rows(row_mask: np.ndarray) -> np.ndarray:
        return group_duplicates(signatures[row_mask], labels[row_mask], digests[row_mask])

    return Images(paths, class_names, split, digests, shorter_sides, root.as_posix()), group_rows


def inspect_files(files: list[Path]) -> InspectionResult:
    """Decode and hash `files` in parallel. Unreadable files are reported in the result."""
    result = _allocate_result(len(files))
    batch_slices = [
        slice(start, start + _FILES_PER_TASK) for start in range(0, len(files), _FILES_PER_TASK)
    ]
    parallel = Parallel(
        n_jobs=-1,
        backend="loky" if len(files) > _MAX_FILES_FOR_THREADS else "threading",
        return_as="generator",
        initializer=_init_worker,
        initargs=(os.getpid(),),
    )
    batches = parallel(delayed(_inspect_batch)(files[rows]) for rows in batch_slices)
    with tqdm(total=len(files), desc="checking images", unit="image", delay=2) as progress:
        for rows, batch in zip(batch_slices, batches, strict=True):
            result.digests[rows] = batch.digests
            result.shorter_sides[rows] = batch.shorter_sides
            result.signatures[rows] = batch.signatures
            result.errors.update({rows.start + row: error for row, error in batch.errors.items()})
            progress.update(len(batch.digests))
    return result


def _init_worker(parent_pid: int) -> None:
    set_up_process()
    exit_with_parent(parent_pid)


def _inspect_batch(files: list[Path]) -> InspectionResult:
    result = _allocate_result(len(files))
    for row, file in enumerate(files):
        try:
            image, result.shorter_sides[row] = decode_image(file, MIN_DECODED_SIZE)
            result.digests[row] = hash_file(file)
            result.signatures[row] = compute_signature(image)
        except UnreadableImage as error:
            result.errors[row] = str(error)
    return result


def _allocate_result(file_count: int) -> InspectionResult:
    return InspectionResult(
        digests=np.empty(file_count, object),
        shorter_sides=np.zeros(file_count, np.int32),
        signatures=np.zeros((file_count, SIGNATURE_BYTES), np.uint8),
        errors={},
    )
