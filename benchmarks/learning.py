"""Update "Learning after training", "Familiar images" and "ONNX" in docs/accuracy.md.

Usage: python -m benchmarks.learning DIRECTORY, with the DIRECTORY of benchmarks.names.
"""

import shutil
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mean

import numpy as np
from PIL import Image

from benchmarks import base_to_new
from benchmarks.pages import ACCURACY_PAGE, update_page
from benchmarks.pools import generate_pools, split_in_halves
from benchmarks.projects import (
    CACHE_DIRECTORY,
    FIXED_SPLIT_DATASETS,
    RANDOM_SPLIT_DATASETS,
    Overrides,
    make_name_only_overrides,
    parse_data_directory,
    reproduce_stage,
)
from benchmarks.runs import Features, compute_base_to_new_score, extract, train
from gzsl.config.params import load_params
from gzsl.datasets.backbone_files import get_encoder_file_names
from gzsl.datasets.sampling import draw_within_class_ranks
from gzsl.datasets.schema import TEST, TRAIN
from gzsl.inference.verified_files import VerifiedFiles
from gzsl.io.images import ImageLike
from gzsl.metrics.accuracy import compute_harmonic_mean
from gzsl.model.model import Model
from gzsl.pipeline.base import paths
from gzsl.report.markup import format_markdown_table

_SHOT_COUNTS = (1, 3, 10)  # labelled images added to each unseen class
_OOD_IMAGE_COUNT = 100  # from each other dataset
_ONNX_IMAGE_COUNT = 300

type _Gains = dict[str, dict[str, list[float]]]  # by pool, then by dataset; one for each half
type _OodFeatures = dict[str, list[np.ndarray]]  # by model; a matrix for each other dataset


@dataclass(frozen=True)
class _Run:
    """A dataset, and the model trained on it with the default parameters."""

    data: Features
    model: Model

    def get_test_set(self, model: Model | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return the test features, stacked for `model` or the run's own, and their labels."""
        is_test = self.data.images.split == TEST
        labels = self.data.classes.index(self.data.images.label[is_test])
        return (model or self.model).stack_features(self.data.by_encoder(is_test)), labels

    def sample_test_images(self, image_count: int) -> list[Path]:
        """Return the paths of `image_count` random test images."""
        test_rows = np.flatnonzero(self.data.images.split == TEST)
        return self.data.images.files(np.random.default_rng(0).permutation(test_rows)[:image_count])

    def compute_class_accuracies(
        self, model: Model, test_mask: np.ndarray, equal_priors: bool
    ) -> np.ndarray:
        """Return each class's accuracy in percent, on the test images of `test_mask`."""
        features, labels = self.get_test_set(model)
        labels = labels[test_mask]
        top_classes = model.predict_top_k(
            features[test_mask], 1, shares="equal" if equal_priors else "learned"
        )[0]
        is_correct = top_classes[:, 0] == labels
        return np.asarray(100 * np.bincount(labels, is_correct) / np.bincount(labels))

    def compute_h(self, model: Model, test_mask: np.ndarray) -> float:
        """Return H with equal priors. The unseen classes are those of the run, not of `model`."""
        accuracies = self.compute_class_accuracies(model, test_mask, equal_priors=True)
        is_unseen = self.data.classes.unseen
        unseen_accuracy = accuracies[is_unseen].mean()
        seen_accuracy = accuracies[~is_unseen].mean()
        return float(compute_harmonic_mean(unseen_accuracy, seen_accuracy))


def _train_run(title: str, overrides: Overrides) -> _Run:
    """Train a model, with its own copy of the encoders: the next run overwrites the project's."""
    data = extract(overrides).kept
    model = train(data, data.classes, load_params()).model
    project = reproduce_stage(overrides, "extract@tuned")
    encoder_directory = CACHE_DIRECTORY / "encoders" / title
    for name in model.experts:
        shutil.copytree(project / paths.ENCODER_OF[name], encoder_directory, dirs_exist_ok=True)
    encoders = {
        name: VerifiedFiles.from_directory(encoder_directory, get_encoder_file_names(name))
        for name in model.experts
    }
    return _Run(data, replace(model, encoders=encoders))


def _extract_ood_features(runs: dict[str, _Run]) -> _OodFeatures:
    """Encode a sample of every other dataset with each run's model."""
    samples = {title: run.sample_test_images(_OOD_IMAGE_COUNT) for title, run in runs.items()}
    return {
        title: [run.model.features(sample) for source, sample in samples.items() if source != title]
        for title, run in runs.items()
    }


def _compute_pool_gains(runs: dict[str, _Run], ood_features: _OodFeatures) -> tuple[_Gains, _Gains]:
    """Return the gains from `adapt` in H, and in accuracy under the pool's class distribution."""
    h_gains: _Gains = defaultdict(lambda: defaultdict(list))
    accuracy_gains: _Gains = defaultdict(lambda: defaultdict(list))
    for title, run in runs.items():
        features, labels = run.get_test_set()
        is_unseen = run.model.classes.unseen
        ood_matrix = np.vstack(ood_features[title])
        for in_pool in split_in_halves(labels):
            is_scored = ~in_pool
            initial_h = run.compute_h(run.model, is_scored)
            initial_accuracies = run.compute_class_accuracies(
                run.model, is_scored, equal_priors=True
            )
            for pool in generate_pools(features[in_pool], labels[in_pool], is_unseen, ood_matrix):
                adapted = run.model.adapt_features(pool.features)
                accuracies = run.compute_class_accuracies(adapted, is_scored, equal_priors=False)
                accuracy_gain = float((accuracies - initial_accuracies) @ pool.class_priors)
                accuracy_gains[pool.title][title].append(accuracy_gain)
                h_gains[pool.title][title].append(run.compute_h(adapted, is_scored) - initial_h)
    return h_gains, accuracy_gains


def _format_gain_table(gains: _Gains) -> str:
    rows = []
    for pool_title, gains_by_dataset in gains.items():
        means = [mean(values) for values in gains_by_dataset.values()]
        rows.append([pool_title, *(f"{value:+.1f}" for value in [*means, mean(means)])])
    dataset_titles = next(iter(gains.values()))
    return format_markdown_table(["pool", *dataset_titles, "mean"], rows)


def _score_base_to_new(run: _Run) -> tuple[float, float]:
    """Return the base-to-new score before and after adapting to the other half of the test set."""
    features, labels = run.get_test_set()
    initial_scores = run.model.scores(features).numpy()
    adapted_scores = np.empty_like(initial_scores)
    for in_pool in split_in_halves(labels):
        adapted = run.model.adapt_features(features[in_pool])
        adapted_scores[~in_pool] = adapted.scores(features[~in_pool], shares="equal")
    is_new = run.data.classes.unseen
    return (
        compute_base_to_new_score(initial_scores, labels, is_new),
        compute_base_to_new_score(adapted_scores, labels, is_new),
    )


def _retrain_with_test_images(data: Features, test_mask: np.ndarray) -> Model:
    """Train on the same features, with the test images of `test_mask` as training images."""
    split = data.images.split.copy()
    split[np.flatnonzero(split == TEST)[test_mask]] = TRAIN
    classes = replace(data.classes, unseen=np.zeros_like(data.classes.unseen))
    extended_data = replace(data, images=replace(data.images, split=split))
    return train(extended_data, classes, load_params()).model


def _build_added_images_table(runs: dict[str, _Run]) -> str:
    rows = []
    for title, run in runs.items():
        features, labels = run.get_test_set()
        model = run.model
        is_unseen = model.classes.unseen[labels]
        ranks = draw_within_class_ranks(labels, np.random.default_rng(0))
        is_scored = ~is_unseen | (ranks >= max(_SHOT_COUNTS))
        row = [title, f"{run.compute_h(model, is_scored):.1f}"]
        for shot_count in _SHOT_COUNTS:
            is_added = is_unseen & (ranks < shot_count)
            edited = model.add_features(model.classes_[labels[is_added]], features[is_added])
            retrained = _retrain_with_test_images(run.data, is_added)
            edited_h = run.compute_h(edited, is_scored)
            retrained_h = run.compute_h(retrained, is_scored)
            row.append(f"{edited_h:.1f} / {retrained_h:.1f}")
        rows.append(row)
    header = ["data", "none", *(f"{shot_count} a class" for shot_count in _SHOT_COUNTS)]
    return format_markdown_table(header, rows)


def _make_blank_images() -> list[ImageLike]:
    """Return 40 single-color images: 6 gray levels and 34 random colors."""
    grays = [(level,) * 3 for level in range(0, 256, 51)]
    colors = [tuple(rgb) for rgb in np.random.default_rng(0).integers(0, 256, (34, 3)).tolist()]
    return [Image.new("RGB", (224, 224), color) for color in grays + colors]


def _compute_percentage(mask: np.ndarray | None) -> float:
    assert mask is not None, "`familiar` needs a model with exemplars"
    return 100 * float(np.mean(mask))


def _build_familiar_table(runs: dict[str, _Run], ood_features: _OodFeatures) -> str:
    rows = []
    for title, run in runs.items():
        features, labels = run.get_test_set()
        model = run.model
        is_unseen = model.classes.unseen[labels]
        seen_only_model = model.remove_classes(model.classes_[model.classes.unseen])
        percentages = [
            _compute_percentage(model.is_familiar(features[~is_unseen])),
            _compute_percentage(model.is_familiar(features[is_unseen])),
            max(_compute_percentage(model.is_familiar(matrix)) for matrix in ood_features[title]),
            _compute_percentage(model.familiar(_make_blank_images())),
            _compute_percentage(seen_only_model.is_familiar(features[is_unseen])),
        ]
        rows.append([title, *(f"{percentage:.1f}" for percentage in percentages)])
    header = ["model", "seen classes", "unseen classes", "another dataset, at worst"]
    return format_markdown_table([*header, "blank images", "classes left out"], rows)


def _compute_onnx_agreement(run: _Run) -> float:
    """Return the percentage of test images on which the ONNX export and the model agree."""
    from onnxruntime import InferenceSession

    onnx_path = CACHE_DIRECTORY / "model.onnx"
    run.model.onnx(onnx_path)
    session = InferenceSession(onnx_path)
    image_paths = run.sample_test_images(_ONNX_IMAGE_COUNT)
    onnx_labels = []
    for path in image_paths:
        pixels = np.asarray(Image.open(path).convert("RGB"))[None]
        onnx_labels.append(session.run(None, {"pixels": pixels})[0].argmax())
    return _compute_percentage(run.model.classes_[onnx_labels] == run.model.predict(image_paths))


def main() -> None:
    data_directory = parse_data_directory(__doc__)
    runs = {}
    for title, name in FIXED_SPLIT_DATASETS.items():
        runs[title] = _train_run(title, make_name_only_overrides(data_directory / name))
    for name in RANDOM_SPLIT_DATASETS:
        runs[name] = _train_run(name, {"data.path": str(data_directory / name), "data.seed": 0})
    ood_features = _extract_ood_features(runs)
    h_gains, accuracy_gains = _compute_pool_gains(runs, ood_features)
    protocol_overrides = base_to_new.prepare_dataset(data_directory, "flowers102")
    initial_score, adapted_score = _score_base_to_new(_train_run("base-to-new", protocol_overrides))
    fragments = {
        "learning.h_gains": _format_gain_table(h_gains),
        "learning.accuracy_gains": _format_gain_table(accuracy_gains),
        "learning.base_to_new": f"{initial_score:.1f} to {adapted_score:.1f}",
        "learning.added_images": _build_added_images_table(runs),
        "learning.familiar": _build_familiar_table(runs, ood_features),
        "learning.onnx_agreement": f"{_compute_onnx_agreement(runs['birds']):.1f}",
    }
    update_page(ACCURACY_PAGE, fragments)


if __name__ == "__main__":
    main()
