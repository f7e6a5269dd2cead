"""Detection of training images that are probably mislabelled.

The model was trained on these labels, so it cannot assess them. Linear discriminant analysis is
used instead, because its leave-one-out distances have a closed form.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from gzsl.classifiers.linear import iter_row_slices
from gzsl.datasets.schema import Images

_OUTLIER_THRESHOLD = 4.5  # in median absolute deviations; equals three standard deviations
_MIN_CLASS_SIZE = 3  # so that the other images of a class are a majority against one
_EPSILON = 1e-6


@dataclass(frozen=True)
class LabelError:
    """A training image whose features are closer to another class than to its label's."""

    path: str
    label: str
    suggested_label: str


def find_label_errors(images: Images, features: Sequence[np.ndarray]) -> list[LabelError]:
    """Return the images that are closer to another class, by descending margin.

    `features` has one array `(images, dim)` for each encoder. The margin must be an outlier among
    those of all images, which excludes the ordinary errors of a hard task. A class is skipped
    unless most of its images are classified correctly, since its errors do not imply wrong labels.
    """
    class_names, labels, class_sizes = np.unique(
        images.label, return_inverse=True, return_counts=True
    )
    nearest_classes, margins = compute_leave_one_out_margins(features, torch.from_numpy(labels))
    correct_counts = np.bincount(labels, margins < 0)
    is_reliable_class = (class_sizes >= _MIN_CLASS_SIZE) & (2 * correct_counts > class_sizes)
    median = np.median(margins)
    threshold = max(0, median + _OUTLIER_THRESHOLD * np.median(np.abs(margins - median)))
    rows = np.flatnonzero(is_reliable_class[labels] & (margins > threshold))
    return [
        LabelError(images.path[row], images.label[row], class_names[nearest_classes[row]])
        for row in rows[np.argsort(-margins[rows], kind="stable")]
    ]


def compute_leave_one_out_margins(
    features: Sequence[np.ndarray], labels: Tensor
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's nearest other class `(n,)` and its leave-one-out margin `(n,)`.

    `features` has one array `(n, dim)` for each encoder, and `labels` `(n,)` are class indices. The
    margin is the squared distance to the row's own class minus that to the nearest other class.

    Distances are whitened by the within-class scatter plus its mean variance. Removing a row with
    residual r from a class of size n subtracts k·rrᵀ from that scatter, k = n / (n − 1). A
    difference z then has the squared length |z|² + k·(z·r)² / (1 − k·|r|²), and the difference from
    the row's own class mean is k·r.
    """
    class_sizes = torch.bincount(labels)
    width = sum(part.shape[1] for part in features)

    def iter_batches() -> Iterator[tuple[slice, Tensor]]:
        for rows in iter_row_slices(len(labels), max(len(class_sizes), width)):
            yield rows, torch.cat([normalize(torch.tensor(part[rows])) for part in features], 1)

    means = torch.zeros(len(class_sizes), width)
    for rows, batch in iter_batches():
        means.index_add_(0, labels[rows], batch / class_sizes[labels[rows], None])
    scatter = torch.zeros(width, width)
    for rows, batch in iter_batches():
        residuals = batch - means[labels[rows]]
        scatter.addmm_(residuals.T, residuals)
    shrinkage = scatter.diagonal().mean() + _EPSILON
    cholesky_factor = torch.linalg.cholesky(scatter + shrinkage * torch.eye(width))
    whitening = torch.linalg.inv(cholesky_factor).T
    origin = means.mean(0)
    whitened_means = (means - origin) @ whitening

    nearest_classes = np.empty(len(labels), np.int64)
    margins = np.empty(len(labels), np.float32)
    for rows, batch in iter_batches():
        batch_labels = labels[rows]
        whitened = (batch - origin) @ whitening
        residuals = whitened - whitened_means[batch_labels]
        k = (class_sizes / (class_sizes - 1).clamp(min=1))[batch_labels, None]
        denominator = (1 - k * residuals.square().sum(1, keepdim=True)).clamp(min=_EPSILON)
        # z·r for the difference z from every class mean.
        projections = (whitened * residuals).sum(1, keepdim=True) - residuals @ whitened_means.T
        distances = torch.cdist(whitened, whitened_means).square_()
        distances.add_(projections.square_().mul_(k / denominator))
        nearest = distances.scatter_(1, batch_labels[:, None], torch.inf).min(1)
        label_distances = (k * (1 - denominator) / denominator)[:, 0]
        nearest_classes[rows] = nearest.indices
        margins[rows] = label_distances - nearest.values
    return nearest_classes, margins
