"""Pools of unlabelled images with realistic class distributions, drawn from test images."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gzsl.datasets.sampling import draw_within_class_ranks

_MIN_TAIL_FRACTION = 0.05  # of its images that the rarest class of a long-tailed pool keeps


class Pool(NamedTuple):
    """Unlabelled features and their true class distribution."""

    title: str
    features: np.ndarray  # (rows, width)
    class_priors: np.ndarray  # (classes,), among the in-distribution rows


def split_in_halves(labels: np.ndarray) -> list[np.ndarray]:
    """Return two complementary row masks, each with half of every class of `labels`."""
    is_first_half = draw_within_class_ranks(labels, np.random.default_rng(0)) % 2 == 0
    return [is_first_half, ~is_first_half]


def generate_pools(
    features: np.ndarray, labels: np.ndarray, is_unseen: np.ndarray, ood_features: np.ndarray
) -> Iterator[Pool]:
    """Yield a pool for each row of "Unlabelled images" in docs/accuracy.md.

    `features` is `(rows, width)`, `labels` is `(rows,)`, and the mask `is_unseen` is `(classes,)`.
    `ood_features` are out-of-distribution rows of the same width, from other datasets.
    """
    rng = np.random.default_rng(0)
    class_count = len(is_unseen)
    class_order = rng.permutation(class_count)
    alternating_fractions = np.zeros(class_count)
    for group_mask in (is_unseen, ~is_unseen):
        group_classes = class_order[group_mask[class_order]]
        alternating_fractions[group_classes[::2]] = 1
    long_tail_fractions = np.empty(class_count)
    long_tail_fractions[class_order] = np.geomspace(1, _MIN_TAIL_FRACTION, class_count)
    fractions_by_title = {
        "every class": np.ones(class_count),
        "seen classes only": ~is_unseen,
        "every second class": alternating_fractions,
        "long-tailed": long_tail_fractions,
    }

    ranks = draw_within_class_ranks(labels, rng)
    class_sizes = np.bincount(labels, minlength=class_count)
    for title, fractions in fractions_by_title.items():
        row_mask = ranks < np.round(fractions * class_sizes)[labels]
        class_priors = np.bincount(labels[row_mask], minlength=class_count) / row_mask.sum()
        yield Pool(title, features[row_mask], class_priors)

    repeated_ood_features = np.resize(rng.permutation(ood_features), features.shape)
    mixed_features = np.vstack([features, repeated_ood_features])
    yield Pool("half from other datasets", mixed_features, class_sizes / class_sizes.sum())
