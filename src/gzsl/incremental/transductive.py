"""Transductive adaptation to a pool of unlabelled images, by expectation-maximisation (EM).

The E-step assigns each image to the classes in proportion to their probabilities. The M-step
updates the unseen classes from their images, as `gzsl.inference.class_state` does for labelled
images. A class that is absent from the pool would absorb a neighbouring class's images. So each
image is scored with itself left out of every sum, and each class has an *update weight* from 0 to
1, which is high only if all of these hold:

- Margin: its images are closer to it than to any other class. In this test the seen classes also
  include their images of the pool, although their weights are never updated.
- Low overlap: few training images are among its images' nearest neighbours. Otherwise its images
  are one mode of a seen class.
- Support: the unadapted model predicted this class for them, among the unseen classes if the pool
  is large and among all classes if it is small.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from gzsl.classifiers.linear import LinearHead, iter_row_slices
from gzsl.datasets.schema import Classes
from gzsl.inference.class_state import PRIOR_PSEUDOCOUNT, ClassState, PrototypeUpdater

_ITERATION_COUNT = 4
_NEAR_DUPLICATE_COSINE = 0.97
_CANDIDATE_COUNT = 4  # classes that an image is assigned to
# More images add little, and among thousands any class finds a few that look alike.
_MAX_IMAGES_PER_CLASS = 64
# The update weight rises linearly with the mean cosine margin. It starts from a low margin in the
# early iterations, so that a class can find its images, and from a higher one in the final one.
_EARLY_MIN_MARGIN = -0.6
_FINAL_MIN_MARGIN = -0.06
_FULL_WEIGHT_MARGIN = 0.03
_MARGIN_STD = 0.1  # approximate, for one image; a mean margin is reduced by its standard error
# The neighbour count is half the pool's mean class size, within these limits.
_MIN_NEIGHBOUR_COUNT = 3
_MAX_NEIGHBOUR_COUNT = 16
_FULL_WEIGHT_OVERLAP = 0.2
_ZERO_WEIGHT_OVERLAP = 0.4
_FULL_WEIGHT_SUPPORT = 0.4
_MIN_PRIOR_RATIO = 0.02  # of a learned prior to the prior that the logits assume
_HALF_WEIGHT_POOL_SIZE = 100  # images


@dataclass(frozen=True)
class _Responsibilities:
    """The result of an E-step: sparse soft assignments, and their per-class statistics."""

    class_indices: Tensor  # (images, candidates), the most probable first
    probabilities: Tensor  # (images, candidates)
    sums: Tensor  # (classes, width), of the block-normalised embeddings, weighted by probability
    counts: Tensor  # (classes,), the sums of the probabilities

    def to_dense(self, rows: slice) -> Tensor:
        """Return the probabilities `(rows, classes)` of the images `rows`."""
        probabilities = self.probabilities[rows]
        dense = torch.zeros(len(probabilities), len(self.counts))
        return dense.scatter_(1, self.class_indices[rows], probabilities)


def adapt_class_state(
    updater: PrototypeUpdater,
    state: ClassState,
    classes: Classes,
    embeddings: Tensor,
    exemplars: Tensor,
) -> ClassState:
    """Return `state` with the sums, interpolation weights and class priors learned from a pool.

    `embeddings` `(n, width)` are the pool's images in random order, and `exemplars` `(m, width)`
    the embedded exemplars of the seen classes. A class keeps its update from an earlier pool unless
    this pool gives it a larger interpolation weight.
    """
    head = updater.build_head(state, classes)
    selected = _find_distinct_images(updater, head, embeddings)
    selected &= selected.cumsum(0) <= _MAX_IMAGES_PER_CLASS * len(classes.name)
    pool = _Pool(updater, state, classes, embeddings[selected])
    logits: Iterator[Tensor] = (head(pool.embeddings[rows]) for rows in pool.iter_slices())
    for iteration in range(1, _ITERATION_COUNT + 1):
        is_final = iteration == _ITERATION_COUNT
        responsibilities = pool.compute_responsibilities(logits)
        margins = pool.compute_margins(responsibilities)
        min_margin = _FINAL_MIN_MARGIN if is_final else _EARLY_MIN_MARGIN
        margin_weight = ((margins - min_margin) / (_FULL_WEIGHT_MARGIN - min_margin)).clamp(0, 1)
        update_weight = margin_weight * state.unseen
        if is_final:
            update_weight *= _compute_overlap_weight(pool, responsibilities, exemplars)
            update_weight *= _compute_support_weight(pool, responsibilities, head, len(embeddings))
        logits = pool.iter_leave_one_out_logits(responsibilities, update_weight)

    counts = responsibilities.counts
    pool_fraction = update_weight * counts / (counts + PRIOR_PSEUDOCOUNT)
    is_larger = pool_fraction > state.pool_known
    pool_sums = update_weight[:, None] * responsibilities.sums
    state = replace(
        state,
        pool_sum=torch.where(is_larger[:, None], pool_sums, state.pool_sum),
        pool_known=pool_fraction.maximum(state.pool_known),
    )

    # The priors are estimated from all images, including those that EM did not use.
    adapted_head = updater.build_head(state, classes)
    remaining = embeddings[~selected]
    remaining_logits = (
        adapted_head(remaining[rows]) for rows in iter_row_slices(len(remaining), len(head.bias))
    )
    probabilities, class_indices = _select_candidates(chain(logits, remaining_logits))
    assumed_priors = _compute_assumed_priors(updater.trained, classes)
    log_ratios = _estimate_log_prior_ratios(probabilities, class_indices, assumed_priors)
    return replace(state, log_share=log_ratios)


def _find_distinct_images(
    updater: PrototypeUpdater, head: LinearHead, embeddings: Tensor
) -> Tensor:
    """Return a mask `(n,)` that excludes the near-duplicates of earlier images, as in a burst.

    They would defeat leave-one-out scoring. Only images of the same predicted class are compared.
    """
    row_slices = iter_row_slices(len(embeddings), len(head.bias))
    predicted = torch.cat([head(embeddings[rows]).argmax(1) for rows in row_slices])
    sorted_predicted, order = predicted.sort(stable=True)
    _, group_sizes = sorted_predicted.unique_consecutive(return_counts=True)
    encoder_blocks = updater.encoder_blocks
    is_distinct = torch.ones(len(predicted), dtype=torch.bool)
    for group in order.split(group_sizes.tolist()):
        unit_blocks = [normalize(embeddings[group, block]) for block in encoder_blocks]
        directions = normalize(torch.cat(unit_blocks, dim=1))
        for rows in iter_row_slices(len(group), len(group)):
            earlier_cosines = (directions[rows] @ directions[: rows.stop].T).tril(rows.start - 1)
            is_distinct[group[rows]] = earlier_cosines.amax(1) < _NEAR_DUPLICATE_COSINE
    return is_distinct


class _Pool:
    """The embedded images that EM runs on, and the class parameters that it holds fixed."""

    def __init__(
        self, updater: PrototypeUpdater, state: ClassState, classes: Classes, embeddings: Tensor
    ) -> None:
        self.embeddings = embeddings
        self.unit_embeddings = updater.normalize_blocks(embeddings)
        self.blocks = updater.encoder_blocks
        self.slopes = [updater.template.slope[block][0] for block in self.blocks]
        self.unseen = state.unseen
        self.initial_head = LinearHead(state.weight, state.bias, state.unseen)
        self.residual_head, self.labelled_fraction = updater.build_residual_head(state, classes)
        self.labelled_sums = state.start + state.photo_sum

    def iter_slices(self) -> Iterator[slice]:
        """Yield row slices of the pool, which bound the size of the temporary matrices."""
        return iter_row_slices(len(self.embeddings), max(self.labelled_sums.shape))

    def compute_responsibilities(self, logits: Iterator[Tensor]) -> _Responsibilities:
        """Run the E-step on `logits`, which yields `(rows, classes)` for consecutive images."""
        probabilities, class_indices = _select_candidates(logits)
        sums = torch.zeros_like(self.labelled_sums)
        for rows in self.iter_slices():
            for indices, weights in zip(class_indices[rows].T, probabilities[rows].T, strict=True):
                sums.index_add_(0, indices, weights[:, None] * self.unit_embeddings[rows])
        counts = torch.bincount(class_indices.flatten(), probabilities.flatten(), len(sums))
        return _Responsibilities(class_indices, probabilities, sums, counts)

    def compute_margins(self, responsibilities: _Responsibilities) -> Tensor:
        """Return each class's mean margin `(classes,)`, minus its standard error.

        An image's margin is its cosine to the class minus its cosine to the nearest other class.
        """
        block_weights = torch.stack(self.slopes).clamp(min=1e-6)
        sums = self.labelled_sums + responsibilities.sums
        margin_sums = torch.zeros(len(sums))
        for rows in self.iter_slices():
            probabilities = responsibilities.to_dense(rows)
            block_cosines = [
                self._compute_leave_one_out_cosines(sums, probabilities, rows, block)
                for block in self.blocks
            ]
            cosines = torch.stack(block_cosines, dim=2) @ (block_weights / block_weights.sum())
            largest, second_largest = cosines.topk(2).values.split(1, dim=1)
            nearest_other = torch.where(cosines < largest, largest, second_largest)
            margin_sums += (probabilities * (cosines - nearest_other)).sum(0)
        counts = responsibilities.counts.clamp(min=1e-6)
        return margin_sums / counts - _MARGIN_STD / counts.sqrt()

    def compute_neighbour_overlap(
        self, responsibilities: _Responsibilities, exemplars: Tensor
    ) -> Tensor:
        """Return the fraction `(classes,)` of `exemplars` among an unseen class's neighbours.

        It is relative to the fraction expected for the images of a seen class. So it is about 1 if
        the class's images are mixed with the exemplars, and 0 if they are separate.
        """
        class_count = len(self.unseen)
        image_count = len(self.embeddings)
        if not len(exemplars):  # every class with training images was removed
            return torch.zeros(class_count)
        query_indices = self.unseen[responsibilities.class_indices[:, 0]].nonzero()[:, 0]
        point_blocks = [
            torch.cat([self.unit_embeddings[:, block], normalize(exemplars[:, block])])
            for block in self.blocks
        ]
        points = torch.cat(point_blocks, dim=1)  # the pool's images, followed by the exemplars
        half_class_size = image_count / class_count / 2
        neighbour_count = int(np.clip(half_class_size, _MIN_NEIGHBOUR_COUNT, _MAX_NEIGHBOUR_COUNT))
        exemplar_fractions = torch.zeros(len(query_indices))
        for rows in iter_row_slices(len(query_indices), len(points)):
            similarities = points[query_indices[rows]] @ points.T
            similarities.scatter_(1, query_indices[rows, None], -torch.inf)
            neighbours = similarities.topk(min(neighbour_count, len(points))).indices
            exemplar_fractions[rows] = (neighbours >= image_count).float().mean(1)
        labels = responsibilities.class_indices[query_indices, 0]
        probabilities = responsibilities.probabilities[query_indices, 0]
        fraction_sums = torch.bincount(labels, probabilities * exemplar_fractions, class_count)
        counts = torch.bincount(labels, probabilities, class_count)
        seen_image_count = responsibilities.counts[~self.unseen].sum()
        expected_fraction = len(exemplars) / (len(exemplars) + seen_image_count)
        return fraction_sums / (counts * expected_fraction).clamp(min=1e-6)

    def compute_support(
        self, responsibilities: _Responsibilities, head: LinearHead, class_mask: Tensor
    ) -> Tensor:
        """Return the mean probability `(classes,)` that `head` gives a class's images.

        The softmax is over the classes of `class_mask`. The others get 0.
        """
        totals = torch.zeros_like(responsibilities.counts)
        for rows in self.iter_slices():
            probabilities = head(self.embeddings[rows])[:, class_mask].softmax(1)
            assignments = responsibilities.to_dense(rows)[:, class_mask]
            totals[class_mask] += (assignments * probabilities).sum(0)
        return totals / responsibilities.counts.clamp(min=1e-6)

    def iter_leave_one_out_logits(
        self, responsibilities: _Responsibilities, update_weight: Tensor
    ) -> Iterator[Tensor]:
        """Run the M-step, and yield logits `(rows, classes)` for consecutive images.

        They are those of `PrototypeUpdater.build_head`, had each image not been in the pool.
        """
        sums = self.labelled_sums + update_weight[:, None] * responsibilities.sums
        for rows in self.iter_slices():
            probabilities = responsibilities.to_dense(rows)
            embeddings = self.embeddings[rows]
            seen_logits = self.residual_head(embeddings)
            for block, slope in zip(self.blocks, self.slopes, strict=True):
                norms = embeddings[:, block].norm(dim=1, keepdim=True)
                cosines = self._compute_leave_one_out_cosines(
                    sums, update_weight * probabilities, rows, block
                )
                seen_logits += slope * norms * cosines
            other_counts = (responsibilities.counts - probabilities).clamp(min=0)
            pool_fraction = update_weight * other_counts / (other_counts + PRIOR_PSEUDOCOUNT)
            seen_fraction = 1 - (1 - self.labelled_fraction) * (1 - pool_fraction)
            yield self.initial_head(embeddings).lerp(seen_logits, seen_fraction)

    def _compute_leave_one_out_cosines(
        self, sums: Tensor, weights: Tensor, rows: slice, block: slice
    ) -> Tensor:
        """Return cos(z, s − r·z) `(rows, classes)` in the columns `block`.

        z is an image, s a class's row of `sums`, and r the weight of z in s, from `weights`.
        """
        products = self.unit_embeddings[rows, block] @ sums[:, block].T
        squared_norms = sums[:, block].square().sum(1) - 2 * weights * products + weights.square()
        return (products - weights) / squared_norms.clamp(min=1e-9).sqrt()


def _select_candidates(logits: Iterator[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the top probabilities and their class indices, both `(n, candidates)`."""
    top = [batch.softmax(1).topk(min(_CANDIDATE_COUNT, batch.shape[1])) for batch in logits]
    return torch.cat([batch.values for batch in top]), torch.cat([batch.indices for batch in top])


def _compute_overlap_weight(
    pool: _Pool, responsibilities: _Responsibilities, exemplars: Tensor
) -> Tensor:
    """Return a factor `(classes,)` that falls linearly from 1 to 0 with the neighbour overlap."""
    overlap = pool.compute_neighbour_overlap(responsibilities, exemplars)
    overlap_range = _ZERO_WEIGHT_OVERLAP - _FULL_WEIGHT_OVERLAP
    return ((_ZERO_WEIGHT_OVERLAP - overlap) / overlap_range).clamp(0, 1)


def _compute_support_weight(
    pool: _Pool, responsibilities: _Responsibilities, head: LinearHead, image_count: int
) -> Tensor:
    """Return a factor `(classes,)` that rises linearly from 0 to 1 with the support of `head`.

    Overruling a seen class that `head` predicts requires a large `image_count`.
    """

    def compute_weight(class_mask: Tensor) -> Tensor:
        support = pool.compute_support(responsibilities, head, class_mask)
        return (support / _FULL_WEIGHT_SUPPORT).clamp(max=1)

    among_all = compute_weight(torch.ones_like(pool.unseen))
    among_unseen = compute_weight(pool.unseen)
    return among_all.lerp(among_unseen, _compute_pool_weight(image_count))


def _compute_pool_weight(image_count: int) -> float:
    """Return n² / (n² + 100²) for n images.

    A small pool is rarely a random sample, so it gets less weight than sampling error implies.
    """
    return image_count**2 / (image_count**2 + _HALF_WEIGHT_POOL_SIZE**2)


def _compute_assumed_priors(trained: Classes, classes: Classes) -> Tensor:
    """Return the priors `(classes,)` under which the logits were calibrated.

    In a fold, the withheld classes together weigh as much as the other seen ones. One pseudo-class
    on each side moves that ratio toward 1 where there are few classes.
    """
    withheld_count = int(trained.withheld.sum())
    fitted_count = int((~trained.unseen).sum()) - withheld_count
    unseen_ratio = max((fitted_count + 1) / (withheld_count + 1), 1.0) if withheld_count else 1.0
    return normalize(torch.where(torch.tensor(classes.unseen), unseen_ratio, 1.0), p=1, dim=0)


def _estimate_log_prior_ratios(
    probabilities: Tensor, class_indices: Tensor, assumed_priors: Tensor
) -> Tensor:
    """Return log(pool prior / `assumed_priors`) `(classes,)`, times the pool's weight.

    `probabilities` and `class_indices` are `(n, k)`. The pool prior is a count with one
    pseudo-image per class, of squared probabilities, which depend little on calibration. Iterating
    it, as Saerens et al. do, drives the priors of uncertain classes to zero.
    """
    class_count = len(assumed_priors)
    sharpened = normalize(probabilities.square(), p=1)
    counts = torch.bincount(class_indices.flatten(), sharpened.flatten(), class_count)
    priors = normalize(counts + class_count * assumed_priors, p=1, dim=0)
    pool_weight = _compute_pool_weight(len(class_indices))
    return (priors / assumed_priors).pow(pool_weight).clamp(min=_MIN_PRIOR_RATIO).log()
