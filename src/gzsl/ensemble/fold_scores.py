"""The out-of-fold results of a calibrated classifier, and their Parquet file."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gzsl.ensemble.calibration import FoldClassifier
from gzsl.io.parquet import read_parquet, write_parquet
from gzsl.metrics.accuracy import SeenUnseenMargins


@dataclass(frozen=True)
class FoldScores:
    """One entry for each held-out row of each fold."""

    margins: SeenUnseenMargins  # pooled over all folds
    label: np.ndarray  # (n,): the index of each row's class among the fold's classes
    fold: np.ndarray  # (n,): the index of each row's fold

    @classmethod
    def from_classifier(cls, classifier: FoldClassifier, offset: float = 0.0) -> FoldScores:
        """Score a single fold, with `offset` added to the seen scores."""
        labels = classifier.labels.numpy()
        return cls(classifier.margins(offset), labels, np.zeros_like(labels))

    @classmethod
    def pool(cls, folds: Sequence[FoldScores]) -> FoldScores:
        """Concatenate single folds with equal weight. If `folds` is empty, there are no rows."""
        if not folds:
            floats = np.empty(0, float)
            mask = np.empty(0, bool)
            indices = np.empty(0, np.int64)
            return cls(SeenUnseenMargins(floats, mask, mask, floats), indices, indices)
        return cls(
            margins=SeenUnseenMargins.pool([scores.margins for scores in folds]),
            label=np.concatenate([scores.label for scores in folds]),
            fold=np.repeat(np.arange(len(folds)), [len(scores.label) for scores in folds]),
        )

    @property
    def fold_count(self) -> int:
        """The number of folds, which is 0 if there are no rows."""
        return int(self.fold.max(initial=-1)) + 1

    def select_first_folds(self, count: int) -> FoldScores:
        """Return the rows of the first `count` folds, with their weights renormalized."""
        if count >= self.fold_count:
            return self
        mask = self.fold < count
        margins = SeenUnseenMargins(
            margin=self.margins.margin[mask],
            unseen=self.margins.unseen[mask],
            hit=self.margins.hit[mask],
            weight=self.margins.weight[mask] * self.fold_count / count,
        )
        return FoldScores(margins, self.label[mask], self.fold[mask])

    def compute_accuracy(self) -> float | None:
        """Return the class-weighted accuracy in percent, or None without rows."""
        if not self.fold_count:
            return None
        return round(100 * float(np.average(self.margins.right, weights=self.margins.weight)), 2)

    def compute_unseen_class_accuracies(self) -> np.ndarray:
        """Return the accuracy, from 0 to 1, of each class that a fold held out, in class order."""
        unseen = self.margins.unseen
        _, class_indices = np.unique(self.label[unseen], return_inverse=True)
        correct_counts = np.bincount(class_indices, self.margins.right[unseen])
        return np.asarray(correct_counts / np.bincount(class_indices))

    def compute_seen_fold_accuracies(self) -> np.ndarray:
        """Return S of each fold `(folds,)`, from 0 to 1."""
        weights = self.margins.weight * ~self.margins.unseen
        correct_weights = np.bincount(self.fold, weights * self.margins.right)
        return np.asarray(correct_weights / np.bincount(self.fold, weights))

    def write(self, path: Path) -> None:
        """Write the rows to the Parquet file `path`."""
        columns = {"fold": self.fold, "label": self.label, "right": self.margins.right}
        write_parquet(path, columns | vars(self.margins), {})

    @classmethod
    def read(cls, path: Path) -> FoldScores:
        """Read a file that `write` wrote."""
        columns, _ = read_parquet(path)
        label = columns.pop("label")
        fold = columns.pop("fold")
        del columns["right"]  # derived from the margins
        return cls(SeenUnseenMargins(**columns), label, fold)
