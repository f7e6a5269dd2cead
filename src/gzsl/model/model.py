"""The public model class, which adds edits, explanations and storage to `Predictor`.

Modules that read tables or images, or export to ONNX, are imported inside the methods that use
them. They are slow to import, and the training stages must not depend on them.
"""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from gzsl.config.runtime import RuntimeSettings
from gzsl.datasets.schema import Classes
from gzsl.datasets.sentences import Sentences
from gzsl.errors import GzslError, format_truncated_list
from gzsl.incremental import edits
from gzsl.inference.inputs import Sources
from gzsl.inference.predictor import Predictor, Shares
from gzsl.io.pipeline_outputs import require_outside_pipeline
from gzsl.model.finiteness import require_finite_model
from gzsl.model.serialization import read_model, write_model

if TYPE_CHECKING:
    from gzsl.incremental.descriptions import Rows


@dataclass(frozen=True, repr=False)
class Model(Predictor):
    """A trained model. It is immutable: each edit returns a new model.

    `Predictor` documents the parameters `images`, `features` and `shares`.
    """

    # Explanations.

    def explain(self, images: Sources, count: int = 3) -> list[list[str]]:
        """Return up to `count` reasons for each image's top class over its second class."""
        features = self.features(images)
        pairs, _ = self.predict_top_k(features, 2)
        return self.explain_features(features, pairs, count)

    def explain_features(
        self, features: np.ndarray, pairs: np.ndarray, count: int
    ) -> list[list[str]]:
        """Return up to `count` reasons for the first of each row's class `pairs` `(n, 2)`."""
        from gzsl.inference.explanations import explain_pairs

        return explain_pairs(self, features, pairs, count)

    # Edits of the class table.

    def add_classes(self, rows: Rows) -> Model:
        """Return a model with the classes of `rows` added as unseen classes.

        `rows` is the path of a class table, a data frame, or a sequence of mappings from column
        to value. Raise `GzslError` if a row is invalid or names an existing class.
        """
        from gzsl.incremental.descriptions import read_class_rows

        new_classes, sentences = read_class_rows(self, rows, redescribe=False)
        return self.add_encoded_classes(new_classes, sentences)

    def add_encoded_classes(self, new: Classes, sentences: Sentences | None = None) -> Model:
        """Return a model with the unseen classes `new`, whose descriptors are already encoded."""
        from gzsl.incremental.descriptions import fit_described_state

        state = fit_described_state(self.learning.updater, new)
        return edits.add_classes(self, new, state, sentences or {})

    def describe_classes(self, rows: Rows) -> Model:
        """Return a model in which `rows`, as in `add_classes`, replace class descriptions.

        Raise `GzslError` if a row is invalid or names an unknown class.
        """
        from gzsl.incremental.descriptions import fit_described_state, read_class_rows

        new_classes, sentences = read_class_rows(self, rows, redescribe=True)
        state = fit_described_state(self.learning.updater, new_classes)
        return edits.replace_descriptions(self, new_classes, state, sentences)

    def remove_classes(self, names: str | Iterable[str]) -> Model:
        """Return a model without the classes `names`.

        Raise `GzslError` if a name is unknown or fewer than two classes would remain.
        """
        from gzsl.datasets.class_table.name_lookup import find_class

        if isinstance(names, str):
            names = [names]
        return edits.remove_classes(self, [find_class(name, self.classes_) for name in names])

    def rename_class(self, old: str, new: str) -> Model:
        """Return a model in which the class `old` is named `new`.

        No score changes: use `describe_classes` to have the language model embed the new name.
        Raise `GzslError` if `old` is unknown, or if `new` is empty or names another class.
        """
        from gzsl.datasets.class_table.name_lookup import find_class
        from gzsl.incremental.image_edits import validate_new_name

        old_name = find_class(old, self.classes_)
        new_name = validate_new_name(new, self.classes_[self.classes_ != old_name])
        return edits.rename_class(self, old_name, new_name)

    # Edits that learn from images or features.

    def add_images(self, name: str, images: Sources) -> Model:
        """Return a model that has learned from `images` of the existing or new class `name`.

        `images` may include directories. Raise `GzslError` if there are none or one is unreadable.
        """
        from gzsl.incremental.image_edits import add_images

        return add_images(self, name, images)

    def add_features(self, labels: np.ndarray, features: np.ndarray) -> Model:
        """Return a model that has learned from `features` with the class names `labels` `(n,)`.

        Raise `GzslError` if a label is unknown, a value is not finite or the lengths differ.
        """
        self.get_class_mask(labels)  # raises for an unknown label
        self._require_finite_features(features)
        if len(labels) != len(features):
            raise GzslError(
                f"labels has {len(labels)} entries and features has {len(features)} rows: "
                "give one class name for each row"
            )
        return edits.add_labelled_features(self, np.asarray(labels, object), features, self)

    def adapt(self, images: Sources) -> Model:
        """Return a model adapted to the unlabelled `images`, which may include directories.

        Unreadable images are logged and skipped. Raise `GzslError` if none is readable.
        """
        from gzsl.incremental.image_edits import adapt_to_images

        return adapt_to_images(self, images)

    def adapt_features(self, features: np.ndarray) -> Model:
        """Return a model adapted to unlabelled `features`. Raise `GzslError` unless all finite."""
        self._require_finite_features(features)
        return edits.adapt_to_pool(self, features)

    def _require_finite_features(self, features: np.ndarray) -> None:
        is_finite = self._convert_features(features).isfinite().all(1)
        if invalid_rows := (~is_finite).nonzero()[:, 0].tolist():
            raise GzslError(
                "features has NaN or infinite values in the rows "
                f"{format_truncated_list(invalid_rows)}: remove them"
            )

    # Storage and export.

    @classmethod
    def load(cls, folder: str | os.PathLike[str], runtime: RuntimeSettings | None = None) -> Model:
        """Load the model directory `folder`. `runtime` selects the device and the precision.

        Raise `GzslError` if a file is missing or damaged, or the format is too new.
        """
        return cls(**read_model(Path(folder).absolute()), runtime=runtime)

    def save(self, folder: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write a self-contained model directory to `folder`.

        Raise `GzslError` if `folder` is a pipeline output or is not empty. With `overwrite` it may
        contain another model, but no other files.
        """
        require_outside_pipeline(Path(folder))
        write_model(self, Path(folder), overwrite)

    def onnx(
        self, file: str | os.PathLike[str], shares: Shares = "learned", overwrite: bool = False
    ) -> None:
        """Write to `file` one graph from pixels to probabilities, which needs no torch or gzsl.

        Without `overwrite`, raise `GzslError` if `file` exists and is not an unmodified export.
        """
        from gzsl.inference.onnx_export import write_onnx

        require_finite_model(self)
        write_onnx(self, self.get_head(shares), Path(file), overwrite)
