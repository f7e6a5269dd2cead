"""Nested cross-validation of the Gaussian model on pretrained features, where no fold leaks.

Each fold is scored with hyperparameters, ensemble weights and an offset fitted on the other folds.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from gzsl.classifiers.gaussian import GaussianHyperparameters
from gzsl.classifiers.task import Task
from gzsl.datasets.backbone_files import BACKBONE, LANGUAGE
from gzsl.ensemble.calibration import FoldClassifier, fit_calibration
from gzsl.ensemble.fold_scores import FoldScores
from gzsl.ensemble.selection import fit_ensemble
from gzsl.ensemble.weights import build_text_members
from gzsl.io.files import read_json, write_json
from gzsl.metrics.accuracy import compute_metrics
from gzsl.model_selection.folds import (
    MIN_CLASSES_FOR_CLASS_FOLDS,
    Fold,
    Problem,
    add_unseen_classes,
)
from gzsl.model_selection.projection import project_problem
from gzsl.model_selection.search import HyperparameterSearch

MIN_FOLDS = 2
_TIE_BREAK_SCALE = 1e-6
_MIN_IMAGES_PER_CLASS = 3  # for an estimate: a fold then has two to train on and one to score


@dataclass(frozen=True)
class CrossValidation:
    """The Gaussian model's out-of-fold scores, with and without nesting."""

    nested: FoldScores
    plain: FoldScores  # selected and scored on the same folds, as the evaluated model is
    gains: dict[str, float]  # by descriptor source, if there are several: H with minus H without

    def write(self, directory: Path) -> None:
        """Write nested.parquet, plain.parquet and summary.json into `directory`."""
        self.nested.write(directory / "nested.parquet")
        self.plain.write(directory / "plain.parquet")
        write_json(directory / "summary.json", {"gains": self.gains})

    @classmethod
    def read(cls, directory: Path) -> CrossValidation:
        """Read the files that `write` wrote into `directory`."""
        nested = FoldScores.read(directory / "nested.parquet")
        plain = FoldScores.read(directory / "plain.parquet")
        return cls(nested, plain, **read_json(directory / "summary.json"))


def find_estimate_requirements(labels: np.ndarray) -> dict[str, int] | None:
    """Return what an estimate needs, or None if the training images with these `labels` suffice.

    With fewer classes, the 90% interval is 30 to 70 points wide and covers the test H too rarely.
    """
    class_count = MIN_CLASSES_FOR_CLASS_FOLDS
    largest_sizes = np.sort(np.bincount(labels, minlength=class_count))[-class_count:]
    missing_count = int(np.maximum(_MIN_IMAGES_PER_CLASS - largest_sizes, 0).sum())
    if not missing_count:
        return None
    return {
        "seen_classes": class_count,
        "images_per_class": _MIN_IMAGES_PER_CLASS,
        "additional_labels": missing_count,
    }


def cross_validate(
    problems: Mapping[str, Problem], model_fold_count: int, tuned: bool
) -> CrossValidation:
    """Cross-validate the Gaussian model on `problems`, which are keyed by encoder.

    The non-nested fit imitates the evaluated model: it uses the first `model_fold_count` folds,
    and for the backbone only the first fold if that model's backbone is `tuned`. The result has no
    rows if `find_estimate_requirements` finds too few labels.
    """
    if find_estimate_requirements(problems[BACKBONE].task.labels.numpy()) is not None:
        return CrossValidation(FoldScores.pool([]), FoldScores.pool([]), {})
    problems = {encoder: project_problem(problem) for encoder, problem in problems.items()}
    task = problems[BACKBONE].task
    searches = {
        encoder: HyperparameterSearch(_split_single_fold(problem.folds))
        for encoder, problem in problems.items()
    }
    all_indices = range(len(searches[BACKBONE].folds))
    model_indices = backbone_indices = all_indices
    if len(problems[BACKBONE].folds) > 1:
        model_indices = all_indices[:model_fold_count]
        backbone_indices = model_indices[:1] if tuned else model_indices

    nested_scores = []
    for outer_index in tqdm(all_indices, "cross-validating", unit="fold", delay=2):
        inner_indices = [index for index in all_indices if index != outer_index]
        inner_fit = _FoldFit(searches, inner_indices, inner_indices)
        nested_scores.append(inner_fit.score_fold(outer_index, task))
    plain_fit = _FoldFit(searches, model_indices, backbone_indices)

    gains = {}
    sources = list(task.get_source_slices())
    if len(sources) > 1:
        full_fit = plain_fit
        if backbone_indices != all_indices:
            full_fit = _FoldFit(searches, all_indices, all_indices)
        full_h = full_fit.compute_h()
        for source in sources:
            ablated_fit = _FoldFit(searches, all_indices, all_indices, excluded_source=source)
            gains[source] = full_h - ablated_fit.compute_h()
    return CrossValidation(FoldScores.pool(nested_scores), plain_fit.score_backbone_folds(), gains)


def _split_single_fold(folds: list[Fold]) -> list[Fold]:
    """Return `folds`, or two halves of the held-out rows if there is only one fold.

    A single fold has many held-out classes. Each half gets every second one of those, and every
    second held-out row of the seen classes.
    """
    if len(folds) >= MIN_FOLDS:
        return folds
    (fold,) = folds
    unseen = fold.task.unseen[fold.labels]
    _, unseen_class_indices = fold.labels[unseen].unique(return_inverse=True)
    in_first_half = torch.zeros(len(fold.held_out_rows), dtype=torch.bool)
    in_first_half[unseen] = unseen_class_indices % 2 == 0
    in_first_half[~unseen] = torch.arange(int((~unseen).sum())) % 2 == 0
    return [Fold(fold.task, fold.held_out_rows[mask]) for mask in (in_first_half, ~in_first_half)]


class _FoldFit:
    """Hyperparameters, and ensemble weights or an offset, fitted on the folds `fold_indices`.

    The backbone uses only the folds `backbone_indices`. The descriptor source `excluded_source`
    gets weight 0, and is no member of the ensemble.
    """

    def __init__(
        self,
        searches: Mapping[str, HyperparameterSearch],
        fold_indices: Sequence[int],
        backbone_indices: Sequence[int],
        excluded_source: str | None = None,
    ) -> None:
        self.searches = searches
        self.backbone_indices = backbone_indices
        self.excluded_source = excluded_source
        overrides = {f"{excluded_source}_weight": 0.0} if excluded_source else {}
        self.hyperparameters: dict[str, GaussianHyperparameters] = {}
        for encoder, search in searches.items():
            best = search.find_best(backbone_indices if encoder == BACKBONE else fold_indices)
            self.hyperparameters[encoder] = replace(best, **overrides)

        folds = {index: self._build_members(index) for index in fold_indices}
        self.ensemble = None
        self.offset = 0.0
        if LANGUAGE in searches:
            for index, members in folds.items():
                if index not in backbone_indices:
                    del members[BACKBONE]
            self.ensemble = fit_ensemble(list(folds.values()))
        else:
            classifiers = [folds[index][BACKBONE] for index in backbone_indices]
            baseline_margins = [members[BACKBONE].margins() for members in folds.values()]
            self.offset, _ = fit_calibration(classifiers, baseline_margins)

    def score_fold(self, fold_index: int, task: Task | None = None) -> FoldScores:
        """Score one fold, padded to the number of unseen classes of `task` if that is given."""
        members = self._build_members(fold_index, task)
        classifier = self.ensemble.classifier(members) if self.ensemble else members[BACKBONE]
        # Unseen classes tie if their descriptors get weight 0. The fold's held-out classes precede
        # the padding, and without jitter would win every tie against it.
        head = classifier.head
        rng = np.random.default_rng(fold_index)
        jitter = torch.from_numpy(_TIE_BREAK_SCALE * rng.random(len(head.bias), np.float32))
        head = replace(head, bias=head.bias + jitter * head.unseen)
        return FoldScores.from_classifier(replace(classifier, head=head), self.offset)

    def score_backbone_folds(self) -> FoldScores:
        return FoldScores.pool([self.score_fold(index) for index in self.backbone_indices])

    def compute_h(self) -> float:
        return compute_metrics(self.score_backbone_folds().margins)["H"] or 0.0

    def _build_members(
        self, fold_index: int, task: Task | None = None
    ) -> dict[str, FoldClassifier]:
        members = {}
        for encoder, search in self.searches.items():
            fold = search.folds[fold_index]
            if task is not None:
                fold = add_unseen_classes(fold, task)
            model = search.fit_fold(self.hyperparameters[encoder], fold_index)
            members[encoder] = FoldClassifier.from_gaussian(model, fold)
            if encoder == LANGUAGE:
                for source, member in build_text_members(fold).items():
                    if source != self.excluded_source:
                        members[source] = member
        return members
