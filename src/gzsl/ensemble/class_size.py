"""The bias that corrects a cosine score for unequal class sizes.

The centre of n images is noisy, so a new image of that class scores lower for it than an image of
a larger class does for its own. With S seen classes, the ratio r of the variance between true
centres to that within classes, and m the classes' mean of 1 / n, the expected cosine of a new image
to its class's measured centre is

    a(n) = (r + (m − 1/n) / S) / √((r + (1 − 2/S) / n + m/S) · (r + 1 + m/S))

As in linear discriminant analysis, the bias is −a(n) / 2. It is applied as a linear function of
1 / n, scaled by how much the whitening shrinks the centres relative to the images.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from gzsl.classifiers.gaussian import Gaussian
from gzsl.classifiers.linear import LinearHead
from gzsl.classifiers.task import Task
from gzsl.datasets.sampling import sample_balanced_rows

_MAX_ROWS = 2000  # the slope is estimated on this many rows, plus one for each class
_MIN_VARIANCE_RATIO = 0.01  # the estimate of r can be negative
_EPSILON = 1e-9


def build_size_corrected_head(model: Gaussian, task: Task) -> LinearHead:
    """Return the cosine head of `model`, with the bias slope·(1/n − m) for each seen class."""
    head = model.head(task.descriptors, task.unseen)
    inverse_sizes = compute_inverse_sizes(task)
    slope = estimate_bias_slope(model, task)
    head.bias[~task.unseen] += slope * (inverse_sizes - inverse_sizes.mean())
    return head


def compute_inverse_sizes(task: Task) -> Tensor:
    """Return 1 / n for each seen class, with n its number of training rows."""
    return 1 / torch.bincount(task.get_seen_indices())


def estimate_bias_slope(model: Gaussian, task: Task) -> float:
    """Return the slope of the bias in 1 / n, between the smallest class and an infinite one.

    It is 0 if no class has two images, since the variance within classes is then unknown.
    """
    inverse_sizes = compute_inverse_sizes(task)
    if inverse_sizes.min() == 1:
        return 0.0
    class_count = len(inverse_sizes)
    labels = task.get_seen_indices()
    sample = sample_balanced_rows(labels, _MAX_ROWS + class_count)
    features = normalize(task.features[task.rows[sample]]) - model.feature_mean
    labels = labels[sample]
    sizes = torch.bincount(labels)
    centres = torch.zeros(class_count, model.width).index_add_(0, labels, features)
    centres /= sizes[:, None]

    # A one-way analysis of variance gives r.
    within_variance = (features - centres[labels]).square().sum() / (len(labels) - class_count)
    between_variance = centres.var(0, correction=0).sum()
    sampling_ratio = (1 / sizes).mean() * (1 - 1 / class_count)
    variance_ratio = between_variance / (within_variance + _EPSILON) - sampling_ratio
    variance_ratio = variance_ratio.clamp(min=_MIN_VARIANCE_RATIO)

    # a(n) at both endpoints of the range of 1 / n.
    endpoints = torch.tensor([0, inverse_sizes.max()])
    common_term = variance_ratio + inverse_sizes.mean() / class_count
    norms = ((common_term + (1 - 2 / class_count) * endpoints) * (common_term + 1)).sqrt()
    cosines = (common_term - endpoints / class_count) / norms
    slope = (cosines[0] - cosines[1]) / (2 * endpoints[1])
    centre_gain = _compute_whitening_gain(model, centres)
    image_gain = _compute_whitening_gain(model, features)
    return float(slope * centre_gain / (image_gain + _EPSILON))


def _compute_whitening_gain(model: Gaussian, vectors: Tensor) -> Tensor:
    """Return the factor by which whitening scales the Frobenius norm of `vectors` `(n, d)`."""
    gain: Tensor = (vectors @ model.whitening).norm() / (vectors.norm() + _EPSILON)
    return gain
