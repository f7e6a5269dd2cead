"""The training input of a zero-shot classifier."""

from dataclasses import dataclass, field
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from gzsl.datasets.schema import TABLE, Classes
from gzsl.datasets.shards import Samples


@dataclass(frozen=True)
class Task:
    """The descriptors of all classes, and labelled features of the seen classes."""

    features: Tensor  # (all rows, width), shared between folds
    labels: Tensor  # (all rows,), class indices
    rows: Tensor  # the indices of the training rows
    descriptors: Tensor  # (classes, descriptor width)
    unseen: Tensor  # (classes,), bool
    sources: dict[str, int] = field(default_factory=dict)  # the width of each descriptor block
    language: Tensor | None = None  # (all rows, text width): the language model's image features
    # The widths of `features` and `language` before model_selection/projection.py reduced them.
    full_width: int | None = None
    full_language_width: int | None = None

    @classmethod
    def from_samples(cls, samples: Samples, classes: Classes) -> Task:
        """Return the task in which every row of `samples` is a training row."""
        return cls(
            features=torch.from_numpy(samples.features),
            labels=torch.from_numpy(samples.labels),
            rows=torch.arange(len(samples.labels)),
            descriptors=torch.from_numpy(classes.stack_descriptors()),
            unseen=torch.tensor(classes.unseen),
            sources={
                name: block.shape[1] for name, block in classes.get_descriptor_blocks().items()
            },
            language=None if samples.language is None else torch.from_numpy(samples.language),
        )

    def get_source_slices(self) -> dict[str, slice]:
        """Return the descriptor columns by source. If `sources` is empty, all are the table's."""
        widths = self.sources or {TABLE: self.descriptors.shape[1]}
        bounds = pairwise(accumulate(widths.values(), initial=0))
        return {source: slice(*bound) for source, bound in zip(widths, bounds, strict=True)}

    def get_text_blocks(self) -> dict[str, Tensor]:
        """Return the text embeddings `(classes, text width)` by source."""
        return {
            source: self.descriptors[:, columns]
            for source, columns in self.get_source_slices().items()
            if source != TABLE
        }

    def is_language_task(self) -> bool:
        """Return whether `features` are the language model's image features."""
        return self.language is not None and self.language.data_ptr() == self.features.data_ptr()

    def get_seen_indices(self) -> Tensor:
        """Return, for each training row, the index of its class among the seen classes."""
        return ((~self.unseen).cumsum(0) - 1)[self.labels[self.rows]]
