"""Feature extraction under DVC, and training and evaluation on those features in this process."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import joblib
import numpy as np

from benchmarks.measuring import ROOT
from benchmarks.projects import CACHE_DIRECTORY, Overrides, reproduce_stage
from gzsl.config.params import Params, load_params
from gzsl.datasets.backbone_files import BACKBONE, LANGUAGE, RECORD_FILE
from gzsl.datasets.schema import TEST, ZERO_SHOT, Classes, Images
from gzsl.datasets.shards import Samples, is_tuned, read_features
from gzsl.io.files import hash_file, read_json, write_json
from gzsl.metrics.accuracy import compute_harmonic_mean
from gzsl.model.assembly import FitResult
from gzsl.model.evaluation import evaluate_model
from gzsl.model.training import train_model
from gzsl.model_selection.folds import Problem, make_problems
from gzsl.pipeline.base import paths

type Result = dict[str, Any]

_PACKAGES_WITHOUT_EFFECT_ON_SCORES = ("cli", "report")


@dataclass(frozen=True)
class Features:
    """A dataset with each encoder's features, one row for each image."""

    images: Images
    classes: Classes
    values: np.ndarray  # (images, backbone width)
    tuned: bool = False  # whether `values` come from a fine-tuned backbone
    language: np.ndarray | None = None  # (images, language model width)

    def select_rows(self, rows: np.ndarray) -> Features:
        """Return the images that the mask or indices `rows` select, with all classes."""
        language = None if self.language is None else self.language[rows]
        return replace(
            self, images=self.images.select_rows(rows), values=self.values[rows], language=language
        )

    def by_encoder(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Return the features of the mask or indices `rows`, keyed by encoder name."""
        matrices = {BACKBONE: self.values, LANGUAGE: self.language}
        return {name: matrix[rows] for name, matrix in matrices.items() if matrix is not None}


@dataclass(frozen=True)
class Extracted:
    """The outputs of the pipeline's backbone stages."""

    pretrained: Features
    kept: Features  # of the weights that validation selected, pretrained or fine-tuned
    record: dict[str, Any]  # the tuning record: each checkpoint's validation `H`, and `kept`


def extract(overrides: Overrides) -> Extracted:
    """Run the pipeline with `overrides` up to `extract@tuned`, and load its features."""
    project = reproduce_stage(overrides, "extract@tuned")
    images = Images.read(project / paths.IMAGES)
    classes = Classes.read(project / paths.DESCRIBED)
    all_rows = np.ones(len(images.path), bool)
    language = None
    if classes.text:
        language = read_features(project / paths.LANGUAGE_FEATURES, images, all_rows)

    def load_features(directory: Path) -> Features:
        values = read_features(directory, images, all_rows)
        return Features(images, classes, values, is_tuned(directory), language)

    return Extracted(
        pretrained=load_features(project / paths.PRETRAINED_FEATURES),
        kept=load_features(project / paths.TUNED_FEATURES),
        record=read_json(project / paths.HIGHRES / RECORD_FILE),
    )


def score(data: Features, overrides: Overrides, seed: int, add_later: bool = False) -> Result:
    """Train on `data` with `overrides` and `seed`, and return the test metrics.

    The result has the keys of results/metrics.json, and also `best` (H at the best seen-class
    offset), `folds` (validation H), `encoders` and, with a language model, `base_to_new` (for
    zero-shot and for the model). With `add_later`, the unseen classes are added after training.
    Results are cached on disk by code, data and parameters.
    """
    params = load_params(changes={**overrides, "seed": seed})
    cache_key = joblib.hash(
        [
            _hash_source_files(),
            json.dumps([data.images.label.tolist(), data.images.split.tolist()]),
            data.classes.stack_descriptors(),
            data.values,
            data.language,
            repr(params),
            add_later,
        ]
    )
    cache_path = CACHE_DIRECTORY / "scores" / f"{cache_key}.json"
    if not cache_path.exists():
        write_json(cache_path, _train_and_evaluate(data, params, add_later))
    result: Result = read_json(cache_path)
    return result


def _hash_source_files() -> list[str]:
    package = ROOT / "src/gzsl"
    return [
        hash_file(path)
        for path in sorted(package.rglob("*.py"))
        if path.relative_to(package).parts[0] not in _PACKAGES_WITHOUT_EFFECT_ON_SCORES
    ]


def problems(data: Features, classes: Classes, params: Params) -> dict[str, Problem]:
    """Return each encoder's training task and folds, from the non-test images of `data`."""
    samples = {
        name: Samples.from_split(features, data.images, classes, data.tuned and name == BACKBONE)
        for name, features in data.by_encoder(data.images.split != TEST).items()
    }
    return make_problems(samples, classes, params.hybrid.folds)


def train(data: Features, classes: Classes, params: Params) -> FitResult:
    """Train a model of `classes` on the non-test images of `data`."""
    return train_model(problems(data, classes, params), params)


def _train_and_evaluate(data: Features, params: Params, add_later: bool) -> Result:
    is_test = data.images.split == TEST
    classes = data.classes.select_rows(~data.classes.unseen) if add_later else data.classes
    fit_result = train(data, classes, params)
    model = fit_result.model
    baseline = fit_result.baseline
    if add_later:
        model = model.add_encoded_classes(data.classes.select_rows(data.classes.unseen))
        baseline = model.head  # The fitted baseline lacks the added classes, and is not reported.
    test_features = data.by_encoder(is_test)
    evaluation = evaluate_model(
        model, baseline, data.images, test_features, data.classes.text.get(ZERO_SHOT)
    )
    extra_metrics = {
        "best": evaluation.details["H_at_best_offset"],
        "folds": fit_result.record["validation"]["H"],
        "encoders": list(model.experts),
    }
    if data.language is not None:
        labels = classes.index(data.images.label[is_test])
        model_scores = model.scores(model.stack_features(test_features)).numpy()
        zero_shot_scores = data.language[is_test] @ classes.text[ZERO_SHOT].T
        extra_metrics["base_to_new"] = [
            compute_base_to_new_score(scores, labels, classes.unseen)
            for scores in (zero_shot_scores, model_scores)
        ]
    return evaluation.figures | extra_metrics


def compute_base_to_new_score(scores: np.ndarray, labels: np.ndarray, is_new: np.ndarray) -> float:
    """Return the harmonic mean of the per-image accuracies on base and new classes, in percent.

    `scores` is `(images, classes)`, `labels` is `(images,)`, and the mask `is_new` is
    `(classes,)`. Each image is classified only among the classes of its own group.
    """
    is_candidate = is_new == is_new[labels, None]
    is_correct = np.where(is_candidate, scores, -np.inf).argmax(1) == labels
    new_accuracy = is_correct[is_new[labels]].mean()
    base_accuracy = is_correct[~is_new[labels]].mean()
    return float(100 * compute_harmonic_mean(new_accuracy, base_accuracy))
