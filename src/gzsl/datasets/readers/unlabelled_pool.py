"""Reader of the unlabelled pool: the images of data.unlabelled, without test set duplicates."""

from pathlib import Path

import numpy as np

from gzsl.datasets.deduplication import match_duplicates
from gzsl.datasets.readers.image_directory import inspect_files
from gzsl.datasets.schema import TEST, Images, sample_pool_indices
from gzsl.errors import GzslError, format_truncated_list
from gzsl.io.discovery import find_input_images


def read_pool(directory: Path, labelled_images: Images) -> tuple[Images, list[str]]:
    """Return the image table of the pool, with blank labels and splits, and notes for the report.

    A large pool is subsampled by `sample_pool_indices`. Unreadable files and duplicates of the test
    images in `labelled_images` are excluded.

    Raises:
        GzslError: `directory` has no images, or the dataset consists of precomputed features.
    """
    if labelled_images.root is None:
        raise GzslError("data.unlabelled needs a backbone, and data.features has none: unset one")
    all_files = list(find_input_images(directory)) if directory.is_dir() else []
    if not all_files:
        raise GzslError(f"data.unlabelled must be a folder with images, and {directory} is not")
    class_count = len(set(labelled_images.label))
    files = [all_files[row] for row in np.sort(sample_pool_indices(len(all_files), class_count))]
    digests, shorter_sides, signatures, errors = inspect_files(files)
    is_readable = np.ones(len(files), bool)
    is_readable[list(errors)] = False

    is_test = labelled_images.split == TEST
    test_digests = labelled_images.sha256[is_test]
    test_signatures = inspect_files(labelled_images.files(is_test)).signatures
    is_duplicate = np.isin(digests.astype("S64"), test_digests.astype("S64"))
    is_duplicate[is_readable] |= match_duplicates(signatures[is_readable], test_signatures)

    paths = np.array([file.relative_to(directory).as_posix() for file in files], dtype=object)
    blank_column = np.full(len(files), "", object)
    pool = Images(
        path=paths,
        label=blank_column,
        split=blank_column,
        sha256=digests,
        side=shorter_sides,
        root=directory.as_posix(),
    ).select_rows(is_readable & ~is_duplicate)
    notes = [
        f"Unlabelled images that were used: {len(pool.path):,} of {len(all_files):,}. "
        f"Copies of test images that were left out: {is_duplicate.sum():,}."
    ]
    if errors:
        unreadable_paths = format_truncated_list(paths[~is_readable], 20)
        notes.append(f"Unlabelled files that cannot be read: {unreadable_paths}.")
    return pool, notes
