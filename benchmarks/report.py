"""Update "The released model" and "Wrong labels" in docs/accuracy.md.

Usage: python -m benchmarks.report DIRECTORY, with the DIRECTORY of benchmarks.names.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.pages import ACCURACY_PAGE, update_page
from benchmarks.projects import (
    FIXED_SPLIT_DATASETS,
    FROZEN_BACKBONE,
    NO_LANGUAGE_MODEL,
    Overrides,
    parse_data_directory,
)
from benchmarks.runs import Features, extract, train
from benchmarks.variations import resample_dataset
from gzsl.config.params import load_params
from gzsl.datasets.schema import TEST, VALIDATION
from gzsl.model.release import get_released_classes
from gzsl.report.label_errors import find_label_errors
from gzsl.report.markup import format_markdown_table

_MAX_CLASSES = 30
_MAX_IMAGES_PER_CLASS = 40
_LABEL_NOISE_RATE = 0.03


def _extract_pretrained_features(data_directory: Path) -> dict[str, Features]:
    """Return each dataset's pretrained features.

    Eurosat and signs reuse the first runs of benchmarks.names. To save hours, the others skip
    fine-tuning, and those with a class table also skip the language model.
    """
    overrides: dict[str, Overrides] = {
        name: {"data.path": str(data_directory / name), "data.seed": 0}
        for name in ("eurosat", "signs")
    }
    overrides["pets"] = FROZEN_BACKBONE | {"data.path": str(data_directory / "pets")}
    for title, name in FIXED_SPLIT_DATASETS.items():
        dataset = data_directory / name
        overrides[title] = NO_LANGUAGE_MODEL | FROZEN_BACKBONE | {"data.path": str(dataset)}
    return {title: extract(values).pretrained for title, values in overrides.items()}


def _score_release(data: Features) -> list[str]:
    """Return the mean per-class test accuracy of the evaluated and the released model.

    Both models are trained on a sample of the non-test images of `data`.
    """
    params = load_params()
    is_test = data.images.split == TEST
    sample = resample_dataset(data.select_rows(~is_test), _MAX_CLASSES, _MAX_IMAGES_PER_CLASS)
    evaluated_model = train(sample, sample.classes, params).model

    release_split = np.where(sample.images.split == TEST, VALIDATION, sample.images.split)
    release_data = replace(sample, images=replace(sample.images, split=release_split))
    release_classes = get_released_classes(sample.classes, release_data.images)
    released_model = train(release_data, release_classes, params).model

    is_scored = is_test & np.isin(data.images.label, release_classes.name)
    labels = data.images.label[is_scored]
    cells = []
    for model in (evaluated_model, released_model):
        features = model.stack_features(data.by_encoder(is_scored))
        predictions = model.classes_[model.predict_top_k(features, 1)[0][:, 0]]
        class_accuracies = pd.Series(predictions == labels).groupby(labels).mean()
        cells.append(f"{100 * class_accuracies.mean():.1f}")
    return cells


def _score_label_error_detection(data: Features) -> list[str]:
    """Corrupt random training labels, and return the counts of true and false positives."""
    rng = np.random.default_rng(0)
    is_training = data.images.split != TEST
    images = data.images.select_rows(is_training)
    labels = images.label.copy()
    seen_names = np.unique(labels)
    corrupted_count = round(_LABEL_NOISE_RATE * len(labels))
    corrupted_rows = rng.choice(len(labels), corrupted_count, replace=False)
    labels[corrupted_rows] = [
        rng.choice(seen_names[seen_names != label]) for label in labels[corrupted_rows]
    ]
    features = list(data.by_encoder(is_training).values())
    errors = find_label_errors(replace(images, label=labels), features)
    flagged_paths = {error.path for error in errors}
    true_positive_count = len(flagged_paths & set(images.path[corrupted_rows]))
    false_positive_count = len(flagged_paths) - true_positive_count
    return [
        f"{true_positive_count} of {corrupted_count}",
        f"{false_positive_count} of {len(labels) - corrupted_count:,}",
    ]


def main() -> None:
    datasets = _extract_pretrained_features(parse_data_directory(__doc__))
    release_rows = [[title, *_score_release(data)] for title, data in datasets.items()]
    error_rows = [[title, *_score_label_error_detection(data)] for title, data in datasets.items()]
    fragments = {
        "report.released": format_markdown_table(["data", "evaluated", "released"], release_rows),
        "report.label_errors": format_markdown_table(
            ["data", "planted, named", "others, named"], error_rows
        ),
    }
    update_page(ACCURACY_PAGE, fragments)


if __name__ == "__main__":
    main()
