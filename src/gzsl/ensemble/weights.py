"""The weights that combine an ensemble's members: encoder classifiers and text similarities.

With sₖ the scores of member k, minus their mean over the seen classes, class c gets the logit

    Σₖ wₖ·sₖ(c)            if it is unseen
    Σₖ vₖ·sₖ(c) + offset   if it is seen

Seen and unseen classes have separate weights, because text matters little for a class with training
images. The weights minimize the class-balanced cross-entropy on folds, which also calibrates the
logits.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from gzsl.classifiers.linear import LinearHead
from gzsl.ensemble.calibration import FoldClassifier
from gzsl.metrics.accuracy import compute_class_weights
from gzsl.model_selection.folds import Fold

FoldMembers = Mapping[str, FoldClassifier]  # the members of one fold, by name

# Both penalties apply to the weights of scores that are scaled to standard deviation 1.
_WEIGHT_DECAY = 1e-3  # keeps the weights finite if the folds have no errors
_PRIOR_PENALTY = 0.5  # divided by the squared number of held-out classes in all folds
# The limits on the subsample of one fold, for each member.
_MAX_ROWS = 1500
_MAX_SCORES = 2**22


def build_text_head(text: Tensor, unseen: Tensor) -> LinearHead:
    """Return the head that scores the cosine to the embeddings `text` `(classes, text width)`.

    Its input is the language model's image features, scaled to unit length.
    """
    return LinearHead(text, torch.zeros(len(text)), unseen)


def build_text_members(fold: Fold) -> dict[str, FoldClassifier]:
    """Return a member for each text source, given a `fold` of the language model's features."""
    embeddings = normalize(fold.features)
    return {
        source: FoldClassifier(build_text_head(text, fold.task.unseen), embeddings, fold.labels)
        for source, text in fold.task.get_text_blocks().items()
    }


class EnsembleWeights(BaseModel):
    """The parameters in the module docstring's formula. The field names are stored keys."""

    weights: dict[str, tuple[float, float]]  # (w, v) by member: for unseen and for seen classes
    offset: float

    def head(self, heads: Mapping[str, LinearHead]) -> LinearHead:
        """Combine `heads` into one, whose input concatenates theirs in the order of `weights`."""
        unseen = next(iter(heads.values())).unseen
        blocks = []
        bias = self.offset * ~unseen
        for name, (unseen_weight, seen_weight) in self.weights.items():
            head = heads[name]
            class_weights = torch.where(unseen, unseen_weight, seen_weight)
            blocks.append(class_weights[:, None] * (head.weight - head.weight[~unseen].mean(0)))
            bias = bias + class_weights * (head.bias - head.bias[~unseen].mean())
        return LinearHead(torch.cat(blocks, dim=1), bias, unseen)

    def classifier(self, fold: FoldMembers) -> FoldClassifier:
        """Combine the members of one `fold` into a calibrated classifier of its held-out rows."""
        head = self.head({name: member.head for name, member in fold.items()})
        embeddings = torch.cat([fold[name].embedded for name in self.weights], dim=1)
        return FoldClassifier(head, embeddings, next(iter(fold.values())).labels)


@dataclass(frozen=True)
class _MemberScores:
    """The members' scores on a subsample of one fold's held-out rows."""

    scores: Tensor  # (members, rows, classes), minus their mean over the seen classes
    labels: Tensor  # (rows,)
    unseen: Tensor  # (classes,), bool
    row_weights: Tensor  # (rows,), summing to 1

    @classmethod
    def from_fold(cls, fold: FoldMembers, names: Sequence[str]) -> _MemberScores:
        members = [fold[name] for name in names]
        unseen = members[0].head.unseen
        row_count = len(members[0].labels)
        sample_size = min(row_count, _MAX_ROWS, max(_MAX_SCORES // len(unseen), 1))
        rows = torch.from_numpy(np.random.default_rng(0).permutation(row_count)[:sample_size])
        scores = torch.stack([member.head(member.embedded[rows]) for member in members])
        scores -= scores[..., ~unseen].mean(-1, keepdim=True)
        labels = members[0].labels[rows]
        weights = torch.from_numpy(compute_class_weights(labels.numpy(), unseen[labels].numpy()))
        return cls(scores, labels, unseen, (weights / weights.sum()).float())

    def compute_loss(self, parameters: Tensor) -> Tensor:
        """Return the cross-entropy. `parameters` holds every w, then every v, then the offset."""
        unseen_weights, seen_weights = parameters[:-1].view(2, -1, 1)
        class_weights = torch.where(self.unseen, unseen_weights, seen_weights)
        logits = (class_weights[:, None] * self.scores).sum(0)
        logits = logits + parameters[-1] * ~self.unseen
        return cross_entropy(logits, self.labels, reduction="none") @ self.row_weights


def fit_ensemble_weights(
    folds: Sequence[FoldMembers], names: Sequence[str], prior: EnsembleWeights | None
) -> tuple[EnsembleWeights, float]:
    """Return nonnegative weights for the members `names`, and their penalized cross-entropy.

    Weights fitted on few classes generalize poorly to new classes, so the squared distance from
    the nearest multiple of `prior` is penalized, unless `prior` is None.
    """
    from scipy.optimize import minimize  # slow to import, and prediction does not need it

    fold_scores = [_MemberScores.from_fold(fold, names) for fold in folds]
    # The optimizer works on theta = parameters * scale, the weights of standardised scores.
    score_std = torch.cat([fold.scores.flatten(1) for fold in fold_scores], dim=1).std(1)
    scale = torch.cat([score_std.clamp(min=1e-6).repeat(2), torch.ones(1)])
    prior_direction = torch.zeros_like(scale)
    prior_penalty = 0.0
    if prior is not None:
        prior_pairs = torch.tensor([prior.weights.get(name, (0.0, 0.0)) for name in names])
        prior_direction = torch.cat([prior_pairs.T.flatten(), torch.tensor([prior.offset])]) * scale
        prior_direction /= prior_direction.norm().clamp(min=1e-12)
        held_out_class_count = sum(int(fold.unseen.sum()) for fold in fold_scores)
        prior_penalty = _PRIOR_PENALTY / held_out_class_count**2

    @torch.enable_grad()
    def compute_objective(values: np.ndarray) -> tuple[float, np.ndarray]:
        theta = torch.tensor(values, dtype=torch.float32, requires_grad=True)
        deviation = theta - (theta @ prior_direction) * prior_direction
        decay = _WEIGHT_DECAY * theta[:-1].square().sum()
        penalty = decay + prior_penalty * deviation.square().sum()
        losses = torch.stack([fold.compute_loss(theta / scale) for fold in fold_scores])
        objective = losses.mean() + penalty
        return objective.item(), torch.autograd.grad(objective, theta)[0].double().numpy()

    weight_count = 2 * len(names)
    initial_values = np.r_[np.ones(weight_count), 0]
    bounds = [*[(0, None)] * weight_count, (None, None)]
    result = minimize(compute_objective, initial_values, jac=True, bounds=bounds, tol=1e-6)
    parameters = torch.tensor(result.x, dtype=torch.float32) / scale
    pairs = parameters[:-1].view(2, -1).T.tolist()
    weights = dict(zip(names, pairs, strict=True))
    return EnsembleWeights(weights=weights, offset=float(parameters[-1])), float(result.fun)
