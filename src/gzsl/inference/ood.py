"""Out-of-distribution (OOD) detection, against exemplars of the training images.

Let x be an image's features, with each encoder's block scaled to unit length. Its score is

    max over exemplars e of x·e  +  3 · max over classes c of cos(x, name embedding of c)

The threshold is the 1st percentile of the exemplars' leave-one-class-out scores, which simulate
images of unseen classes. Fine-tuning separates the classes that it trains on, so with a fine-tuned
backbone the threshold is interpolated toward that of the withheld classes.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from gzsl.classifiers.linear import iter_row_slices
from gzsl.datasets.backbone_files import LANGUAGE
from gzsl.datasets.sampling import draw_within_class_ranks
from gzsl.datasets.schema import NAME, Classes

_EXEMPLAR_BUDGET = 16_000  # over all classes, subject to the next two limits
_MIN_EXEMPLARS_PER_CLASS = 2
_MAX_EXEMPLARS_PER_CLASS = 32
_MAX_CALIBRATION_ROWS = 2000  # exemplars on which the thresholds are set
_NAME_WEIGHT = 3.0  # image-text cosines vary about a third as much as image-image cosines
# The target rejection rate is at most 5%. This leaves a margin for classes unlike the seen ones.
_THRESHOLD_QUANTILE = 0.01
_WITHHELD_PSEUDOCOUNT = 3  # withheld class count at which their own threshold has weight 1/2
_MIN_BLANK_COSINE = 0.99  # mean over encoders, between a single-color image and an exemplar
_NAME_THRESHOLD_QUANTILE = 0.25
# Names are used only if their zero-shot accuracy is this fraction of the way from chance to 1.
_MIN_ADJUSTED_NAME_ACCURACY = 0.25

Widths = Mapping[str, int]  # feature width by encoder, in the order of the feature columns


@dataclass(frozen=True)
class ExemplarStore:
    """Features of training images, and the OOD thresholds. The field names are stored keys."""

    features: Tensor  # (exemplars, width), concatenated over the encoders
    labels: Tensor  # (exemplars,), class indices
    weights: Tensor  # (exemplars,), the number of images that each exemplar represents
    cut: Tensor  # (), the minimum in-distribution score
    # (), a cosine to an unseen class's name that suffices by itself, since that class may be unlike
    # all seen ones. It is infinite if names are too inaccurate to be used.
    name_cut: Tensor

    @classmethod
    def from_features(
        cls, features: Mapping[str, Tensor], labels: Tensor, classes: Classes, tuned: bool
    ) -> ExemplarStore:
        """Sample the exemplars and calibrate the thresholds.

        `features` holds all training rows `(n, encoder width)` by encoder, and `labels` `(n,)`
        their indices in `classes`. `tuned` is whether the backbone was fine-tuned.
        """
        seen_classes = classes.select_rows(~classes.unseen)  # unseen classes affect no threshold
        budget_per_class = _EXEMPLAR_BUDGET // len(seen_classes.name)
        max_per_class = np.clip(
            budget_per_class, _MIN_EXEMPLARS_PER_CLASS, _MAX_EXEMPLARS_PER_CLASS
        )
        indices, weights = _sample_exemplars(labels, int(max_per_class))
        exemplars = torch.cat([block[indices] for block in features.values()], dim=1)
        widths = {name: block.shape[1] for name, block in features.items()}

        permutation = np.random.default_rng(0).permutation(len(indices))
        query_indices = torch.from_numpy(permutation[:_MAX_CALIBRATION_ROWS])
        queries = exemplars[query_indices]
        query_labels = labels[indices][query_indices]
        query_names = classes.name[query_labels.numpy()]
        name_threshold = _fit_name_threshold(queries, query_names, widths, seen_classes)
        store = cls(exemplars, labels[indices], weights, torch.tensor(0.0), name_threshold)

        exemplar_scores = store._compute_exemplar_scores(queries, widths, query_labels)
        name_scores, _ = store._compute_name_scores(queries, widths, seen_classes)
        scores = exemplar_scores + name_scores
        threshold = scores.quantile(_THRESHOLD_QUANTILE)
        is_withheld = torch.tensor(classes.withheld)[query_labels]
        if tuned and is_withheld.any():
            withheld_count = int(classes.withheld.sum())
            withheld_weight = withheld_count / (withheld_count + _WITHHELD_PSEUDOCOUNT)
            withheld_threshold = scores[is_withheld].quantile(_THRESHOLD_QUANTILE)
            threshold = threshold.lerp(withheld_threshold, withheld_weight)
        return replace(store, cut=threshold)

    def is_familiar(
        self, features: Tensor, widths: Widths, classes: Classes, is_blank: Tensor
    ) -> Tensor:
        """Return a mask `(n,)` of the in-distribution rows of `features` `(n, width)`.

        Single-color images, marked by `is_blank`, are close to smooth ones such as sea. They are
        therefore in distribution only if they match an exemplar.
        """
        exemplar_scores = self._compute_exemplar_scores(features, widths)
        name_scores, matches_unseen_name = self._compute_name_scores(features, widths, classes)
        in_distribution = (exemplar_scores + name_scores >= self.cut) | matches_unseen_name
        matches_exemplar = exemplar_scores >= _MIN_BLANK_COSINE * len(widths)
        return torch.where(is_blank, matches_exemplar, in_distribution)

    def _compute_exemplar_scores(
        self, features: Tensor, widths: Widths, excluded_labels: Tensor | None = None
    ) -> Tensor:
        """Return the first term `(n,)`, ignoring each row's class in `excluded_labels` `(n,)`."""
        scores = torch.zeros(len(features))
        if not len(self.labels):  # every class with exemplars was removed
            return scores
        exemplar_blocks = self.features.split(list(widths.values()), 1)
        exemplar_norms = [block.norm(dim=1).clamp(min=1e-12) for block in exemplar_blocks]
        for rows in iter_row_slices(len(features), len(self.labels)):
            query_blocks = _split_and_normalize(features[rows], widths).values()
            blocks = zip(query_blocks, exemplar_blocks, exemplar_norms, strict=True)
            cosines = [queries @ exemplars.T / norms for queries, exemplars, norms in blocks]
            similarities = torch.stack(cosines).sum(0)
            if excluded_labels is not None:
                similarities[excluded_labels[rows, None] == self.labels] = -len(widths)
            scores[rows] = similarities.amax(1)
        return scores

    def _compute_name_scores(
        self, features: Tensor, widths: Widths, classes: Classes
    ) -> tuple[Tensor, Tensor]:
        """Return the second term `(n,)`, and whether an unseen name's cosine reaches `name_cut`."""
        max_cosines = torch.zeros(len(features))
        matches_unseen_name = torch.zeros(len(features), dtype=torch.bool)
        if self.name_cut.isfinite():
            name_embeddings = torch.tensor(classes.text[NAME])
            unseen = torch.tensor(classes.unseen)
            for rows in iter_row_slices(len(features), len(name_embeddings)):
                cosines = _split_and_normalize(features[rows], widths)[LANGUAGE] @ name_embeddings.T
                max_cosines[rows] = cosines.amax(1)
                matches_unseen_name[rows] = ((cosines >= self.name_cut) & unseen).any(1)
        return _NAME_WEIGHT * max_cosines, matches_unseen_name

    def remap_labels(self, new_indices: Tensor) -> ExemplarStore:
        """Replace label i by `new_indices[i]`, and drop the exemplars for which that is −1."""
        retained = new_indices[self.labels] >= 0
        return replace(
            self,
            features=self.features[retained],
            labels=new_indices[self.labels[retained]],
            weights=self.weights[retained],
        )

    def add_exemplars(self, features: Tensor, labels: Tensor) -> ExemplarStore:
        """Store every row as an exemplar, so that a later edit can recognise it as a duplicate."""
        return replace(
            self,
            features=torch.cat([self.features, features]),
            labels=torch.cat([self.labels, labels]),
            weights=torch.cat([self.weights, torch.ones(len(labels))]),
        )


def _fit_name_threshold(
    features: Tensor, class_names: np.ndarray, widths: Widths, seen_classes: Classes
) -> Tensor:
    """Return a quantile of the cosines between `features` and their own `class_names` `(n,)`.

    Return infinity if there is no language model or its zero-shot accuracy is too low.
    """
    if LANGUAGE not in widths:
        return torch.tensor(torch.inf)
    name_embeddings = torch.tensor(seen_classes.text[NAME])
    cosines = _split_and_normalize(features, widths)[LANGUAGE] @ name_embeddings.T
    labels = torch.from_numpy(seen_classes.index(class_names))
    accuracy = (cosines.argmax(1) == labels).float().mean()
    chance_accuracy = 1 / len(seen_classes.name)
    if accuracy < chance_accuracy + _MIN_ADJUSTED_NAME_ACCURACY * (1 - chance_accuracy):
        return torch.tensor(torch.inf)
    return cosines.gather(1, labels[:, None]).quantile(_NAME_THRESHOLD_QUANTILE)


def _sample_exemplars(labels: Tensor, max_per_class: int) -> tuple[Tensor, Tensor]:
    """Return up to `max_per_class` row indices per class, and the row count each represents."""
    ranks = draw_within_class_ranks(labels.numpy(), np.random.default_rng(0))
    indices = torch.from_numpy(np.flatnonzero(ranks < max_per_class))
    class_sizes = torch.bincount(labels)[labels[indices]]
    return indices, (class_sizes / max_per_class).clamp(min=1)


def _split_and_normalize(features: Tensor, widths: Widths) -> dict[str, Tensor]:
    """Return each encoder's block of `features`, scaled to unit length."""
    blocks = features.split(list(widths.values()), 1)
    return {name: normalize(block) for name, block in zip(widths, blocks, strict=True)}
