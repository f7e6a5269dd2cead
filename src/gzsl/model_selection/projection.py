"""Projection of a small problem onto the span of its features and text vectors.

Every covariance of the Gaussian model is a multiple of the identity plus terms inside that span,
so the projected problem has the same scores. Fitting it costs O(rank³) instead of O(width³).
"""

from dataclasses import replace

import torch
from torch import Tensor

from gzsl.classifiers.task import Task
from gzsl.model_selection.folds import Fold, Problem


def project_problem(problem: Problem) -> Problem:
    """Return `problem` with its task and all folds in the projected coordinates.

    A model fitted on the result can score only the result's own rows and descriptors.
    """
    task = _project_task(problem.task)

    def project_folds(folds: list[Fold], descriptors: Tensor) -> list[Fold]:
        projected = []
        for fold in folds:
            fold_task = replace(
                task,
                labels=fold.task.labels,
                rows=fold.task.rows,
                descriptors=descriptors,
                unseen=fold.task.unseen,
            )
            projected.append(Fold(fold_task, fold.held_out_rows))
        return projected

    class_folds = project_folds(problem.folds, task.descriptors[~task.unseen])
    return replace(
        problem,
        task=task,
        folds=class_folds,
        leakage_free_folds=class_folds[: len(problem.leakage_free_folds)],
        image_folds=problem.image_folds and project_folds(problem.image_folds, task.descriptors),
    )


def _project_task(task: Task) -> Task:
    """Project the features. Text blocks share one basis with the language model's features."""
    blocks = {
        source: task.descriptors[:, columns] for source, columns in task.get_source_slices().items()
    }
    language = task.language
    if language is not None:
        text_blocks = task.get_text_blocks()
        language, *projected_blocks = _project_jointly([language, *text_blocks.values()])
        blocks |= dict(zip(text_blocks, projected_blocks, strict=True))
    if language is not None and task.is_language_task():
        features = language
    else:
        (features,) = _project_jointly([task.features])
    return replace(
        task,
        features=features,
        descriptors=torch.cat(list(blocks.values()), dim=1),
        sources={source: block.shape[1] for source, block in blocks.items()},
        language=language,
        full_width=task.features.shape[1],
        full_language_width=None if task.language is None else task.language.shape[1],
    )


def _project_jointly(matrices: list[Tensor]) -> list[Tensor]:
    """Express `matrices` in one orthonormal basis of all their rows, if that reduces the width."""
    if sum(map(len, matrices)) >= matrices[0].shape[1]:
        return matrices
    basis = torch.linalg.qr(torch.cat(matrices).T).Q
    return [matrix @ basis for matrix in matrices]
