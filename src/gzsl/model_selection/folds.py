"""Cross-validation folds, which hold out either whole seen classes or images of every class."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from gzsl.classifiers.task import Task
from gzsl.datasets.backbone_files import LANGUAGE
from gzsl.datasets.sampling import draw_within_class_ranks, sample_balanced_rows
from gzsl.datasets.schema import Classes, Images
from gzsl.datasets.shards import Samples, filter_shard_directories, read_samples

# With fewer seen classes that have an image to hold out, weights are fitted on image folds.
MIN_CLASSES_FOR_CLASS_FOLDS = 12
_SUFFICIENT_HELD_OUT_CLASSES = 200  # over all class folds; further folds add little
_SUFFICIENT_ROWS_PER_CLASS = 100  # held out over all image folds; further folds add little
_MAX_HELD_OUT_ROWS = 20_000  # that one fold is scored on
_MAX_IMAGE_FOLDS = 5


@dataclass(frozen=True)
class Fold:
    """A task without some of its rows or seen classes, and the held-out rows to score it on."""

    task: Task
    held_out_rows: Tensor  # indices into `task.features`

    @property
    def features(self) -> Tensor:
        """The features `(n, width)` of the held-out rows."""
        return self.task.features[self.held_out_rows]

    @property
    def labels(self) -> Tensor:
        """The class indices `(n,)` of the held-out rows."""
        return self.task.labels[self.held_out_rows]


@dataclass(frozen=True)
class Problem:
    """One encoder's full task, and the folds of its seen classes for model selection."""

    classes: Classes
    task: Task
    folds: list[Fold]  # the class folds
    leakage_free_folds: list[Fold]  # the leading `folds` whose classes fine-tuning excluded
    tuned: bool  # whether this encoder was fine-tuned
    image_folds: list[Fold] | None = None  # only with few seen classes; may then be empty

    @classmethod
    def from_samples(
        cls, samples: Samples, classes: Classes, max_folds: int, any_tuned: bool = False
    ) -> Problem:
        """Build the task and at most `max_folds` class folds, and image folds if those are needed.

        `any_tuned` says that another encoder, which must get the same folds, was fine-tuned. Image
        folds then hold out only rows that fine-tuning excluded.
        """
        task = Task.from_samples(samples, classes)
        folds = make_folds(samples, classes, max_folds)
        leakage_free_folds = folds[:1] if samples.tuned else folds
        image_folds = None
        if _needs_image_folds(samples, classes):
            eligible = samples.held_out if any_tuned or samples.tuned else None
            image_folds = make_image_folds(task, eligible)
        return cls(classes, task, folds, leakage_free_folds, samples.tuned, image_folds)

    @property
    def fitting_folds(self) -> list[Fold]:
        """The folds on which this encoder's hyperparameters and weights are fitted."""
        return self.leakage_free_folds if self.image_folds is None else self.image_folds


def _needs_image_folds(samples: Samples, classes: Classes) -> bool:
    """Return whether there are too few seen classes to fit on class folds.

    Without text, only class folds can calibrate unseen classes, so they are used at any count.
    """
    class_count = int((np.bincount(samples.labels) > 1).sum())
    needs_class_folds = samples.language is None and classes.unseen.any()
    return class_count < MIN_CLASSES_FOR_CLASS_FOLDS and not needs_class_folds


def make_problems(
    samples: Mapping[str, Samples], classes: Classes, max_folds: int
) -> dict[str, Problem]:
    """Return a problem for each encoder in `samples`. All problems have the same folds."""
    language = samples[LANGUAGE].features if LANGUAGE in samples else None
    any_tuned = any(encoder_samples.tuned for encoder_samples in samples.values())
    return {
        encoder: Problem.from_samples(
            replace(encoder_samples, language=language), classes, max_folds, any_tuned
        )
        for encoder, encoder_samples in samples.items()
    }


def read_problems(
    directories: Mapping[str, Path], images: Images, classes: Classes, max_folds: int
) -> dict[str, Problem]:
    """Return a problem for each encoder whose entry in `directories` contains feature shards."""
    samples = {
        encoder: read_samples(directory, images, classes)
        for encoder, directory in filter_shard_directories(directories).items()
    }
    return make_problems(samples, classes, max_folds)


def make_folds(samples: Samples, classes: Classes, max_folds: int) -> list[Fold]:
    """Return at most `max_folds` class folds, of which the first is the dataset's validation split.

    A fold treats some seen classes as unseen, and also holds out some images of the others. Only
    the first fold's held-out classes and images are excluded from fine-tuning. The dataset's unseen
    classes are in no fold, so adding one does not affect model selection.
    """
    rng = np.random.default_rng(0)
    seen = ~classes.unseen
    labels = (seen.cumsum() - 1)[samples.labels]
    withheld = classes.withheld[seen]
    seen_count = len(withheld)
    classes_per_fold = int(withheld.sum())
    fold_count = min(
        max_folds,
        math.ceil(_SUFFICIENT_HELD_OUT_CLASSES / classes_per_fold),
        max(1, round(seen_count / classes_per_fold)),
    )

    unseen_masks = [withheld]
    held_out_masks = [samples.held_out]
    if fold_count > 1:
        other_classes = rng.permutation(np.flatnonzero(~withheld))
        other_classes = other_classes[: (fold_count - 1) * classes_per_fold]
        # Each further fold holds out the next window of every class's shuffled rows.
        ranks = draw_within_class_ranks(labels, rng)
        class_sizes = np.bincount(labels)[labels]
        window_sizes = np.round(class_sizes * classes_per_fold / seen_count)
        window_sizes = np.clip(window_sizes, 1, class_sizes - 1)
        for index, fold_classes in enumerate(np.array_split(other_classes, fold_count - 1)):
            unseen = np.isin(np.arange(seen_count), fold_classes)
            is_in_window = (ranks - index * window_sizes) % class_sizes < window_sizes
            unseen_masks.append(unseen)
            held_out_masks.append(unseen[labels] | is_in_window)

    seen_task = Task.from_samples(replace(samples, labels=labels), classes.select_rows(seen))
    folds = []
    for unseen, is_held_out in zip(unseen_masks, held_out_masks, strict=True):
        training_rows = torch.from_numpy(np.flatnonzero(~is_held_out))
        held_out_rows = np.flatnonzero(is_held_out)
        ranks = draw_within_class_ranks(labels[held_out_rows], rng)
        held_out_rows = held_out_rows[np.argsort(ranks, kind="stable")[:_MAX_HELD_OUT_ROWS]]
        task = replace(seen_task, rows=training_rows, unseen=torch.tensor(unseen))
        folds.append(Fold(task, torch.from_numpy(np.sort(held_out_rows))))
    return folds


def make_image_folds(task: Task, eligible: np.ndarray | None = None) -> list[Fold]:
    """Return at most 5 stratified folds of `task.rows`, each with all classes of `task`.

    `eligible` is a mask of all rows that may be held out, by default every one. A seen class keeps
    a training row in every fold, so the only image of a class is never held out.
    """
    labels = task.labels[task.rows].numpy()
    is_candidate = np.bincount(labels)[labels] > 1
    if eligible is not None:
        is_candidate &= eligible[task.rows.numpy()]
    indices = np.flatnonzero(is_candidate)
    if not len(indices):
        return []
    class_sizes = np.unique(labels[indices], return_counts=True)[1]
    fold_count = min(_MAX_IMAGE_FOLDS, int(class_sizes.max()))
    fold_indices = draw_within_class_ranks(labels[indices], np.random.default_rng(0)) % fold_count
    sufficient_count = math.ceil(_SUFFICIENT_ROWS_PER_CLASS * fold_count / class_sizes.min())
    folds = []
    for fold_index in range(min(fold_count, sufficient_count)):
        is_held_out = torch.zeros(len(labels), dtype=torch.bool)
        is_held_out[indices[fold_indices == fold_index]] = True
        held_out_rows = task.rows[is_held_out]
        sample = sample_balanced_rows(task.labels[held_out_rows], _MAX_HELD_OUT_ROWS)
        folds.append(Fold(replace(task, rows=task.rows[~is_held_out]), held_out_rows[sample]))
    return folds


def add_unseen_classes(fold: Fold, task: Task) -> Fold:
    """Pad a class fold with random unseen classes of `task`, up to the unseen count of `task`.

    The added classes have no rows: they only compete with the fold's classes.
    """
    candidates = task.descriptors[task.unseen]
    added_count = max(len(candidates) - int(fold.task.unseen.sum()), 0)
    rng = np.random.default_rng(int(fold.labels.sum()))
    indices = torch.from_numpy(rng.permutation(len(candidates))[:added_count])
    descriptors = torch.cat([fold.task.descriptors, candidates[indices]])
    unseen = torch.cat([fold.task.unseen, torch.ones(added_count, dtype=torch.bool)])
    return replace(fold, task=replace(fold.task, descriptors=descriptors, unseen=unseen))
