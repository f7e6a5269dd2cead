"""Skip markers. DVC requires every output to exist, also if its stage has nothing to do."""

from enum import StrEnum
from pathlib import Path

import numpy as np

from gzsl.io.files import atomic_directory, atomic_write, read_json, write_json
from gzsl.io.parquet import read_metadata, write_parquet

_MARKER_FILE = "skipped.json"
_REASON_KEY = "skipped"


class SkipReason(StrEnum):
    """Why an output is empty. The values are stored in the markers."""

    USER_DATASET = "user_dataset"  # data.path or data.features replaces the demo dataset
    NO_LANGUAGE_MODEL = "no_language_model"
    NO_UNLABELLED_IMAGES = "no_unlabelled_images"
    PRECOMPUTED_FEATURES = "precomputed_features"  # data.features leaves no backbone to tune
    KEPT_BACKBONE = "kept_backbone"  # backbone.keep supplies the tuned weights


def write_skip_marker(output_path: Path, reason: SkipReason) -> None:
    """Replace the directory or Parquet file `output_path` by an empty one that records `reason`."""
    marker = {_REASON_KEY: reason.value}
    if output_path.suffix == ".parquet":
        with atomic_write(output_path) as temp_path:
            write_parquet(temp_path, {"label": np.empty(0, object)}, marker)
    else:
        with atomic_directory(output_path) as temp_directory:
            write_json(temp_directory / _MARKER_FILE, marker)


def read_skip_reason(output_path: Path) -> SkipReason | None:
    """Return why the directory or Parquet file `output_path` is empty, or None if it is not."""
    marker = {}
    if output_path.suffix == ".parquet":
        marker = read_metadata(output_path)
    elif (output_path / _MARKER_FILE).is_file():
        marker = read_json(output_path / _MARKER_FILE)
    return SkipReason(marker[_REASON_KEY]) if _REASON_KEY in marker else None
