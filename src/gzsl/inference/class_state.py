"""Closed-form updates of a trained classifier's per-class weights from further images.

In each encoder's block of the embedding, a seen class's weights are close to

    slope·d + row

where d is the direction of the sum of its embedded images (its prototype). `slope` and `row` form
the *template*, which is fitted on the seen classes. New images are added to a class's sum, which
for an unseen class starts in the direction that its description predicts. After n images, an unseen
class's weights are interpolated from the described ones to the template's by n / (n + 1.5).
A class's weights depend only on its own images, so edits commute.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from gzsl.classifiers.linear import LinearHead
from gzsl.datasets.schema import NAME, Classes
from gzsl.ensemble.members import (
    EncoderMember,
    build_ensemble_head,
    compute_ensemble_embedding,
    get_embedding_blocks,
)
from gzsl.ensemble.weights import EnsembleWeights
from gzsl.inference.ood import ExemplarStore

PRIOR_PSEUDOCOUNT = 1.5  # the number of images that have the weight of a description
_PREDICTED_CENTRE_COSINE = 0.7  # approximate cosine between a predicted and a true class centre
_MISMATCH_PSEUDOCOUNT = 2.0  # image count at which half of a name mismatch is attributed to noise
# A name is unreliable for images whose similarity to it is below this quantile of the seen classes.
_LOW_NAME_SIMILARITY_QUANTILE = 0.1


@dataclass(frozen=True)
class Template:
    """The relation between prototypes and weights. The field names are stored keys.

    `slope` and `length` are constant within each block of the embedding.
    """

    row: Tensor  # (width,), the part of the weights that all seen classes share
    bias: Tensor  # (), the mean bias of the seen classes
    slope: Tensor  # (width,); in the text blocks it applies to classes with an unreliable name
    mean: Tensor  # (width,), the mean of the seen classes' centres
    length: Tensor  # (width,), the mean norm of a class centre
    name_fits: Tensor  # (2,), the low quantile and the median of the image-to-name similarities


@dataclass(frozen=True)
class ClassState:
    """The editable parameters, with one row for each class. The field names are stored keys.

    Sums are `(classes, width)`, over embedded images with each block scaled to unit length.
    """

    weight: Tensor  # (classes, width), from training or from the description
    bias: Tensor
    unseen: Tensor  # whether `weight` and `bias` come from the description
    described: Tensor  # false for a class that has images but no description
    origin: Tensor  # the class's index in `PrototypeUpdater.trained`, or −1 if it was added later
    start: Tensor  # the sum of the training images, or the prior sum of an unseen class
    photo_sum: Tensor  # the sum of the labelled images that were added after training
    photo_count: Tensor
    pool_sum: Tensor  # the weighted sum of the unlabelled images
    pool_known: Tensor  # the interpolation weight, from 0 to 1, due to the unlabelled images
    log_share: Tensor  # log(the class's prior in the pool / the prior that the logits assume)

    def select_rows(self, indices: Tensor) -> ClassState:
        """Return the state of the classes `indices`."""
        return ClassState(**{name: values[indices] for name, values in vars(self).items()})

    def reset_pool(self) -> ClassState:
        """Return the state without the effect of unlabelled images."""
        return replace(
            self,
            pool_sum=torch.zeros_like(self.pool_sum),
            pool_known=torch.zeros_like(self.pool_known),
            log_share=torch.zeros_like(self.log_share),
        )

    def concatenate(self, other: ClassState) -> ClassState:
        """Return this state's rows followed by those of `other`."""
        return ClassState(
            **{name: torch.cat([rows, getattr(other, name)]) for name, rows in vars(self).items()}
        )

    def compute_image_means(self, block: slice) -> Tensor:
        """Return each class's mean added image in the columns `block`, or 0 if it has none."""
        return self.photo_sum[:, block] / self.photo_count.clamp(min=1)[:, None]


@dataclass(frozen=True)
class PrototypeUpdater:
    """The trained parameters with which a `ClassState` is converted into a linear head."""

    trained: Classes  # the class table at training time
    members: Mapping[str, EncoderMember]
    ensemble: EnsembleWeights | None
    template: Template

    @property
    def blocks(self) -> dict[str, slice]:
        """The embedding columns of each encoder and each text source."""
        return get_embedding_blocks(self.members, self.ensemble)

    @property
    def encoder_blocks(self) -> list[slice]:
        """The embedding columns of each encoder."""
        return [self.blocks[name] for name in self.members]

    @property
    def size_bias(self) -> float:
        """The coefficient of 1 / n in the logit of a seen class with n images."""
        total = 0.0
        for name, member in self.members.items():
            if self.ensemble:
                _, seen_weight = self.ensemble.weights[name]
            else:
                seen_weight = 1 / member.fitting.temperature
            total += seen_weight * member.fitting.size_bias
        return total

    def normalize_blocks(self, embeddings: Tensor) -> Tensor:
        """Scale each block of `embeddings` `(n, width)` to unit length."""
        return _normalize_blocks(embeddings, self.blocks)

    def compute_prototype_weights(self, sums: Tensor) -> Tensor:
        """Return slope·d for `sums` `(n, width)` in the encoder blocks, and 0 in text blocks."""
        weight = torch.zeros_like(sums)
        for block in self.encoder_blocks:
            weight[:, block] = self.template.slope[block] * normalize(sums[:, block])
        return weight

    def compute_leave_one_out_shifts(self, sums: Tensor, embeddings: Tensor) -> Tensor:
        """Return the change `(n, 1)` in each image's own-class logit if its class's sum omits it.

        Row i of `sums` `(n, width)` is the sum of the class of row i of `embeddings` `(n, width)`.
        """
        reduced_weight = self.compute_prototype_weights(sums - self.normalize_blocks(embeddings))
        weight_change = reduced_weight - self.compute_prototype_weights(sums)
        return (weight_change * embeddings).sum(1, keepdim=True)

    def build_state(self, heads: Mapping[str, LinearHead], classes: Classes) -> ClassState:
        """Return the state of `classes` before any image is added, from each encoder's head."""
        head = build_ensemble_head(heads, self.ensemble, classes)
        class_count = len(classes.name)
        directions = torch.zeros_like(head.weight)
        for name, encoder_head in heads.items():
            directions[:, self.blocks[name]] = normalize(encoder_head.weight)
        return ClassState(
            weight=head.weight,
            bias=head.bias,
            unseen=head.unseen,
            described=torch.ones(class_count, dtype=torch.bool),
            origin=torch.full((class_count,), -1),
            start=PRIOR_PSEUDOCOUNT * _PREDICTED_CENTRE_COSINE * self.template.length * directions,
            photo_sum=torch.zeros_like(directions),
            photo_count=torch.zeros(class_count),
            pool_sum=torch.zeros_like(directions),
            pool_known=torch.zeros(class_count),
            log_share=torch.zeros(class_count),
        )

    def build_head(self, state: ClassState, classes: Classes) -> LinearHead:
        """Return the linear head of `classes` in `state`, with equal class priors."""
        residual_head, labelled_fraction = self.build_residual_head(state, classes)
        seen_fraction = 1 - (1 - labelled_fraction) * (1 - state.pool_known)
        sums = state.start + state.photo_sum + state.pool_sum
        seen_weight = residual_head.weight + self.compute_prototype_weights(sums)
        weight = state.weight.lerp(seen_weight, seen_fraction[:, None])
        bias = state.bias.lerp(residual_head.bias, seen_fraction)
        return LinearHead(weight, bias, torch.tensor(classes.unseen))

    def build_residual_head(self, state: ClassState, classes: Classes) -> tuple[LinearHead, Tensor]:
        """Return the head that treats every class as seen, without the term slope·d.

        Also return the interpolation weight `(classes,)` toward the seen-class weights that is due
        to labelled images. It is 1 for a class that was trained as seen.
        """
        template = self.template
        trained_residual = state.weight - self.compute_prototype_weights(state.start)
        weight = torch.where(state.unseen[:, None], template.row, trained_residual)
        bias = torch.where(state.unseen, template.bias, state.bias)
        mismatch = self._compute_name_mismatch(state, classes)
        ensemble_weights = self.ensemble.weights if self.ensemble else {}
        for source, (_, seen_weight) in ensemble_weights.items():
            if source in self.members:
                continue
            block = self.blocks[source]
            centred_means = state.compute_image_means(block) - template.mean[block]
            image_weight = template.slope[block] * normalize(centred_means)
            text_weight = template.row[block] + seen_weight * torch.tensor(classes.text[source])
            weight[:, block] = text_weight.lerp(image_weight, mismatch[:, None])
            bias = bias - mismatch * (image_weight @ template.mean[block])
        prior_fraction = (
            (1 - mismatch) * PRIOR_PSEUDOCOUNT / (state.photo_count + PRIOR_PSEUDOCOUNT)
        )
        return LinearHead(weight, bias, state.unseen), 1 - prior_fraction * state.unseen

    def _compute_name_mismatch(self, state: ClassState, classes: Classes) -> Tensor:
        """Return the degree `(classes,)`, from 0 to 1, to which images replace each class's text.

        It is 1 for a name that does not describe the images, such as a pet's name or a code.
        """
        undescribed = (~state.described).float()
        if NAME not in self.blocks:
            return undescribed
        image_means = state.compute_image_means(self.blocks[NAME])
        similarity = (image_means * _centre_name_embeddings(classes, self.trained)).sum(1)
        low, median = self.template.name_fits
        confidence = state.photo_count / (state.photo_count + _MISMATCH_PSEUDOCOUNT)
        deficit = confidence * (median - similarity) / (median - low).clamp(min=1e-3)
        mismatch = (deficit - 1).clamp(0, 1)
        return undescribed.maximum(mismatch * (state.unseen & (state.photo_count > 0)))


class EditState(NamedTuple):
    """The input of an edit: the trained parameters, and the per-class state that it changes."""

    updater: PrototypeUpdater
    state: ClassState


def init_class_state(
    classes: Classes,
    members: Mapping[str, EncoderMember],
    ensemble: EnsembleWeights | None,
    exemplars: ExemplarStore | None,
) -> EditState:
    """Fit the template of an unedited model, and return it with the initial state of `classes`.

    `members` are by encoder. The seen classes' sums are estimated from `exemplars`, and are zero
    if that is None.
    """
    heads = {name: member.head for name, member in members.items()}
    head = build_ensemble_head(heads, ensemble, classes)
    seen = torch.tensor(~classes.unseen)
    sums = torch.zeros_like(head.weight)
    counts = torch.ones(len(seen))
    if exemplars is not None:
        hybrids = {name: member.hybrid for name, member in members.items()}
        embeddings = compute_ensemble_embedding(hybrids, ensemble, exemplars.features)
        unit_embeddings = _normalize_blocks(embeddings, get_embedding_blocks(members, ensemble))
        sums.index_add_(0, exemplars.labels, unit_embeddings * exemplars.weights[:, None])
        counts = torch.bincount(exemplars.labels, exemplars.weights, len(seen))
    template = _fit_template(classes, members, ensemble, head, sums[seen] / counts[seen, None])
    updater = PrototypeUpdater(classes, members, ensemble, template)
    state = updater.build_state(heads, classes)
    start = torch.where(seen[:, None], sums, state.start)
    return EditState(updater, replace(state, start=start, origin=torch.arange(len(seen))))


def _fit_template(
    classes: Classes,
    members: Mapping[str, EncoderMember],
    ensemble: EnsembleWeights | None,
    head: LinearHead,
    centres: Tensor,
) -> Template:
    """Regress the seen rows of `head` on the directions of `centres` `(seen classes, width)`."""
    seen = torch.tensor(~classes.unseen)
    seen_weights = head.weight[seen]
    row = seen_weights.mean(0)
    mean = centres.mean(0)
    slope = torch.zeros_like(row)
    length = torch.zeros_like(row)
    name_similarity_quantiles = torch.zeros(2)
    for name, block in get_embedding_blocks(members, ensemble).items():
        block_centres = centres[:, block]
        directions = normalize(block_centres if name in members else block_centres - mean[block])
        deviations = directions - directions.mean(0)
        sum_of_squares = deviations.square().sum().clamp(min=1e-6)
        slope[block] = (seen_weights[:, block] * deviations).sum() / sum_of_squares
        length[block] = block_centres.norm(dim=1).mean()
        if name in members:
            row[block] -= slope[block] * directions.mean(0)
        elif ensemble is not None:
            _, seen_weight = ensemble.weights[name]
            row[block] = -seen_weight * torch.tensor(classes.text[name])[seen].mean(0)
        if name == NAME:
            similarities = (block_centres * _centre_name_embeddings(classes, classes)[seen]).sum(1)
            levels = torch.tensor([_LOW_NAME_SIMILARITY_QUANTILE, 0.5])
            name_similarity_quantiles = similarities.quantile(levels)
    return Template(row, head.bias[seen].mean(), slope, mean, length, name_similarity_quantiles)


def _normalize_blocks(embeddings: Tensor, blocks: Mapping[str, slice]) -> Tensor:
    return torch.cat([normalize(embeddings[:, block]) for block in blocks.values()], dim=1)


def _centre_name_embeddings(classes: Classes, trained: Classes) -> Tensor:
    """Return the name embeddings of `classes`, minus their mean over the seen `trained` classes."""
    return torch.from_numpy(classes.text[NAME] - trained.text[NAME][~trained.unseen].mean(0))
