"""Feature storage: a directory of Parquet shards, in the row order of the image table."""

import shutil
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gzsl.datasets.schema import IMAGES_FILE, TEST, VALIDATION, Classes, Images
from gzsl.errors import GzslError
from gzsl.io.files import atomic_directory, atomic_write
from gzsl.io.parquet import read_metadata, read_parquet, write_parquet

FORMAT_VERSION = 1
SHARD_ROWS = 2048
_SHARD_PATTERN = "part-*.parquet"


@dataclass(frozen=True)
class Samples:
    """The features and labels of the training and validation images, never of test images."""

    features: np.ndarray  # (rows, width)
    labels: np.ndarray  # (rows,) indices into the class table
    held_out: np.ndarray  # (rows,) mask of the rows excluded from fine-tuning
    tuned: bool = False  # whether the backbone was fine-tuned on the other rows
    language: np.ndarray | None = None  # the same rows from the language model's image encoder

    @classmethod
    def from_split(
        cls, features: np.ndarray, images: Images, classes: Classes, tuned: bool = False
    ) -> Samples:
        """Build samples from `features`, which has one row per non-test row of `images`."""
        non_test = images.split != TEST
        labels = classes.index(images.label[non_test])
        held_out = images.split[non_test] == VALIDATION
        return cls(features, labels, held_out, tuned)


def get_shard_slices(row_count: int) -> list[slice]:
    """Return the rows of each shard. The last slice may extend beyond `row_count`."""
    return [slice(start, start + SHARD_ROWS) for start in range(0, row_count, SHARD_ROWS)]


def get_shard_path(directory: Path, rows: slice) -> Path:
    """Return the path of the shard for `rows`, a slice from `get_shard_slices`."""
    return directory / f"part-{rows.start // SHARD_ROWS:06d}.parquet"


def write_shard(
    directory: Path, images: Images, rows: slice, features: np.ndarray, provenance: dict[str, Any]
) -> None:
    """Write one shard atomically.

    Args:
        directory: The shard directory.
        images: The whole image table.
        rows: The shard's rows of `images`, from `get_shard_slices`.
        features: `(shard rows, width)`, stored as float32.
        provenance: The backbone and preprocessing that produced `features`, stored as metadata.
    """
    columns = {name: getattr(images, name)[rows] for name in ("path", "label", "split", "sha256")}
    columns["features"] = features.astype(np.float32, copy=False)
    with atomic_write(get_shard_path(directory, rows)) as temp_path:
        write_parquet(temp_path, columns, {"format_version": FORMAT_VERSION, **provenance})


def read_features(directory: Path, images: Images, row_mask: np.ndarray) -> np.ndarray:
    """Return the features `(row_mask.sum(), width)` of the selected rows of `images`.

    Raise `GzslError` if the shards in `directory` do not match `images` or have a newer format.
    """
    features = np.empty((0, 0), np.float32)
    offset = 0
    for rows, shard_features in _iter_shards(directory, images):
        if rows.start == 0:
            features = np.empty((int(row_mask.sum()), shard_features.shape[1]), np.float32)
        selected = shard_features[row_mask[rows]]
        features[offset : offset + len(selected)] = selected
        offset += len(selected)
    return features


def read_samples(directory: Path, images: Images, classes: Classes) -> Samples:
    """Return the non-test rows of the shards in `directory`. Errors are as in `read_features`."""
    features = read_features(directory, images, images.split != TEST)
    return Samples.from_split(features, images, classes, is_tuned(directory))


def read_pool_features(directory: Path, encoder_names: Iterable[str]) -> np.ndarray | None:
    """Return the features `(images, total width)` of the unlabelled images, or None if none exist.

    `directory` holds an image table and one shard directory per encoder. The encoders' features
    are concatenated in the order of `encoder_names`.
    """
    table_path = directory / IMAGES_FILE
    if not table_path.exists():
        return None
    pool = Images.read(table_path)
    if not len(pool.path):
        return None
    all_rows = np.ones(len(pool.path), bool)
    return np.hstack([read_features(directory / name, pool, all_rows) for name in encoder_names])


def filter_shard_directories(directories: Mapping[str, Path]) -> dict[str, Path]:
    """Return the entries of `directories` that contain at least one shard."""
    return {name: path for name, path in directories.items() if any(path.glob(_SHARD_PATTERN))}


def is_tuned(directory: Path) -> bool:
    """Return whether the shards come from a backbone that was fine-tuned on this dataset."""
    metadata = read_metadata(min(directory.glob(_SHARD_PATTERN)))
    return bool(metadata.get("backbone", {}).get("tuned"))


def copy_shards(source_directory: Path, output_directory: Path) -> None:
    """Replace `output_directory` atomically with a copy of the shards in `source_directory`."""
    with atomic_directory(output_directory) as temp_directory:
        for path in source_directory.glob(_SHARD_PATTERN):
            shutil.copyfile(path, temp_directory / path.name)


def _iter_shards(directory: Path, images: Images) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield the rows and features of each shard, after checking its digests against `images`."""
    paths = sorted(directory.glob(_SHARD_PATTERN))
    row_slices = get_shard_slices(len(images.path))
    mismatch_message = f"{directory} does not match the image table: run `dvc repro`"
    if len(paths) != len(row_slices):
        raise GzslError(mismatch_message)
    for path, rows in zip(paths, row_slices, strict=True):
        columns, metadata = read_parquet(path)
        if metadata["format_version"] > FORMAT_VERSION:
            raise GzslError(
                f"{path} has format {metadata['format_version']}, and this gzsl reads up to "
                f"{FORMAT_VERSION}: upgrade gzsl"
            )
        if not np.array_equal(columns["sha256"], images.sha256[rows]):
            raise GzslError(mismatch_message)
        yield rows, columns["features"]
