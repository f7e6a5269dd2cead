"""Each stage's time and peak memory on simulated data: python -m benchmarks.growth [CASE...]"""

import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from PIL import Image

from benchmarks.measuring import measure_command
from benchmarks.projects import NO_LANGUAGE_MODEL, STAGES, prepare_project, write_tiny_vit
from gzsl.io.parquet import write_parquet
from gzsl.report.markup import format_markdown_table


class _Case(NamedTuple):
    row_count: int
    class_count: int
    feature_width: int | None  # of precomputed features; None for a dataset of images


_CASES = {
    "A": _Case(10_000, 200, None),
    "B": _Case(100_000, 2_000, None),
    "C": _Case(10_000, 200, 2048),
    "D": _Case(100_000, 2_000, 2048),
    "E": _Case(1_000_000, 10_000, 384),
}
_ATTRIBUTE_COUNT = 64
_VALUES_PER_IMAGE = 4 * 4 * 3  # a simulated image is an upscaled 4×4 RGB grid


def simulate_features(
    row_count: int, class_count: int, width: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return features `(row_count, width)`, labels `(row_count,)` and descriptors.

    The descriptors are `(class_count, 64)`. A feature is a linear function of its class's
    descriptor plus Gaussian noise, whose variance is proportional to `width`.
    """
    rng = np.random.default_rng(0)
    labels = np.arange(row_count) % class_count
    descriptors = rng.normal(size=(class_count, _ATTRIBUTE_COUNT))
    class_means = descriptors @ rng.normal(size=(_ATTRIBUTE_COUNT, width)) / _ATTRIBUTE_COUNT**0.5
    noise_scale = (width / _VALUES_PER_IMAGE) ** 0.5
    features = rng.standard_normal((row_count, width), np.float32) * noise_scale
    features += class_means.astype(np.float32)[labels]
    return features, labels, descriptors


def _write_dataset(directory: Path, case: _Case) -> dict[str, object]:
    """Write the dataset of `case` to `directory`, and return the overrides that read it."""
    width = case.feature_width or _VALUES_PER_IMAGE
    features, labels, descriptors = simulate_features(case.row_count, case.class_count, width)
    names = np.array([f"class {index}" for index in range(case.class_count)], dtype=object)
    table_path = directory / "classes.csv"
    class_table = pd.DataFrame(descriptors, pd.Index(names, name="class")).add_prefix("attribute ")
    class_table.to_csv(table_path, float_format="%.4f")
    if case.feature_width:
        features_path = directory / "features.parquet"
        write_parquet(features_path, {"label": names[labels], "features": features}, {})
        return {"data.features": str(features_path), "data.classes": str(table_path)}
    for index, pixels in enumerate((128 + 40 * features).clip(0, 255).astype(np.uint8)):
        class_directory = directory / "images" / names[labels[index]]
        class_directory.mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(pixels.reshape(4, 4, 3)).resize((64, 64))
        image.save(class_directory / f"{index}.jpg")
    return {"data.path": str(directory), "finetune_highres.size": 64, "train_lowres.size": 32}


def main() -> None:
    case_names = sys.argv[1:] or list(_CASES)
    rows = [[stage] for stage in STAGES]
    for case_name in case_names:
        with tempfile.TemporaryDirectory() as temp_name:
            directory = Path(temp_name)
            overrides = _write_dataset(directory, _CASES[case_name])
            overrides |= write_tiny_vit(directory) | NO_LANGUAGE_MODEL
            project = prepare_project(directory / "project", overrides)
            for stage, row in zip(STAGES, rows, strict=True):
                command = [sys.executable, "-m", *f"stages.{stage}".split()]
                measurement = measure_command(command, project)
                row.append(f"{measurement.seconds:.0f} / {measurement.gigabytes:.1f}")
                print(case_name, stage, row[-1], file=sys.stderr)
    print(format_markdown_table(["seconds / GB", *case_names], rows))


if __name__ == "__main__":
    main()
