"""The linear head, which is the last layer of every classifier."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load, save_file
from torch import Tensor

from gzsl.metrics.accuracy import SeenUnseenMargins

_MAX_CHUNK_ELEMENTS = 2**22  # the maximum number of matrix elements in one chunk of rows


def iter_row_slices(row_count: int, width: int) -> Iterator[slice]:
    """Yield slices that cover `row_count` rows, in chunks of bounded size at this `width`.

    There is always at least one slice, even if `row_count` is 0.
    """
    chunk_size = max(1, _MAX_CHUNK_ELEMENTS // max(width, 1))
    return (slice(start, start + chunk_size) for start in range(0, max(row_count, 1), chunk_size))


@dataclass(frozen=True)
class LinearHead:
    """An affine map from embeddings to class scores. The field names are stored keys."""

    weight: Tensor  # (classes, width)
    bias: Tensor  # (classes,)
    unseen: Tensor  # (classes,), bool

    def __call__(self, embeddings: Tensor) -> Tensor:
        """Return the scores `(n, classes)` of `embeddings` `(n, width)`."""
        return torch.addmm(self.bias, embeddings, self.weight.T)

    def apply_calibration(self, offset: float, temperature: float) -> LinearHead:
        """Return a head that adds `offset` to the seen scores and divides all by `temperature`."""
        bias = (self.bias + offset * ~self.unseen) / temperature
        return replace(self, weight=self.weight / temperature, bias=bias)

    def save(self, path: Path) -> None:
        """Write the fields to the safetensors file `path`."""
        save_file({name: tensor.contiguous() for name, tensor in vars(self).items()}, path)

    @classmethod
    def load(cls, path: Path) -> LinearHead:
        """Read a file that `save` wrote."""
        return cls(**load(path.read_bytes()))

    def margins(self, embeddings: Tensor, labels: Tensor) -> SeenUnseenMargins:
        """Score `embeddings` `(n, width)`, whose true class indices are `labels` `(n,)`.

        The margins are infinite if the head has no unseen class.
        """
        # With the seen classes sorted first, each group is a contiguous range of columns.
        order = self.unseen.to(torch.int8).argsort(stable=True)
        sorted_head = LinearHead(self.weight[order], self.bias[order], self.unseen[order])
        seen_count = int((~self.unseen).sum())
        is_unseen_row = self.unseen[labels]
        margin = np.full(len(labels), np.inf)
        hit = np.zeros(len(labels), bool)
        for rows in iter_row_slices(len(labels), len(order)):
            scores = sorted_head(embeddings[rows])
            seen_scores, columns = scores[:, :seen_count].max(dim=1)
            if seen_count < len(order):
                unseen_scores, unseen_columns = scores[:, seen_count:].max(dim=1)
                margin[rows] = (seen_scores - unseen_scores).numpy()
                columns = torch.where(is_unseen_row[rows], unseen_columns + seen_count, columns)
            hit[rows] = (order[columns] == labels[rows]).numpy()
        return SeenUnseenMargins.from_labels(margin, is_unseen_row.numpy(), hit, labels.numpy())
