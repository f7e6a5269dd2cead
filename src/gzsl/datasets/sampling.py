"""Class-stratified sampling of rows."""

import numpy as np
import torch
from torch import Tensor


def draw_within_class_ranks(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return each row's zero-based rank `(n,)` in a random permutation of the rows of its class."""
    order = np.lexsort((rng.random(len(labels)), labels))
    sorted_labels = labels[order]
    class_starts = np.searchsorted(sorted_labels, sorted_labels)
    ranks = np.empty(len(labels), np.int64)
    ranks[order] = np.arange(len(labels)) - class_starts
    return ranks


def sample_balanced_rows(labels: Tensor, max_count: int) -> Tensor:
    """Return the sorted indices of at most `max_count` rows of `labels` `(n,)`.

    The largest classes are subsampled first, with a fixed seed.
    """
    ranks = draw_within_class_ranks(labels.numpy(), np.random.default_rng(0))
    rows = np.argsort(ranks, kind="stable")[:max_count]
    return torch.from_numpy(np.sort(rows))


class BalancedSampler:
    """Samples rows of `labels` `(n,)` with replacement, with equal probability for each class."""

    def __init__(self, labels: Tensor) -> None:
        sorted_labels, self._sorted_rows = labels.sort(stable=True)
        self._class_sizes = sorted_labels.unique_consecutive(return_counts=True)[1]
        self._class_starts = self._class_sizes.cumsum(0) - self._class_sizes

    def __call__(self, size: int) -> Tensor:
        """Return row indices `(size,)`, drawn from torch's global random generator."""
        device = self._sorted_rows.device
        classes = torch.randint(len(self._class_sizes), (size,), device=device)
        offsets = torch.randint(2**31 - 1, (size,), device=device) % self._class_sizes[classes]
        return self._sorted_rows[self._class_starts[classes] + offsets]
