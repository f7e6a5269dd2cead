"""Estimates of the classes that lose recall, to an edit or to a similar class."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from gzsl.classifiers.linear import iter_row_slices
from gzsl.inference.predictor import Predictor
from gzsl.runtime.device import fork_seeded_rng

_MAX_AFFECTED_CLASSES = 300  # evaluated for each of the two criteria: similarity and prior
_SAMPLES_PER_CLASS = 32  # for a class without exemplars
_MIN_REPORTED_LOSS = 0.1


def estimate_edit_impact(
    before: Predictor, after: Predictor, changed: np.ndarray
) -> dict[str, float]:
    """Return the fraction of its images that each class loses, if 0.1 or more, the largest first.

    `changed` is a mask of the classes of `after` that the edit targets. Both models predict with
    their learned priors. Exemplars, or else samples about its centre, represent a class's images.
    """
    names = _select_affected_classes(before, after, changed)
    if not len(names):
        return {}
    class_indices = torch.from_numpy(before.classes.index(names))
    features, labels = _collect_class_features(before, class_indices)
    embeddings = before.embed_features(features.numpy())
    true_names = before.classes_[labels.numpy()]
    shifts = _compute_leave_one_out_shifts(before, embeddings, labels)

    def compute_expected_hits(model: Predictor) -> Tensor:
        """Sum probabilities by class, since exemplars were trained on and rarely change label."""
        head = model.get_head("learned")
        targets = torch.from_numpy(model.classes.index(true_names))[:, None]
        probabilities = []
        for rows in iter_row_slices(len(embeddings), len(model.classes_)):
            logits = head(embeddings[rows]).scatter_add_(1, targets[rows], shifts[rows])
            probabilities.append(logits.softmax(1).gather(1, targets[rows]))
        return torch.bincount(labels, torch.cat(probabilities)[:, 0], len(before.classes_))

    hits_before = compute_expected_hits(before)
    hits_after = compute_expected_hits(after)
    losses = ((hits_before - hits_after) / hits_before.clamp(min=1)).tolist()
    rounded = {name: round(loss, 2) for name, loss in zip(before.classes_, losses, strict=True)}
    ranked = sorted(rounded.items(), key=lambda item: -item[1])
    return {name: loss for name, loss in ranked if loss >= _MIN_REPORTED_LOSS}


def _compute_leave_one_out_shifts(model: Predictor, embeddings: Tensor, labels: Tensor) -> Tensor:
    """Return the change `(n, 1)` in each exemplar's own logit, had training not included it."""
    updater, state = model.learning
    if model.memory is None:
        return torch.zeros(len(labels), 1)
    sums = (state.start + state.photo_sum)[labels]
    return updater.compute_leave_one_out_shifts(sums, embeddings) * ~state.unseen[labels, None]


def _select_affected_classes(
    before: Predictor, after: Predictor, changed: np.ndarray
) -> np.ndarray:
    """Return the other classes most like the `changed` ones, and those whose prior fell most."""
    unchanged = ~changed & np.isin(after.classes_, before.classes_)
    names = after.classes_[unchanged]
    old_priors = before.learning.state.log_share[before.classes.index(names)]
    prior_shifts = after.learning.state.log_share[unchanged] - old_priors
    count = min(_MAX_AFFECTED_CLASSES, len(names))
    selected = np.zeros(len(names), bool)
    if prior_shifts.any():
        selected[prior_shifts.topk(count, largest=False).indices.numpy()] = True
    if changed.any() and unchanged.any():
        directions = _compute_class_directions(after)
        targets = directions[changed]
        candidates = directions[unchanged]
        row_slices = iter_row_slices(len(candidates), len(targets))
        similarities = torch.cat([(candidates[rows] @ targets.T).amax(1) for rows in row_slices])
        selected[similarities.topk(count).indices.numpy()] = True
    return np.asarray(names[selected])


def find_similar_classes(model: Predictor, class_mask: np.ndarray) -> list[tuple[str, str]]:
    """Pair each class in `class_mask` `(classes,)` with its nearest neighbour in that mask.

    Return the pairs of names by descending cosine, with mutual neighbours listed once. This is
    meant for unseen classes, whose similarity to a seen class does not predict their errors.
    """
    directions = _compute_class_directions(model)[torch.tensor(class_mask)]
    names = model.classes_[class_mask]
    if len(names) < 2:
        return []
    indices = torch.arange(len(names))
    maxima = [
        (directions[rows] @ directions.T).scatter_(1, indices[rows, None], -2).max(1)
        for rows in iter_row_slices(len(names), len(names))
    ]
    similarities = torch.cat([maximum.values for maximum in maxima])
    neighbours = torch.cat([maximum.indices for maximum in maxima])
    order = similarities.argsort(descending=True, stable=True)
    is_mutual = neighbours[neighbours[order]] == order
    first = order[~is_mutual | (order < neighbours[order])]
    return list(zip(names[first.numpy()], names[neighbours[first].numpy()], strict=True))


def _compute_class_directions(model: Predictor) -> Tensor:
    """Return the centred rows `(classes, width)` of the head, scaled to unit length."""
    return normalize(model.head.weight - model.head.weight.mean(0))


def _collect_class_features(model: Predictor, class_indices: Tensor) -> tuple[Tensor, Tensor]:
    """Return features `(n, width)` and labels `(n,)`: exemplars, or samples if a class has none."""
    features = []
    labels = []
    if model.memory is not None:
        is_selected = torch.isin(model.memory.labels, class_indices)
        features.append(model.memory.features[is_selected])
        labels.append(model.memory.labels[is_selected])
        class_indices = class_indices[~torch.isin(class_indices, model.memory.labels)]
    labels.append(class_indices.repeat_interleave(_SAMPLES_PER_CLASS))
    features.append(_sample_features(model, labels[-1]))
    return torch.cat(features), torch.cat(labels)


def _sample_features(model: Predictor, labels: Tensor) -> Tensor:
    """Sample features `(n, width)` of the classes `labels` `(n,)` from the Gaussian models."""
    updater, state = model.learning
    descriptors = torch.tensor(model.classes.stack_descriptors())
    is_seen = ~state.unseen[labels]
    centre_index_by_class = torch.tensor((~updater.trained.unseen).cumsum() - 1)
    centre_indices = centre_index_by_class[state.origin[labels][is_seen]]
    blocks = []
    with fork_seeded_rng(0):
        for member in model.experts.values():
            gaussian = member.hybrid.gaussian
            predicted_centres, _ = gaussian.predict(descriptors)
            centres = predicted_centres[labels] + gaussian.sample_centre_errors(descriptors, labels)
            centres[is_seen] = gaussian.centres[centre_indices]
            blocks.append(member.hybrid.convert_to_features(gaussian.sample(centres)))
    return torch.cat(blocks, dim=1)
