"""The ensemble weights of a task with few seen classes, fitted on image folds.

A class fold of such a task has too few seen classes to show what separates them, and too few
held-out classes to calibrate the unseen ones. In an image fold every seen class is present. With
the logits of ensemble/weights.py:

    t       the scale of the text cosines that best classifies the training images among all
            classes. It is about 100 for names that describe the images, and 0 for arbitrary ones
    v       the seen weights: cross-entropy on the image folds, penalised toward 10 for an encoder
            and 0.3·t for text
    w       the unseen weights: fixed multiples of t, since no image fold can measure them
    offset  −0.3·Σₖ vₖ·μₖ + mean(1 / n) − 0.8·log(S / 2) − 1, with S seen classes of n images,
            and μₖ encoder k's mean score of a held-out image's true class

The constants minimise the cross-entropy of development tasks (docs/method.md#few-classes).
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from gzsl.classifiers.task import Task
from gzsl.datasets.backbone_files import BACKBONE, LANGUAGE
from gzsl.datasets.sampling import sample_balanced_rows
from gzsl.ensemble.class_size import compute_inverse_sizes
from gzsl.ensemble.weights import EnsembleWeights, FoldMembers, build_text_members
from gzsl.metrics.accuracy import compute_class_weights
from gzsl.model_selection.folds import Fold

_PRIOR_TEXT_SCALE = 100.0  # prior mean of t: the logit scale of CLIP and SigLIP
_PRIOR_ENCODER_WEIGHT = 10.0  # prior mean of an encoder's v
_SEEN_TEXT_RATIO = 0.3  # prior mean of a text source's v, relative to its t
_UNSEEN_TEXT_RATIO = 0.5  # a text source's w, relative to its t
_UNSEEN_ENCODER_RATIOS = {BACKBONE: 0.005, LANGUAGE: 0.035}  # an encoder's w, relative to t
_DEFAULT_TRUE_CLASS_SCORE = 0.3  # μ where every class has one image, so that no fold exists
# Penalties on a relative deviation from the prior mean, in units of one image's cross-entropy.
_TEXT_PENALTY = 0.5
_SEEN_PENALTY = 3.0
_SEEN_TEXT_UNIT = 50.0  # the deviation of a text source's v that costs `_SEEN_PENALTY`
_MIN_ENCODER_WEIGHT = 0.1  # so that the logits always depend on the image
# The limits on the subsample of each member's scores.
_MAX_ROWS = 1500
_MAX_SCORES = 2**22


def fit_weights_on_image_folds(
    folds: Sequence[FoldMembers], tasks: Mapping[str, Task]
) -> EnsembleWeights:
    """Return the ensemble weights of all encoders of `tasks` and of all text sources.

    `folds` holds each image fold's members, and may be empty. `tasks` is keyed by encoder. Without
    a language model, an encoder has the same weight for seen and unseen classes.
    """
    text_scales = _fit_text_scales(tasks[LANGUAGE]) if LANGUAGE in tasks else {}
    names = [*tasks, *text_scales]
    encoder_count = len(tasks)
    text_priors = [_SEEN_TEXT_RATIO * scale for scale in text_scales.values()]
    seen_weights = np.array([_PRIOR_ENCODER_WEIGHT] * encoder_count + text_priors)
    true_class_scores = np.full(encoder_count, _DEFAULT_TRUE_CLASS_SCORE)
    if folds:
        scores, labels = _stack_seen_scores(folds, names)
        is_encoder = np.arange(len(names)) < encoder_count
        seen_weights = _fit_weights(
            scores,
            labels,
            class_sizes=torch.bincount(labels, minlength=scores.shape[2]),
            prior=seen_weights,
            unit=np.where(is_encoder, _PRIOR_ENCODER_WEIGHT, _SEEN_TEXT_UNIT),
            minimum=np.where(is_encoder, _MIN_ENCODER_WEIGHT, 0),
            penalty=_SEEN_PENALTY,
        )
        row_scores = scores[:encoder_count, torch.arange(len(labels)), labels]
        true_class_scores = (row_scores @ _compute_row_weights(labels)).clamp(min=0).numpy()
    if text_scales:
        total_scale = sum(text_scales.values())
        unseen_weights = [_UNSEEN_ENCODER_RATIOS[name] * total_scale for name in tasks]
        unseen_weights += [_UNSEEN_TEXT_RATIO * scale for scale in text_scales.values()]
    else:
        unseen_weights = seen_weights.tolist()
    offset = _compute_offset(seen_weights[:encoder_count] @ true_class_scores, tasks[BACKBONE])
    pairs = zip(unseen_weights, seen_weights.tolist(), strict=True)
    return EnsembleWeights(weights=dict(zip(names, pairs, strict=True)), offset=offset)


def _compute_offset(true_class_logit: float, task: Task) -> float:
    """Return the seen classes' offset, by the formula of this module's docstring."""
    inverse_sizes = compute_inverse_sizes(task).numpy()
    class_count_term = -0.8 * np.log(len(inverse_sizes) / 2)
    return float(-0.3 * true_class_logit + inverse_sizes.mean() + class_count_term - 1)


def _fit_text_scales(task: Task) -> dict[str, float]:
    """Return t by text source. Text is not fitted on images, so all training rows are scored."""
    max_rows = _get_max_rows(len(task.unseen))
    rows = task.rows[sample_balanced_rows(task.labels[task.rows], max_rows)]
    members = build_text_members(Fold(task, rows))
    scores = torch.stack([member.head(member.embedded) for member in members.values()])
    prior = np.full(len(members), _PRIOR_TEXT_SCALE / len(members))
    scales = _fit_weights(
        scores,
        task.labels[rows],
        class_sizes=task.labels[rows].unique(return_counts=True)[1],
        prior=prior,
        unit=np.full_like(prior, _PRIOR_TEXT_SCALE),
        minimum=np.zeros_like(prior),
        penalty=_TEXT_PENALTY,
    )
    return dict(zip(members, scales.tolist(), strict=True))


def _stack_seen_scores(folds: Sequence[FoldMembers], names: Sequence[str]) -> tuple[Tensor, Tensor]:
    """Return the centred scores `(members, rows, seen classes)`, and each row's column."""
    seen = ~folds[0][names[0]].head.unseen
    max_rows = _get_max_rows(int(seen.sum()) * len(folds)) // len(folds) + 1
    scores = []
    labels = []
    for fold in folds:
        rows = sample_balanced_rows(fold[names[0]].labels, max_rows)
        labels.append(fold[names[0]].labels[rows])
        member_scores = []
        for member in (fold[name] for name in names):
            weight = member.head.weight[seen]
            bias = member.head.bias[seen]
            member_scores.append(torch.addmm(bias, member.embedded[rows], weight.T))
        scores.append(torch.stack(member_scores))
    stacked = torch.cat(scores, dim=1)
    columns = (seen.cumsum(0) - 1)[torch.cat(labels)]
    return stacked - stacked.mean(2, keepdim=True), columns


def _get_max_rows(class_count: int) -> int:
    return min(_MAX_ROWS, max(_MAX_SCORES // class_count, 1))


def _compute_row_weights(labels: Tensor) -> Tensor:
    """Return weights `(rows,)` that sum to 1 and are equal in total for every class."""
    weights = compute_class_weights(labels.numpy(), np.zeros(len(labels), bool))
    return torch.from_numpy(weights).float()


def _fit_weights(
    scores: Tensor,
    labels: Tensor,
    *,
    class_sizes: Tensor,
    prior: np.ndarray,
    unit: np.ndarray,
    minimum: np.ndarray,
    penalty: float,
) -> np.ndarray:
    """Minimise CE(Σₖ θₖ·scoresₖ) + penalty / n · ‖(θ − prior) / unit‖² over θ ≥ minimum.

    `scores` is `(members, rows, classes)`. The cross-entropy is class-balanced, and n is the
    effective number of rows under those weights. `class_sizes` counts the rows of each seen class;
    one without rows counts as half a row, so that a single validated class cannot move θ far.
    """
    from scipy.optimize import minimize  # slow to import, and prediction does not need it

    row_weights = _compute_row_weights(labels).double()
    strength = penalty * float((1 / class_sizes.clamp(min=0.5)).sum()) / len(class_sizes) ** 2
    scaled_scores = scores.double() * torch.from_numpy(unit)[:, None, None]
    scaled_prior = torch.from_numpy(prior / unit)

    @torch.enable_grad()
    def compute_objective(values: np.ndarray) -> tuple[float, np.ndarray]:
        theta = torch.tensor(values, requires_grad=True)
        logits = torch.tensordot(theta, scaled_scores, dims=1)
        loss = cross_entropy(logits, labels, reduction="none") @ row_weights
        loss = loss + strength * (theta - scaled_prior).square().sum()
        return loss.item(), torch.autograd.grad(loss, theta)[0].numpy()

    bounds = [(low, None) for low in minimum / unit]
    result = minimize(compute_objective, prior / unit, jac=True, bounds=bounds, tol=1e-7)
    return np.asarray(result.x * unit)
