"""Detection of images that a model has already learned from, by their features.

The distance of two images is 1 - cosine, averaged over the encoders. An image's features vary with
the batch and the precision, and distinct images from a fixed camera can be as close as that. So a
duplicate must be within an absolute limit, and also much closer than the neighbouring exemplars.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from gzsl.classifiers.linear import iter_row_slices
from gzsl.inference.ood import ExemplarStore, Widths

_MIN_TOLERANCE = 2e-6  # fp32 rounding of a cosine
_MAX_STORED_DISTANCE = 0.015  # int8 and fp32 features differ by 0.002 on average, and up to 0.013
_MAX_BATCH_DISTANCE = 1e-3  # within one call, where the precision is constant
_NEIGHBOUR_RANK = 3  # the first may be the duplicate, and the second a copy of it in another class
_NEIGHBOUR_RATIO = 0.25


def find_duplicates(
    store: ExemplarStore, widths: Widths, features: Tensor, labels: Tensor
) -> tuple[Tensor, Tensor]:
    """Compare `features` `(n, width)` of the classes `labels` `(n,)` with those in `store`.

    Return a mask `(n,)` of the rows that repeat an exemplar or an earlier row of the same class,
    and for each row `(n,)` another class that holds it as an exemplar, or -1.
    """
    queries = _normalize_features(features, widths)
    exemplars = _normalize_features(store.features, widths)
    is_duplicate = torch.zeros(len(labels), dtype=torch.bool)
    other_labels = torch.full_like(labels, -1)
    for rows in iter_row_slices(len(queries), len(exemplars) + len(queries)):
        distances = 1 - queries[rows] @ exemplars.T
        tolerances = _compute_tolerances(distances)
        matches = distances <= tolerances
        same_class = labels[rows, None] == store.labels
        query_indices, exemplar_indices = (matches & ~same_class).nonzero(as_tuple=True)
        other_labels[rows.start + query_indices] = store.labels[exemplar_indices]

        batch_distances = 1 - queries[rows] @ queries[: rows.stop].T
        batch_matches = batch_distances <= tolerances.clamp(max=_MAX_BATCH_DISTANCE)
        batch_matches &= labels[rows, None] == labels[: rows.stop]
        repeats_earlier_row = batch_matches.tril(rows.start - 1).any(1)
        is_duplicate[rows] = (matches & same_class).any(1) | repeats_earlier_row
    return is_duplicate, other_labels


def _compute_tolerances(distances: Tensor) -> Tensor:
    """Return each row's maximum duplicate distance `(n, 1)`, from `distances` `(n, exemplars)`."""
    if distances.shape[1] < _NEIGHBOUR_RANK:
        return torch.full((len(distances), 1), _MAX_STORED_DISTANCE)
    neighbour_distances = distances.kthvalue(_NEIGHBOUR_RANK, keepdim=True).values
    return (_NEIGHBOUR_RATIO * neighbour_distances).clamp(_MIN_TOLERANCE, _MAX_STORED_DISTANCE)


def _normalize_features(features: Tensor, widths: Widths) -> Tensor:
    """Return unit vectors in which each encoder's block has the same norm."""
    blocks = features.split(list(widths.values()), dim=1)
    return normalize(torch.cat([normalize(block) for block in blocks], dim=1))
