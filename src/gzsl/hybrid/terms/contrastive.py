"""The contrastive terms. In an anchored hybrid, their networks are zero-initialized residuals."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from gzsl.config.hybrid import HybridSettings
from gzsl.hybrid import losses
from gzsl.hybrid.models import AnchoredHybrid, Hybrid
from gzsl.hybrid.networks import PairNet, build_mlp, zero_init
from gzsl.hybrid.terms.base import Batch, Term

# With more seen classes, L_class uses the classes of the batch and a random sample of the others.
_MAX_COMPARED_CLASSES = 256


class InstanceContrast(Term):
    """L_instance: the supervised contrastive loss on a projection of E(x) and E(x̃)."""

    def __init__(self, model: Hybrid, settings: HybridSettings) -> None:
        super().__init__(model, settings)
        self.is_residual = isinstance(model, AnchoredHybrid)
        width = model.embedded_width
        output_width = width if self.is_residual else settings.projection_size
        self.projection = build_mlp(width, width, output_width)
        if self.is_residual:
            zero_init(self.projection[-1])

    def forward(self, batch: Batch) -> Tensor:
        projections = self.projection(batch.embedded).float()
        if self.is_residual:
            projections = projections + batch.embedded
        with torch.autocast(projections.device.type, enabled=False):
            labels = batch.labels.repeat(2)
            return losses.compute_instance_loss(projections, labels, self.settings.temperature)


class ClassContrast(Term):
    """L_class: the cross-entropy of a comparator F(h, a) over the seen classes' descriptors."""

    def __init__(self, model: Hybrid, settings: HybridSettings) -> None:
        super().__init__(model, settings)
        self.is_residual = isinstance(model, AnchoredHybrid)
        self.comparator = PairNet(
            model.embedded_width, model.descriptor_width, settings.comparator_hidden, 1
        )
        if self.is_residual:
            zero_init(self.comparator.out)

    def forward(self, batch: Batch) -> Tensor:
        classes, targets = _sample_classes(batch.labels.repeat(2), len(batch.descriptors))
        scores = self.comparator.score_all_pairs(batch.embedded, batch.descriptors[classes])
        if self.is_residual:
            centres = normalize(batch.model.map(batch.conditions[classes]))
            scores = scores + normalize(batch.embedded) @ centres.T
        else:
            scores = scores.sigmoid()
        return losses.compute_class_loss(scores, targets, self.settings.temperature)


def _sample_classes(labels: Tensor, class_count: int) -> tuple[Tensor, Tensor]:
    """Return the sorted classes to compare with, and the index of each of `labels` among them.

    `labels` `(2B,)` holds the batch's labels twice, so it has at most B distinct values.
    """
    if class_count <= _MAX_COMPARED_CLASSES:
        return torch.arange(class_count, device=labels.device), labels
    # The batch's classes get a priority above every random one, so they are always selected.
    priorities = torch.rand(class_count, device=labels.device).index_fill(0, labels, 2.0)
    sample_size = min(class_count, max(_MAX_COMPARED_CLASSES, len(labels) // 2))
    classes = priorities.topk(sample_size).indices.sort().values
    return classes, torch.searchsorted(classes, labels)
