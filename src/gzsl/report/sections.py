"""The report's sections on classes, confusions, reliability and features."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gzsl.datasets.schema import Images
from gzsl.datasets.shards import read_features
from gzsl.hybrid.synthesis import Synthetic
from gzsl.metrics.accuracy import compute_class_weights
from gzsl.model.model import Model
from gzsl.report.charts import Chart, build_feature_map, build_reliability_chart
from gzsl.report.class_outcomes import ClassOutcome
from gzsl.report.label_errors import LabelError
from gzsl.report.thumbnails import build_thumbnails

# These limits bound the size of the page.
_MAX_CONFUSIONS = 6
_MAX_IMAGES_PER_CONFUSION = 3
_MAX_LABEL_ERRORS = 24
_MAX_ERROR_IMAGES = 300
_MAX_ERROR_IMAGES_PER_CLASS = 12
_MAX_CONFUSIONS_PER_CLASS = 5
_MAX_PLOTTED_CLASSES = 6
_MAX_PLOTTED_ROWS_PER_CLASS = 40
_MIN_PLOTTED_ROWS = 3


@dataclass(frozen=True)
class Confusion:
    """An off-diagonal entry of the confusion matrix, with example images."""

    label: str
    predicted: str
    count: int
    evaluated_count: int  # images of the class `label`
    error_paths: list[str]
    reference_path: str | None  # an image of the class `predicted`


def build_image_sections(
    images: Images, outcomes: Sequence[ClassOutcome], label_errors: Sequence[LabelError]
) -> dict[str, Any]:
    """Return the template variables 'classes', 'confusions', 'suspects' and 'thumbnails'."""
    # Errors are selected round-robin, so that the limit is spread over the classes.
    rounds = zip_longest(*(outcome.errors[:_MAX_ERROR_IMAGES_PER_CLASS] for outcome in outcomes))
    errors = islice(filter(None, chain.from_iterable(rounds)), _MAX_ERROR_IMAGES)
    error_paths = [path for path, _ in errors]
    confusions = _find_top_confusions(images, outcomes)
    label_errors = label_errors[:_MAX_LABEL_ERRORS]
    paths = [*error_paths, *(error.path for error in label_errors)]
    for confusion in confusions:
        paths += filter(None, (*confusion.error_paths, confusion.reference_path))
    return {
        "classes": _build_class_rows(outcomes, set(error_paths)),
        "confusions": confusions,
        "suspects": label_errors,
        "thumbnails": build_thumbnails(images.root, paths),
    }


def _build_class_rows(outcomes: Sequence[ClassOutcome], error_paths: set[str]) -> list[list[Any]]:
    """Return the arrays that page.js destructures. Other classes are referenced by row index."""
    indices = {outcome.name: index for index, outcome in enumerate(outcomes)}
    return [
        [
            outcome.name,
            int(outcome.unseen),
            outcome.training_count,
            int(outcome.has_test_images),
            outcome.evaluated_count,
            outcome.correct_count,
            [
                (indices[predicted], count)
                for predicted, count in outcome.confusions[:_MAX_CONFUSIONS_PER_CLASS]
            ],
            [(path, indices[name]) for path, name in outcome.errors if path in error_paths],
        ]
        for outcome in outcomes
    ]


def _find_top_confusions(images: Images, outcomes: Sequence[ClassOutcome]) -> list[Confusion]:
    """Return the most frequent confusions, by descending count."""
    entries = [
        (outcome, predicted, count)
        for outcome in outcomes
        for predicted, count in outcome.confusions
    ]
    entries.sort(key=lambda entry: -entry[2])
    confusions = []
    for outcome, predicted, count in entries[:_MAX_CONFUSIONS]:
        error_paths = [path for path, name in outcome.errors if name == predicted]
        confusions.append(
            Confusion(
                label=outcome.name,
                predicted=predicted,
                count=count,
                evaluated_count=outcome.evaluated_count,
                error_paths=error_paths[:_MAX_IMAGES_PER_CONFUSION],
                reference_path=next(iter(images.path[images.label == predicted]), None),
            )
        )
    return confusions


def build_reliability_section(predictions: Mapping[str, np.ndarray]) -> Chart | None:
    """Return the reliability diagram of the test `predictions`, or None if there are none.

    Images are weighted as for the expected calibration error.
    """
    labels = predictions["label"]
    if not len(labels):
        return None
    weights = compute_class_weights(labels, predictions["unseen"])
    correct = labels == predictions["predicted"]
    return build_reliability_chart(predictions["probability"], correct, weights)


def build_feature_section(
    model: Model, images: Images, encoder: str, feature_directory: Path, synthetic: Synthetic
) -> Chart | None:
    """Plot real and synthetic features of a few classes in the hybrid embedding of `encoder`.

    The classes are unseen ones if there are any. Return None if there are fewer than three rows.
    """
    classes = model.classes
    hybrid = model.experts[encoder].hybrid
    candidates = classes.name[classes.unseen] if classes.unseen.any() else classes.name
    indices = np.unique(np.linspace(0, len(candidates) - 1, _MAX_PLOTTED_CLASSES).astype(int))

    def compute_row_mask(labels: np.ndarray) -> np.ndarray:
        mask = np.zeros(len(labels), bool)
        for name in candidates[indices]:
            mask[np.flatnonzero(labels == name)[:_MAX_PLOTTED_ROWS_PER_CLASS]] = True
        return mask

    synthetic_labels = classes.name[synthetic[1].numpy()]
    real_mask = compute_row_mask(images.label)
    synthetic_mask = compute_row_mask(synthetic_labels)
    if real_mask.sum() + synthetic_mask.sum() < _MIN_PLOTTED_ROWS:
        return None
    real_features = torch.from_numpy(read_features(feature_directory, images, real_mask))
    real_embeddings = hybrid.embed(real_features)
    synthetic_embeddings = hybrid.embed_preprocessed(synthetic[0][synthetic_mask])
    embeddings = torch.cat((real_embeddings, synthetic_embeddings)).numpy()
    labels = np.r_[images.label[real_mask], synthetic_labels[synthetic_mask]]
    is_synthetic = np.arange(len(labels)) >= real_mask.sum()
    title = "Real (filled) and synthetic (hollow) features"
    return build_feature_map(title, embeddings, labels, is_synthetic)
