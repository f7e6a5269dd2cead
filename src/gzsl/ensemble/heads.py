"""Fitting and calibration of one encoder's head, with model selection on held-out folds."""

from dataclasses import asdict, dataclass
from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel, ValidationInfo, field_validator
from torch import Tensor
from tqdm import tqdm

from gzsl.classifiers.gaussian import Gaussian, build_cosine_head
from gzsl.classifiers.gaussian_estimation import GaussianStatistics
from gzsl.classifiers.linear import LinearHead
from gzsl.classifiers.task import Task
from gzsl.config.synthesize import SynthesisSettings
from gzsl.config.train_classifier import ClassifierSettings
from gzsl.datasets.backbone_files import BACKBONE
from gzsl.datasets.sampling import draw_within_class_ranks
from gzsl.ensemble.calibration import FoldClassifier, fit_calibration, pool_margins
from gzsl.ensemble.class_size import build_size_corrected_head
from gzsl.ensemble.few_classes import fit_weights_on_image_folds
from gzsl.ensemble.fold_scores import FoldScores
from gzsl.ensemble.softmax import interpolate_heads, train_softmax
from gzsl.hybrid.models import AnchoredHybrid, Hybrid
from gzsl.hybrid.serialization import Hybrids
from gzsl.hybrid.synthesis import Synthetic, limit_rows_per_class, synthesize_features
from gzsl.metrics.accuracy import SeenUnseenMargins, compute_ausuc, compute_metrics, round_metrics
from gzsl.metrics.bootstrap import compute_win_probabilities
from gzsl.model_selection.folds import Problem
from gzsl.model_selection.projection import project_problem
from gzsl.model_selection.search import compute_fold_margins
from gzsl.runtime.checkpoint import NO_RESUME, ResumeDir
from gzsl.runtime.device import fork_seeded_rng

FitRecord = dict[str, Any]  # the selected hyperparameters and their validation metrics

# With few images per class, the embedding and the softmax both overfit the seen classes. These are
# the candidates for the fraction to apply of the embedding's residual, and of the softmax's update.
_STRENGTH_GRID = (0.2, 1.0)
_UPDATE_FRACTION_GRID = (0.25, 0.5, 0.75, 1.0)
_MIN_ROWS_PER_CLASS = 16  # that are embedded, even if the softmax draws fewer


class HeadConfig(BaseModel):
    """The settings of a fitted head, which extend it to new classes. The fields are stored keys."""

    seed: int
    synthesize: SynthesisSettings
    train_classifier: ClassifierSettings
    share: float  # the fraction of the softmax's update that is applied
    # `offset` and `temperature` keep their defaults if ensemble weights calibrate the scores.
    offset: float = 0.0
    temperature: float = 1.0
    size_bias: float = 0.0  # before calibration, a seen class of n images has bias size_bias / n

    @field_validator("synthesize", "train_classifier", mode="before")
    @classmethod
    def _drop_unknown_settings(cls, stored: Any, info: ValidationInfo) -> Any:
        """Ignore settings that the project which wrote the model added to its own schema."""
        section: Any = cls.model_fields[str(info.field_name)].annotation
        return {name: value for name, value in dict(stored).items() if name in section.model_fields}


@dataclass(frozen=True)
class UncalibratedClassifier:
    """An uncalibrated head, with its counterpart on each fitting fold."""

    head: LinearHead
    folds: list[FoldClassifier]
    chosen: dict[str, Any]  # the selected hyperparameters, by their keys in calibration.json


def fit_classifier(
    problem: Problem,
    hybrids: Hybrids,
    synthetic: Synthetic,
    synthesis: SynthesisSettings,
    settings: ClassifierSettings,
    seed: int,
    resume: ResumeDir = NO_RESUME,
) -> UncalibratedClassifier:
    """Select the embedding strength and the update fraction, and fit the final model's softmax.

    Both are averages over a grid, weighted by each grid point's probability of being the best on
    the fitting folds of `problem`. `hybrids` needs a model for each of those folds, and `strength`
    is set in place on all its models. `synthetic` holds the final model's synthetic features; those
    of the folds are drawn with the settings `synthesis`.
    """
    final_model = hybrids.final
    folds = problem.fitting_folds
    fold_models = list(zip(hybrids.fold_models, folds, strict=True))
    has_residual = (
        isinstance(final_model, AnchoredHybrid) and final_model.architecture.space != "feature"
    )
    strengths = _STRENGTH_GRID if has_residual else (1.0,)
    # With a residual, the folds are fitted once more at the selected strength.
    fit_count = (len(strengths) + has_residual) * len(folds)
    progress_bar = tqdm(total=fit_count, desc="classifier", delay=2)

    @lru_cache(1)
    def fit_folds(strength: float) -> list[tuple[LinearHead, LinearHead, Tensor, Tensor]]:
        """Return each fold's initial and trained head, and its held-out embeddings and labels."""
        results = []
        for fold_index, (model, fold) in enumerate(fold_models):
            model.strength = strength
            checkpoint = resume / f"{fold_index}-{strength}"
            fold_synthetic = synthesize_for_softmax(model, fold.task, synthesis, settings, seed)
            heads = fit_head(model, fold.task, fold_synthetic, settings, seed, checkpoint)
            embeddings = model.embed(fold.task.features, fold.held_out_rows)
            results.append((*heads, embeddings, fold.labels))
            progress_bar.update()
        return results

    def build_fold_classifiers(strength: float, update_fraction: float) -> list[FoldClassifier]:
        return [
            FoldClassifier(interpolate_heads(initial, trained, update_fraction), embeddings, labels)
            for initial, trained, embeddings, labels in fit_folds(strength)
        ]

    with progress_bar:
        grid = list(product(strengths, _UPDATE_FRACTION_GRID))
        margins = [pool_margins(build_fold_classifiers(*point)) for point in grid]
        labels = torch.cat([fold.labels for fold in folds]).numpy()
        metric = compute_ausuc if problem.image_folds is None else _compute_seen_accuracy
        probabilities = compute_win_probabilities(margins, labels, metric)
        strength, update_fraction = (probabilities @ np.array(grid)).round(2).tolist()
        final_model.strength = strength
        fold_classifiers = build_fold_classifiers(strength, update_fraction)
    initial, trained = fit_head(
        final_model, problem.task, synthetic, settings, seed, resume / "final"
    )
    head = interpolate_heads(initial, trained, update_fraction)
    selected = {"share": update_fraction, "strength": strength}
    return UncalibratedClassifier(head, fold_classifiers, selected)


def _compute_seen_accuracy(margins: SeenUnseenMargins) -> float:
    """Return the balanced accuracy among the seen classes, from 0 to 1."""
    return float(margins.weight @ margins.hit)


def fit_baseline(problem: Problem, model: Gaussian) -> UncalibratedClassifier:
    """Return the head of the Gaussian `model`, and its counterpart on each fitting fold."""

    def build_head(gaussian: Gaussian, task: Task) -> LinearHead:
        if problem.image_folds is None:
            return gaussian.head(task.descriptors, task.unseen)
        return build_size_corrected_head(gaussian, task)

    classifiers = []
    for fold in project_problem(problem).fitting_folds:
        fold_model = GaussianStatistics(fold.task).fit(model.choices, for_sampling=False)
        head = build_head(fold_model, fold.task)
        classifiers.append(FoldClassifier(head, fold_model.embed(fold.features), fold.labels))
    return UncalibratedClassifier(
        build_head(model, problem.task), classifiers, asdict(model.choices)
    )


def get_max_rows_per_class(settings: ClassifierSettings, class_count: int) -> int:
    """Return the maximum rows per class: twice the number that the softmax draws, at least 16."""
    draws_per_class = settings.steps * settings.batch_size // class_count
    return max(2 * draws_per_class, _MIN_ROWS_PER_CLASS)


def synthesize_for_softmax(
    model: Hybrid, task: Task, synthesis: SynthesisSettings, settings: ClassifierSettings, seed: int
) -> Synthetic:
    """Synthesize features of the unseen classes, at most `get_max_rows_per_class` for each."""
    row_count = min(synthesis.per_class, get_max_rows_per_class(settings, len(task.unseen)))
    limited_synthesis = synthesis.model_copy(update={"per_class": row_count})
    return synthesize_features(model, task.descriptors, task.unseen, limited_synthesis, seed)


def refit_head(model: Hybrid, task: Task, synthetic: Synthetic, config: HeadConfig) -> LinearHead:
    """Fit a softmax on `task` and `synthetic`, with the settings and calibration of `config`."""
    settings = config.train_classifier
    if config.share == 0:  # the update would be discarded
        settings = settings.model_copy(update={"steps": 0})
    initial, trained = fit_head(model, task, synthetic, settings, config.seed)
    head = interpolate_heads(initial, trained, config.share)
    return head.apply_calibration(config.offset, config.temperature)


@torch.no_grad()
def fit_head(
    model: Hybrid,
    task: Task,
    synthetic: Synthetic,
    settings: ClassifierSettings,
    seed: int,
    resume: ResumeDir = NO_RESUME,
) -> tuple[LinearHead, LinearHead]:
    """Return the head over all classes before and after training on real and synthetic features.

    For a method without a generator, nothing is trained: the descriptors are the class weights.
    Raise `GzslError` if training diverges.
    """
    class_count = len(task.unseen)
    if model.architecture.generator is None:
        weight = model.embed_descriptors(task.descriptors)
        head = LinearHead(weight, torch.zeros(class_count), task.unseen)
        return head, head
    max_rows = get_max_rows_per_class(settings, class_count)
    ranks = draw_within_class_ranks(task.labels[task.rows].numpy(), np.random.default_rng(seed))
    real_rows = task.rows[torch.from_numpy(ranks < max_rows)]
    synthetic_features, synthetic_labels = limit_rows_per_class(synthetic, max_rows)
    labels = torch.cat([task.labels[real_rows], synthetic_labels])

    # The embeddings are unit vectors, for which half precision suffices.
    embeddings = torch.empty(len(labels), model.embedded_width, dtype=torch.float16)
    model.embed(task.features, real_rows, out=embeddings[: len(real_rows)])
    synthetic_embeddings = embeddings[len(real_rows) :]
    for chunk in model.iter_chunks(len(synthetic_labels)):
        synthetic_embeddings[chunk] = model.embed_preprocessed(synthetic_features[chunk])

    initial_head = _build_initial_head(model, task, embeddings, labels)
    with fork_seeded_rng(seed):
        return initial_head, train_softmax(initial_head, embeddings, labels, settings, resume)


def _build_initial_head(
    model: Hybrid, task: Task, embeddings: Tensor, labels: Tensor
) -> LinearHead:
    """Return the cosine head of the embedded Gaussian centres, or else of the class means."""
    if isinstance(model, AnchoredHybrid):
        centres = model.embed_preprocessed(model.compute_conditions(task.descriptors, task.unseen))
    else:
        centres = torch.zeros(len(task.unseen), embeddings.shape[1])
        for chunk in model.iter_chunks(len(labels)):
            centres.index_add_(0, labels[chunk], embeddings[chunk].float())
    return build_cosine_head(centres, task.unseen, model.gaussian.choices)


def _compute_baseline_margins(model: Gaussian, problem: Problem) -> list[SeenUnseenMargins]:
    """Return the Gaussian model's margins on each class fold, or none if all are leakage-free."""
    if len(problem.folds) == len(problem.leakage_free_folds):
        return []
    margins = []
    for fold in problem.folds:
        fold_model = GaussianStatistics(fold.task).fit(model.choices, for_sampling=False)
        margins.append(compute_fold_margins(fold_model, fold))
    return margins


def calibrate_head(
    classifier: UncalibratedClassifier, problem: Problem, gaussian: Gaussian
) -> tuple[LinearHead, FitRecord, FoldScores]:
    """Fit the seen-class offset and the temperature of a model with one encoder and no text.

    Return the calibrated head, the record of that fit, and the scores on the fitting folds.
    """
    if problem.image_folds is None:
        baseline_margins = _compute_baseline_margins(gaussian, problem)
        offset, temperature = fit_calibration(classifier.folds, baseline_margins)
    else:
        folds = [{BACKBONE: fold} for fold in classifier.folds]
        ensemble = fit_weights_on_image_folds(folds, {BACKBONE: problem.task})
        _, seen_weight = ensemble.weights[BACKBONE]
        temperature = 1 / seen_weight
        offset = ensemble.offset * temperature
    scores = FoldScores.pool(
        [FoldScores.from_classifier(fold, offset) for fold in classifier.folds]
    )
    selected = {"offset": offset, "temperature": temperature} | classifier.chosen
    head = classifier.head.apply_calibration(offset, temperature)
    return head, build_fit_record(selected, scores), scores


def build_fit_record(selected: dict[str, Any], scores: FoldScores) -> FitRecord:
    """Return the entry of calibration.json for the hyperparameters `selected`.

    Its validation metrics are optimistic, because the same folds were used for the selection.
    """
    validation = round_metrics(compute_metrics(scores.margins))
    return {"chosen": selected, "folds": scores.fold_count, "validation": validation}
