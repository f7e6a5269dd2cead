"""The ranking terms, which score the true class's descriptor above a random other one."""

import torch
from torch import Tensor

from gzsl.hybrid import losses
from gzsl.hybrid.terms.base import Batch, Term


class RealRanking(Term):
    """L_real: the ranking loss of the real features."""

    def forward(self, batch: Batch) -> Tensor:
        return _compute_batch_loss(batch, batch.real, self.settings.margin)


class SyntheticRanking(Term):
    """L_synth: the ranking loss of the synthetic features."""

    def forward(self, batch: Batch) -> Tensor:
        return _compute_batch_loss(batch, batch.synthetic, self.settings.margin)


def _compute_batch_loss(batch: Batch, features: Tensor, margin: float) -> Tensor:
    """Return the ranking loss of `features` `(B, width)`, with one random negative per row."""
    class_count = len(batch.descriptors)
    shifts = torch.randint_like(batch.labels, 1, max(class_count, 2))
    positive = batch.descriptors[batch.labels]
    negative = batch.descriptors[(batch.labels + shifts) % class_count]
    return losses.compute_ranking_loss(batch.model.map(features), positive, negative, margin)
