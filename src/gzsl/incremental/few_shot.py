"""Few-shot classes: seen classes with a few training images, among classes that have many.

A centre estimated from one image is so noisy that its class loses to every neighbour, and is less
accurate than with no image at all. So the softmax is fitted with such a class as an unseen one, and
its images are then added by the prototype update of `gzsl.inference.class_state`. The hybrid keeps
what it learned from them.
"""

import copy
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gzsl.classifiers.task import Task
from gzsl.ensemble.heads import refit_head, synthesize_for_softmax
from gzsl.ensemble.members import EncoderMember
from gzsl.incremental.edits import update_prototypes
from gzsl.inference.predictor import Predictor

_MAX_IMAGE_COUNT = 3  # with more, ordinary training gives the same validation accuracy
_TYPICAL_SIZE_QUANTILE = 0.75


def find_few_shot_classes(counts: np.ndarray) -> np.ndarray:
    """Return a mask `(classes,)` of the few-shot classes, from the image `counts` `(classes,)`.

    They have 1 to 3 images, and fewer than half the typical class size. If all classes are equally
    small, calibration already compensates.
    """
    typical_size = np.quantile(counts[counts > 0], _TYPICAL_SIZE_QUANTILE, method="lower")
    return np.asarray((counts > 0) & (counts <= _MAX_IMAGE_COUNT) & (2 * counts < typical_size))


def refit_few_shot_classes[M: Predictor](model: M, tasks: Mapping[str, Task]) -> M:
    """Refit the few-shot classes of an unedited `model`, trained on `tasks` (by encoder)."""
    labels = next(iter(tasks.values())).labels
    class_count = len(model.classes_)
    image_counts = np.bincount(labels, minlength=class_count)
    is_few_shot = torch.from_numpy(find_few_shot_classes(image_counts))
    if not is_few_shot.any():
        return model
    members = {
        name: _refit_as_unseen(member, tasks[name], is_few_shot)
        for name, member in model.experts.items()
    }
    exemplar_labels = torch.arange(class_count).where(~is_few_shot, -1)
    refitted = replace(
        model,
        classes=replace(model.classes, unseen=model.classes.unseen | is_few_shot.numpy()),
        experts=members,
        memory=model.memory and model.memory.remap_labels(exemplar_labels),
    )
    row_mask = is_few_shot[labels]
    features = torch.cat([tasks[name].features[row_mask] for name in model.experts], dim=1)
    return update_prototypes(refitted, labels[row_mask], features.numpy())


def _refit_as_unseen(member: EncoderMember, task: Task, is_few_shot: Tensor) -> EncoderMember:
    """Refit the softmax of `member` with the classes of the mask `is_few_shot` as unseen."""
    config = member.fitting
    hybrid = copy.copy(member.hybrid)
    centres = hybrid.gaussian.centres[~is_few_shot[~task.unseen]]
    hybrid.gaussian = replace(hybrid.gaussian, centres=centres)
    rows = task.rows[~is_few_shot[task.labels[task.rows]]]
    task = replace(task, rows=rows, unseen=task.unseen | is_few_shot)
    synthetic = synthesize_for_softmax(
        hybrid, task, config.synthesize, config.train_classifier, config.seed
    )
    return EncoderMember(hybrid, refit_head(hybrid, task, synthetic, config), config)
