"""Reader and writer of the .mat files of Xian et al. (xlsa17), which most GZSL code uses."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gzsl.datasets.class_table.descriptors import build_numeric_recipe
from gzsl.datasets.class_table.reader import build_sorted_classes
from gzsl.datasets.schema import TEST, TRAIN, Classes, Images
from gzsl.datasets.tabular.table import normalize_header, normalize_name
from gzsl.errors import GzslError, format_truncated_list
from gzsl.io.files import atomic_directory

FEATURES_FILE = "res101.mat"
SPLITS_FILE = "att_splits.mat"
_MAX_VARIABLE_BYTES = 2**31  # in a MATLAB -v7 file


@dataclass(frozen=True)
class Splits:
    """The content of a split file, with zero-based row indices.

    `train_loc` and `val_loc` are not read, because in most published copies they list test images.
    """

    path: Path
    class_names: np.ndarray  # in label order
    descriptors: np.ndarray  # (classes, width)
    trainval_rows: np.ndarray
    test_seen_rows: np.ndarray
    test_unseen_rows: np.ndarray

    @classmethod
    def read(cls, path: Path) -> Splits:
        """Read a split file. Classes are named '001', '002' and so on if it has no names.

        Raise `GzslError` if the file is unreadable, or its names do not match its descriptors.
        """
        required = ("att", "trainval_loc", "test_seen_loc", "test_unseen_loc")
        variables = read_mat(path, required, ("allclasses_names",))
        descriptors = np.asarray(variables["att"], np.float64).T
        if "allclasses_names" in variables:
            names = list(map(normalize_name, convert_to_strings(variables["allclasses_names"])))
        else:
            names = [f"{label:03d}" for label in range(1, len(descriptors) + 1)]
        if len(set(names)) != len(descriptors):
            raise GzslError(
                f"{path}: 'att' has {len(descriptors)} columns, and needs one for each of the "
                f"{len(set(names))} distinct class names"
            )
        return cls(
            path=path,
            class_names=np.array(names, dtype=object),
            descriptors=descriptors,
            trainval_rows=convert_to_indices(variables["trainval_loc"]),
            test_seen_rows=convert_to_indices(variables["test_seen_loc"]),
            test_unseen_rows=convert_to_indices(variables["test_unseen_loc"]),
        )

    def assign_rows(
        self, labels: np.ndarray, attribute_names: list[str] | None = None
    ) -> tuple[np.ndarray, Classes]:
        """Return each row's split `(n,)` and the class table. Unlisted rows have the split ''.

        Args:
            labels: The zero-based label `(n,)` of each row.
            attribute_names: A name for each descriptor column, if they are known.

        Raises:
            GzslError: A row index or a label is out of range, or the training set overlaps the test
                images or the unseen classes.
        """
        class_count = len(self.class_names)
        rows = np.concatenate([self.trainval_rows, self.test_seen_rows, self.test_unseen_rows])
        if not len(rows) or rows.min() < 0 or rows.max() >= len(labels):
            raise GzslError(
                f"{self.path} must list row numbers from 1 to {len(labels):,}: check that it is "
                "the split file of these images"
            )
        if labels.min() < 0 or labels.max() >= class_count:
            raise GzslError(
                f"labels range from {labels.min() + 1} to {labels.max() + 1}, but must be from 1 "
                f"to {class_count}, the number of classes in {self.path}"
            )
        unseen = ~np.isin(np.arange(class_count), labels[self.trainval_rows])
        trains_on_test_images = np.isin(self.test_seen_rows, self.trainval_rows).any()
        trains_on_unseen_classes = not unseen[labels[self.test_unseen_rows]].all()
        if trains_on_test_images or trains_on_unseen_classes:
            raise GzslError(
                f"{self.path} lists test images or unseen classes in 'trainval_loc': check that it "
                "is the split file of these images"
            )
        split = np.full(len(labels), "", dtype=object)
        split[rows] = TEST
        split[self.trainval_rows] = TRAIN
        headers = attribute_names and list(map(normalize_header, attribute_names))
        recipe = build_numeric_recipe(self.descriptors, headers)
        return split, build_sorted_classes(self.class_names, unseen, self.descriptors, recipe)


def read_mat(
    path: Path, required: tuple[str, ...], optional: tuple[str, ...] = ()
) -> dict[str, Any]:
    """Return the `required` and `optional` variables of a MATLAB file, by name.

    Raise `GzslError` if the file is missing or unreadable, or lacks a required variable.
    """
    from scipy.io import loadmat

    if not path.is_file():
        raise GzslError(f"{path} does not exist")
    try:
        variables: dict[str, Any] = loadmat(path, variable_names=[*required, *optional])
    except Exception as error:  # SciPy's parser raises errors of many types on damaged files
        raise GzslError(f"cannot read {path} ({error}): it must be a MATLAB -v7 file") from error
    if missing_names := [name for name in required if name not in variables]:
        raise GzslError(f"{path} lacks the variables {format_truncated_list(missing_names)}")
    return variables


def convert_to_strings(cells: np.ndarray) -> list[str]:
    """Return a MATLAB cell array or character array as a list of trimmed strings."""
    return ["".join(map(str, np.ravel(cell))).strip() for cell in cells.ravel()]


def convert_to_indices(one_based: np.ndarray) -> np.ndarray:
    """Return a MATLAB array of one-based indices as a flat array of zero-based ones."""
    return one_based.ravel().astype(np.int64) - 1


def export_xlsa(
    output_directory: Path, images: Images, classes: Classes, features: np.ndarray
) -> None:
    """Write res101.mat and att_splits.mat for `features` `(images, width)`.

    Rows keep their order, and `val_loc` lists the non-test rows of the withheld classes. Raise
    `GzslError` if `features` exceeds 2 GB or `output_directory` is not empty.
    """
    from scipy.io import savemat

    if features.nbytes >= _MAX_VARIABLE_BYTES:
        raise GzslError(
            f"features of shape {features.shape} exceed 2 GB, the limit of a MATLAB -v7 file: "
            "read the Parquet shards instead"
        )
    labels = classes.index(images.label)
    is_test = images.split == TEST
    is_unseen = classes.unseen[labels]
    is_withheld = classes.withheld[labels]
    row_masks = {
        "trainval_loc": ~is_test,
        "test_seen_loc": is_test & ~is_unseen,
        "test_unseen_loc": is_unseen,
        "train_loc": ~is_test & ~is_withheld,
        "val_loc": ~is_test & is_withheld,
    }
    descriptors = classes.descriptor if classes.descriptor.size else classes.stack_descriptors()
    attributes = descriptors.astype(np.float64).T  # (width, classes)
    split_variables = {
        **{name: np.flatnonzero(mask).reshape(-1, 1) + 1 for name, mask in row_masks.items()},
        "att": attributes / np.maximum(np.linalg.norm(attributes, axis=0), 1e-12),
        "original_att": attributes,
        "allclasses_names": classes.name.reshape(-1, 1),
    }
    feature_variables = {
        "features": features.T,
        "labels": labels.reshape(-1, 1) + 1,
        "image_files": images.path.reshape(-1, 1),
    }
    with atomic_directory(output_directory, overwrite=False) as temp_directory:
        savemat(temp_directory / FEATURES_FILE, feature_variables)
        savemat(temp_directory / SPLITS_FILE, split_variables)
