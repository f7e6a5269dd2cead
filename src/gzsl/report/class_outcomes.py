"""Per-class accuracy and misclassifications."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from gzsl.datasets.schema import Images
from gzsl.inference.leave_one_out import predict_leave_one_out
from gzsl.model.model import Model


@dataclass
class ClassOutcome:
    """A class's results on its test images or, if it has none, leave-one-out on training images."""

    name: str
    unseen: bool
    training_count: int
    has_test_images: bool = True
    evaluated_count: int = 0
    errors: list[tuple[str, str]] = field(default_factory=list)  # (image path, predicted class)

    @property
    def correct_count(self) -> int:
        return self.evaluated_count - len(self.errors)

    @property
    def accuracy(self) -> float | None:
        """The accuracy in percent, or None if the class has no images."""
        return 100 * self.correct_count / self.evaluated_count if self.evaluated_count else None

    @property
    def confusions(self) -> list[tuple[str, int]]:
        """The (predicted class, count) pairs of the errors, by descending count."""
        return Counter(predicted for _, predicted in self.errors).most_common()


def compute_class_outcomes(
    model: Model,
    training: Images,
    features: Mapping[str, np.ndarray],
    predictions: Mapping[str, np.ndarray],
) -> list[ClassOutcome]:
    """Return the outcome of every class, by ascending accuracy; classes without images are last.

    `features` are those of the `training` images, `(n, dim)` by encoder name. `predictions` has the
    columns 'path', 'label' and 'predicted' of the test images.
    """
    classes = model.classes
    training_counts = Counter(training.label)
    tested_classes = set(predictions["label"])
    outcomes = {
        name: ClassOutcome(name, bool(unseen), training_counts[name], name in tested_classes)
        for name, unseen in zip(classes.name, classes.unseen, strict=True)
    }

    def record_predictions(rows: Iterable[tuple[str, str, str]], is_test: bool) -> None:
        for path, label, predicted in rows:
            outcome = outcomes[label]
            if outcome.has_test_images == is_test:
                outcome.evaluated_count += 1
                if predicted != label:
                    outcome.errors.append((path, predicted))

    rows = zip(predictions["path"], predictions["label"], predictions["predicted"], strict=True)
    record_predictions(rows, is_test=True)
    if training_counts.keys() - tested_classes:
        stacked_features = model.stack_features(features)
        indices = predict_leave_one_out(model, stacked_features, classes.index(training.label))
        rows = zip(training.path, training.label, classes.name[indices], strict=True)
        record_predictions(rows, is_test=False)
    return sorted(outcomes.values(), key=_get_sort_key)


def _get_sort_key(outcome: ClassOutcome) -> tuple[bool, bool, float]:
    """Sort by Laplace-smoothed accuracy, so that 0 correct of 20 precedes 0 of 1."""
    smoothed_accuracy = (outcome.correct_count + 1) / (outcome.evaluated_count + 2)
    return not outcome.evaluated_count, not outcome.errors, smoothed_accuracy
